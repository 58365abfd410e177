"""Rotary position embedding, on neighbouring pairs so that it is one complex product."""

import torch
from torch import Tensor

from volcano_ray.models.shape import DecoderShape


class Rotary:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size
        self._frequencies = (1.0 / shape.rope_base**exponents).to(device)
        self._axes = torch.tensor(shape.rope_axes or [0] * len(exponents), device=device)

    def __call__(self, positions: Tensor) -> Tensor:
        """Maps [rows, AXES] to cosines and sines in float32: [rows, head_size / 2, 2]."""
        angles = positions.index_select(1, self._axes) * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], -1)


def pair_up(weight: Tensor, head_size: int) -> Tensor:
    """Checkpoints pair element i of a head with i + head_size / 2. This makes them neighbours.

    Queries and keys get the same order, so their products do not change.
    """
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
