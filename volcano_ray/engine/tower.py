"""Faster parts for a frozen vision tower on the CPU."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from volcano_ray.engine.linear import packed_linear

_SLOPE = 2 * math.sqrt(2 / math.pi)


def speed_up(module: nn.Module) -> None:
    """In place. A tower on a GPU stays as it is."""
    weight = next(module.parameters())
    if weight.is_cpu:
        _replace_parts(module, weight.dtype)


def _replace_parts(module: nn.Module, dtype: torch.dtype) -> None:
    from transformers.activations import GELUTanh

    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, _Packed(child))
        elif isinstance(child, GELUTanh) and dtype == torch.float32:  # 16 bits would round more
            setattr(module, name, _Gelu())
        else:
            _replace_parts(child, dtype)


class _Packed(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.forward = packed_linear(layer.weight, layer.bias)


class _Gelu(nn.Module):
    """The same function, by 1 + tanh(u) = 2 sigmoid(2u). Torch's tanh takes three times as long."""

    def forward(self, x: Tensor) -> Tensor:
        slope = torch.addcmul(x.new_tensor(_SLOPE), x, x, value=0.044715 * _SLOPE)
        return slope.mul_(x).sigmoid_().mul_(x)
