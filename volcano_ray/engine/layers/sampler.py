"""Blends each job's logits and picks its next token, on the device that holds them.

Nothing waits for the device until the picks are read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from volcano_ray.core.chat import Blend
from volcano_ray.engine.scheduling.job import Job, Pick
from volcano_ray.engine.transfer import to_device, to_list_later

_LEAST_TEMPERATURE = 1e-6  # dividing by less would overflow
_OVERFLOW = "the model's logits are not finite; in float16, try --dtype bfloat16 or float32"

type ReadPicks = Callable[[], list[Pick | Exception]]
type _Logprobs = tuple[float, tuple[tuple[int, float], ...]]  # a token's own, and its alternatives


def pick_tokens(logits: Tensor, jobs: Sequence[Job]) -> tuple[Tensor, ReadPicks]:
    """Gives each job's token on the device, and a function that reads the picks.

    `logits` has a row for each context of each job. A blend that raises fails only its jobs.
    """
    alike: dict[tuple[Blend | None, int], list[tuple[int, int]]] = defaultdict(list)
    row = 0
    for index, job in enumerate(jobs):
        alike[job.blend, len(job.contexts)].append((index, row))
        row += len(job.contexts)
    ids = logits.new_zeros(len(jobs), dtype=torch.int64)
    picks: dict[int, Pick | Exception] = {}
    readers: dict[tuple[int, ...], ReadPicks] = {}
    for (blend, contexts), members in alike.items():
        indices, first_rows = zip(*members, strict=True)
        if len(alike) == 1:
            by_context = logits.view(len(jobs), contexts, -1).transpose(0, 1)
        else:
            by_context = logits[to_device(np.arange(contexts)[:, None] + first_rows, logits.device)]
        blended, notes = by_context[0], None
        try:
            if blend:
                steps = to_device([jobs[index].step for index in indices], logits.device)
                blended, notes = blend(by_context.float(), steps)
        except Exception as error:
            picks |= dict.fromkeys(indices, error)
        else:
            picked, readers[indices] = _pick(blended, notes, [jobs[i] for i in indices])
            ids[to_device(indices, ids.device)] = picked.to(ids.device)

    def read() -> list[Pick | Exception]:
        for indices, reader in readers.items():
            picks.update(zip(indices, reader(), strict=True))
        return [picks[index] for index in range(len(jobs))]

    return ids, read


def _pick(logits: Tensor, notes: Tensor | None, jobs: list[Job]) -> tuple[Tensor, ReadPicks]:
    # NumPy's argmax is vectorised and torch's, on the CPU, is not.
    ids = (
        torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    )
    finite = logits.gather(1, ids[:, None]).isfinite().flatten()  # a NaN counts as the largest
    if drawing := [row for row, job in enumerate(jobs) if job.draws]:
        at = to_device(drawing, logits.device)
        ids[at] = _draw(logits[at].float(), [jobs[row] for row in drawing])
    read_ids = to_list_later(ids.where(finite, -1))
    read_notes = to_list_later(notes) if notes is not None else lambda: [None] * len(jobs)
    read_logprobs: Callable[[], list[_Logprobs]] = list
    if rows := [row for row, job in enumerate(jobs) if job.sampling.logprobs is not None]:
        at = to_device(rows, logits.device)
        read_logprobs = _logprobs(logits[at].float(), ids[at], [jobs[row] for row in rows])

    def read() -> list[Pick | Exception]:
        picks = [Pick(*each) for each in zip(read_ids(), read_notes(), strict=True)]
        for row, (logprob, alternatives) in zip(rows, read_logprobs(), strict=True):
            picks[row] = picks[row]._replace(logprob=logprob, alternatives=alternatives)
        return [pick if pick.id >= 0 else FloatingPointError(_OVERFLOW) for pick in picks]

    return ids, read


def _logprobs(logits: Tensor, ids: Tensor, jobs: list[Job]) -> Callable[[], list[_Logprobs]]:
    """A row's alternatives are the tokens that its job scores, or else the likeliest."""
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(max(job.sampling.logprobs or 0 for job in jobs))
    pairs = [(row, id) for row, job in enumerate(jobs) for id in job.scored.ids]
    scored = to_device(np.array(pairs, np.int64).reshape(-1, 2), logits.device)
    read_scores = to_list_later(logprobs[scored[:, 0], scored[:, 1]])
    readers = list(map(to_list_later, (logprobs.gather(1, ids[:, None]), top.indices, top.values)))

    def read() -> list[_Logprobs]:
        scores, found = iter(read_scores()), []
        for job, (own,), *likeliest in zip(jobs, *(each() for each in readers), strict=True):
            alternatives = tuple(zip(job.scored.ids, scores, strict=False)) or tuple(
                islice(zip(*likeliest, strict=True), job.sampling.logprobs)
            )
            found.append((own, alternatives))
        return found

    return read


def _draw(logits: Tensor, jobs: list[Job]) -> Tensor:
    """Inverts each row's distribution at the job's own random number, so batches do not matter."""
    settings = [
        (max(job.sampling.temperature, _LEAST_TEMPERATURE), job.sampling.top_p, job.draws.random())
        for job in jobs
        if job.draws
    ]
    temperature, top_p, drawn = to_device(settings, logits.device).float().T[:, :, None]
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
