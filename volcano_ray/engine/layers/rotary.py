"""Rotary position embedding, on neighbouring pairs so that it is one complex product."""

import torch
from torch import Tensor

from volcano_ray.models.shape import DecoderShape


def rotations(shape: DecoderShape, device: torch.device) -> Tensor:
    """Cosine and sine in float32: [positions, head_size / 2, 2]."""
    exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size
    angles = torch.outer(torch.arange(shape.context).float(), 1.0 / shape.rope_base**exponents)
    return torch.stack([angles.cos(), angles.sin()], -1).to(device)


def pair_up(weight: Tensor, head_size: int) -> Tensor:
    """Checkpoints pair element i of a head with i + head_size / 2. This makes them neighbours.

    Queries and keys get the same order, so their products do not change.
    """
    return weight.view(-1, 2, head_size // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
