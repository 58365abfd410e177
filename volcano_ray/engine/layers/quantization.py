"""Weights in 8 bits, with a scale for each group of neighbours in a row."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64  # with one scale for a whole row, SmolVLM's log-odds move four times as far


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Gives whole numbers [outputs, inputs] and float32 scales [outputs, groups]."""
    groups = _grouped(weight)
    scales = groups.abs().amax(2).float().clamp(min=1e-30) / 127
    whole = (groups / scales[..., None]).round_().to(torch.int8)
    return whole.flatten(1)[:, : weight.shape[1]].contiguous(), scales


def widened_product(weight: Tensor, scales: Tensor, rows: Tensor) -> Tensor:
    """The linear layer, by way of a passing copy of its weight in the rows' dtype."""
    groups = _grouped(weight)
    widened = torch.mul(groups, scales[..., None], out=torch.empty_like(groups, dtype=rows.dtype))
    return functional.linear(rows, widened.flatten(1)[:, : weight.shape[1]])


def _grouped(weight: Tensor) -> Tensor:
    padding = -weight.shape[1] % GROUP
    return (functional.pad(weight, (0, padding)) if padding else weight).unflatten(1, (-1, GROUP))
