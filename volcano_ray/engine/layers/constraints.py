"""What a group's earlier tokens do to its logits: penalties, and a schema's mask."""

import numpy as np
from torch import Tensor

from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.engine.scheduling.sequence import SequenceGroup


def penalise_repeats(logits: Tensor, groups: list[SequenceGroup]) -> None:
    """Changes [contexts, groups, vocabulary]. It scales logits, so it comes before any blend."""
    for row, group in enumerate(groups):
        if (factor := group.sampling.repetition_penalty) != 1:
            keys = {key for key in group.sequences[0].keys if 0 <= key < logits.shape[-1]}
            seen = to_device(list(keys), logits.device)
            own = logits[:, row, seen]
            logits[:, row, seen] = (own * factor).where(own < 0, own / factor)


def penalise_counts(logits: Tensor, groups: list[SequenceGroup]) -> None:
    for row, group in enumerate(groups):
        sampling = group.sampling
        if group.tokens and (sampling.frequency_penalty or sampling.presence_penalty):
            ids, counts = np.unique([token.id for token in group.tokens], return_counts=True)
            less = counts * sampling.frequency_penalty + sampling.presence_penalty
            at = to_device(ids, logits.device)
            logits[row, at] -= to_device(less.astype(np.float32), logits.device)


def mask(logits: Tensor, groups: list[SequenceGroup], value: float) -> None:
    """Gives `value` to the tokens that each group's schema forbids."""
    for row, group in enumerate(groups):
        if group.grammar:
            allowed = group.grammar.allowed[: logits.shape[1]]
            forbidden = np.pad(~allowed, (0, logits.shape[1] - len(allowed)), constant_values=True)
            logits[row].masked_fill_(to_device(forbidden, logits.device), value)
