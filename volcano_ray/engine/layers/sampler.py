"""Blends each group's logits and samples its next token, on the device that holds them.

Nothing waits for the device until the tokens are read.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, batched, islice

import numpy as np
import torch
from torch import Tensor

from volcano_ray.engine.kernels.transfer import to_device, to_list_later
from volcano_ray.engine.layers.constraints import mask, penalise_counts, penalise_repeats
from volcano_ray.engine.scheduling.sequence import SampledToken, SequenceGroup

_LEAST_TEMPERATURE = 1e-6  # dividing by less would overflow
_DRAWS_AT_ONCE = 128  # each takes some 30 bytes for every token of the vocabulary
_FAR_BELOW = -1e4  # and finite, as a blend may subtract it
_NOT_FINITE = (
    "the logits are not finite. In float16, try --dtype bfloat16 or float32; a blend must give no "
    "NaN or +inf, and leave a token above -inf"
)

type ReadTokens = Callable[[], list[SampledToken | BaseException]]
type _Logprobs = tuple[float, tuple[tuple[int, float], ...]]  # a token's own, and its alternatives


def sample_tokens(logits: Tensor, groups: list[SequenceGroup]) -> tuple[Tensor, ReadTokens]:
    """Gives each group's token id on the device, and a function that waits for the tokens.

    `logits` has a row for each sequence of each group. A group whose blend fails gets the
    exception in place of its token.
    """
    by_blend: dict[tuple[object, int], list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        by_blend[group if group.has_state else group.blend, len(group.sequences)].append(index)
    first_rows = np.array([0, *accumulate(len(group.sequences) for group in groups)])
    ids = logits.new_zeros(len(groups), dtype=torch.int64)
    tokens: dict[int, SampledToken | BaseException] = {}
    readers: list[tuple[list[int], ReadTokens]] = []
    for batch in (batches := list(by_blend.values())):
        members, own = [groups[index] for index in batch], logits
        if members[0].blend is not None or len(batch) < len(logits):
            # A copy: a blend may write to its input, and then fail and be tried again.
            rows = np.arange(len(members[0].sequences))[:, None] + first_rows[batch]
            own = logits.index_select(0, to_device(rows.ravel(), logits.device))
        if looks_back := any(group.looks_back for group in members):
            own = own.to(torch.float32, copy=True)
            penalise_repeats(own.view(-1, len(members), own.shape[1]), members)
        try:
            blended, notes = _blend(own, members)
        except BaseException as error:  # even sys.exit(): it is the caller's, and not this thread's
            if len(batch) == 1:
                tokens[batch[0]] = error
            else:  # find out whose fault it is
                batches += ([index] for index in batch)
        else:
            if looks_back:
                blended = blended.to(torch.float32, copy=True)
                penalise_counts(blended, members)
                mask(blended, members, -math.inf)
            ids[to_device(batch, ids.device)], reader = _sample(blended, notes, members)
            readers.append((batch, reader))

    def read() -> list[SampledToken | BaseException]:
        for batch, reader in readers:
            tokens.update(zip(batch, reader(), strict=True))
        return [tokens[index] for index in range(len(groups))]

    return ids, read


def _blend(logits: Tensor, groups: list[SequenceGroup]) -> tuple[Tensor, Tensor | None]:
    """Runs the groups' common blend on [contexts * groups, vocabulary], and checks its result."""
    if (blend := groups[0].blend) is None:
        return logits[: len(groups)], None
    shape = len(groups), logits.shape[1]
    steps = to_device([group.step for group in groups], logits.device)
    # So that a blend which drops unlikely tokens keeps some that are allowed.
    mask(logits, groups, _FAR_BELOW)
    result = blend(logits.float().view(-1, *shape), steps)
    blended, notes = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not (isinstance(blended, Tensor) and blended.is_floating_point() and blended.shape == shape):
        raise TypeError(
            f"the blend {blend!r} must return float logits of shape [batch, vocabulary] = "
            f"{list(shape)}, alone or with notes, not {_describe(blended)}"
        )
    if notes is not None and not (isinstance(notes, Tensor) and notes.shape == shape[:1]):
        raise TypeError(
            f"the notes of the blend {blend!r} must be None or a tensor of shape [batch] = "
            f"[{len(groups)}], not {_describe(notes)}"
        )
    return blended.to(logits.device), notes


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return type(value).__name__


def _sample(
    logits: Tensor, notes: Tensor | None, groups: list[SequenceGroup]
) -> tuple[Tensor, ReadTokens]:
    # NumPy's argmax is vectorised and torch's, on the CPU, is not.
    ids = (
        torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    )
    finite = logits.gather(1, ids[:, None]).isfinite().flatten()  # a NaN counts as the largest
    for drawing in batched((row for row, group in enumerate(groups) if group.rng), _DRAWS_AT_ONCE):
        at = to_device(drawing, logits.device)
        ids[at] = _draw(logits[at].float(), [groups[row] for row in drawing])
    read_ids = to_list_later(ids.where(finite, -1))
    read_notes = to_list_later(notes) if notes is not None else lambda: [None] * len(groups)
    read_logprobs: Callable[[], list[_Logprobs]] = list
    if rows := [row for row, group in enumerate(groups) if group.sampling.logprobs is not None]:
        at = to_device(rows, logits.device)
        read_logprobs = _logprobs(logits[at].float(), ids[at], [groups[row] for row in rows])

    def read() -> list[SampledToken | BaseException]:
        tokens = [SampledToken(*each) for each in zip(read_ids(), read_notes(), strict=True)]
        for row, (logprob, alternatives) in zip(rows, read_logprobs(), strict=True):
            tokens[row] = tokens[row]._replace(logprob=logprob, alternatives=alternatives)
        return [token if token.id >= 0 else FloatingPointError(_NOT_FINITE) for token in tokens]

    return ids, read


def _logprobs(
    logits: Tensor, ids: Tensor, groups: list[SequenceGroup]
) -> Callable[[], list[_Logprobs]]:
    """Each token's log-probability, with those of the scored ids, or else of the likeliest."""
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(max(group.sampling.logprobs or 0 for group in groups))
    pairs = [(row, id) for row, group in enumerate(groups) for id in group.scored_ids]
    scored = to_device(np.array(pairs, np.int64).reshape(-1, 2), logits.device)
    read_scores = to_list_later(logprobs[scored[:, 0], scored[:, 1]])
    readers = list(map(to_list_later, (logprobs.gather(1, ids[:, None]), top.indices, top.values)))

    def read() -> list[_Logprobs]:
        scores, found = iter(read_scores()), []
        for group, (own,), *likeliest in zip(groups, *(each() for each in readers), strict=True):
            alternatives = tuple(zip(group.scored_ids, scores, strict=False)) or tuple(
                islice(zip(*likeliest, strict=True), group.sampling.logprobs)
            )
            found.append((own, alternatives))
        return found

    return read


def _draw(logits: Tensor, groups: list[SequenceGroup]) -> Tensor:
    """Samples each row with its group's own random number, so that batches do not matter."""
    settings = [
        (max(g.sampling.temperature, _LEAST_TEMPERATURE), g.sampling.top_p, g.rng.random())
        for g in groups
        if g.rng
    ]
    temperature, top_p, drawn = to_device(settings, logits.device).float().T[:, :, None]
    if most := min(max(group.sampling.top_k for group in groups), logits.shape[1]):
        ranks = to_device([min(group.sampling.top_k, most) - 1 for group in groups], logits.device)
        least = logits.topk(most).values.gather(1, ranks[:, None].clamp(min=0))
        logits = logits.where((logits >= least) | (ranks[:, None] < 0), -math.inf)
    probabilities = (logits / temperature).softmax(-1)
    if any(group.sampling.top_p < 1 for group in groups):
        if probabilities.is_cpu:  # NumPy's sort is vectorised too
            descending = torch.from_numpy(np.sort(probabilities.numpy())).flip(-1)
        else:
            descending = probabilities.sort(descending=True).values
        before = descending.cumsum(-1) - descending
        last_kept = ((before < top_p) | (top_p >= 1)).sum(-1, keepdim=True).clamp(min=1) - 1
        probabilities = probabilities.where(probabilities >= descending.gather(1, last_kept), 0)
    # In vocabulary order: rounding can reorder sorted near-ties, and so change the token.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    target = (1 - drawn.double()).clamp(min=1e-12) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, target).flatten().clamp(max=logits.shape[1] - 1)
