"""Blends each job's logits and picks its next token, on the device that holds them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from volcano_ray.chat import Blend
from volcano_ray.engine.job import Job, Pick

_LEAST_TEMPERATURE = 1e-6  # dividing by less would overflow


def pick_tokens(logits: Tensor, jobs: Sequence[Job]) -> list[Pick | Exception]:
    """`logits` has a row for each context of each job. A blend that raises fails only its jobs."""
    alike: dict[tuple[Blend | None, int], list[tuple[int, int]]] = defaultdict(list)
    row = 0
    for index, job in enumerate(jobs):
        alike[job.blend, len(job.contexts)].append((index, row))
        row += len(job.contexts)
    picks: dict[int, Pick | Exception] = {}
    for (blend, contexts), members in alike.items():
        indices, first_rows = zip(*members, strict=True)
        if len(alike) == 1:
            by_context = logits.view(len(jobs), contexts, -1).transpose(0, 1)
        else:
            by_context = logits[torch.arange(contexts)[:, None] + torch.tensor(first_rows)]
        try:
            blended, notes = blend(by_context.float()) if blend else (by_context[0], None)
        except Exception as error:
            picks |= dict.fromkeys(indices, error)
        else:
            picks.update(
                zip(indices, _pick(blended, notes, [jobs[i] for i in indices]), strict=True)
            )
    return [picks[index] for index in range(len(jobs))]


def _pick(logits: Tensor, notes: Tensor | None, jobs: list[Job]) -> list[Pick | Exception]:
    # NumPy's argmax is vectorised and torch's, on the CPU, is not.
    ids = (
        torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    )
    finite = logits.gather(1, ids[:, None]).isfinite().flatten()  # a NaN counts as the largest
    if drawing := [row for row, job in enumerate(jobs) if job.draws]:
        ids[drawing] = _draw(logits[drawing].float(), [jobs[row] for row in drawing])
    noted = notes.tolist() if notes is not None else [None] * len(jobs)
    picks = [Pick(*each) for each in zip(ids.where(finite, -1).tolist(), noted, strict=True)]
    if rows := [row for row, job in enumerate(jobs) if job.sampling.logprobs is not None]:
        logprobs = logits[rows].float().log_softmax(-1)
        chosen = logprobs.gather(1, ids[rows, None]).flatten().tolist()
        others = _alternatives(logprobs, [jobs[row] for row in rows])
        for row, logprob, alternatives in zip(rows, chosen, others, strict=True):
            picks[row] = picks[row]._replace(logprob=logprob, alternatives=alternatives)
    overflow = "the model's logits are not finite; in float16, try --dtype bfloat16 or float32"
    return [pick if pick.id >= 0 else FloatingPointError(overflow) for pick in picks]


def _alternatives(logprobs: Tensor, jobs: list[Job]) -> list[tuple[tuple[int, float], ...]]:
    """Of each row: the tokens that its job scores, or else the likeliest."""
    likeliest = logprobs.topk(max(job.sampling.logprobs or 0 for job in jobs)).indices.tolist()
    wanted = [
        job.scored or top[: job.sampling.logprobs] for job, top in zip(jobs, likeliest, strict=True)
    ]
    rows = [row for row, ids in enumerate(wanted) for _ in ids]
    values = iter(logprobs[rows, [id for ids in wanted for id in ids]].tolist())
    return [tuple((id, next(values)) for id in ids) for ids in wanted]


def _draw(logits: Tensor, jobs: list[Job]) -> Tensor:
    """Inverts each row's distribution at the job's own random number, so batches do not matter."""
    settings = [
        (max(job.sampling.temperature, _LEAST_TEMPERATURE), job.sampling.top_p, job.draws.random())
        for job in jobs
        if job.draws
    ]
    temperature, top_p, drawn = logits.new_tensor(settings).T[:, :, None]
    probabilities = (logits / temperature).softmax(-1)
    if any(job.sampling.top_p < 1 for job in jobs):
        descending = probabilities.sort(descending=True).values
        before = descending.cumsum(-1) - descending
        last_kept = ((before < top_p) | (top_p >= 1)).sum(-1, keepdim=True).clamp(min=1) - 1
        probabilities = probabilities.where(probabilities >= descending.gather(1, last_kept), 0)
    # In vocabulary order: rounding can reorder sorted near-ties, and so change the token.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    target = (1 - drawn.double()).clamp(min=1e-12) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, target).flatten().clamp(max=logits.shape[1] - 1)
