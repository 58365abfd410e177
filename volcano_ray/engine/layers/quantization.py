"""Weights in 8 bits, with a scale for each output."""

import torch
from torch import Tensor
from torch.nn import functional


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Gives whole numbers [outputs, inputs] and float32 scales [outputs]."""
    scales = weight.abs().amax(1).float().clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def widened_product(weight: Tensor, scales: Tensor, rows: Tensor) -> Tensor:
    """The linear layer, by way of a passing copy of its weight in the rows' dtype."""
    widened = torch.mul(weight, scales[:, None], out=torch.empty_like(weight, dtype=rows.dtype))
    return functional.linear(rows, widened)
