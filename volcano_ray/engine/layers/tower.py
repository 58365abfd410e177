"""Faster parts for a frozen vision tower on the CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from volcano_ray.engine.kernels import Linear
from volcano_ray.engine.kernels.cpu.softmax import VALUES_AT_ONCE, exponentiate, in_range, score
from volcano_ray.engine.layers.linear import is_onednn_bfloat16, onednn_linear, packed_linear

_SLOPE = 2 * math.sqrt(2 / math.pi)


def speed_up(module: nn.Module) -> None:
    """Replaces a CPU tower's attention and MLPs in place. A tower on a GPU stays as it is."""
    if next(module.parameters()).is_cpu:
        # The patches then come out row by row, where every layer would otherwise copy them so.
        module.to(memory_format=torch.channels_last)
        for layer in [each for each in module.modules() if hasattr(each, "self_attn")]:
            layer.self_attn, layer.mlp = _Attention(layer.self_attn), _Mlp(layer.mlp)


class _Attention(nn.Module):
    def __init__(self, old: Any) -> None:
        super().__init__()
        parts = old.q_proj, old.k_proj, old.v_proj
        weight = torch.cat([part.weight for part in parts])
        self._qkv = packed_linear(weight, torch.cat([part.bias for part in parts]))
        self._out = packed_linear(old.out_proj.weight, old.out_proj.bias)
        self._head_size = old.head_dim
        self._tries_products = is_onednn_bfloat16(weight.device, weight.dtype)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Tiles are never padded, so there is no mask."""
        by_head = self._qkv(hidden_states).unflatten(-1, (3, -1, self._head_size))
        q, k, v = by_head.permute(2, 0, 3, 1, 4)
        attended = _by_products(q, k, v) if self._tries_products else None
        if attended is None:
            attended = functional.scaled_dot_product_attention(q, k, v)
        return self._out(attended.transpose(1, 2).flatten(2)), None


def _by_products(*qkv: Tensor) -> Tensor | None:
    """Attention as two matrix products, or None if its scores are out of range."""
    q, k, v = (each.flatten(0, 1) for each in qkv)
    sums, totals = q.new_empty(q.shape), q.new_empty(*q.shape[:2], 1)
    patches = q.shape[1]
    at_once = min(len(q), max(1, VALUES_AT_ONCE["cpu"] // patches**2))
    buffer = q.new_empty(at_once, patches, patches)
    for start in range(0, len(q), at_once):
        heads = slice(start, start + at_once)
        scores = score(q[heads], k[heads].mT, buffer[: len(q) - start])
        torch.bmm(exponentiate(scores, totals[heads]), v[heads], out=sums[heads])
    return sums.div_(totals).view(qkv[0].shape) if in_range(totals) else None


class _Mlp(nn.Module):
    def __init__(self, old: Any) -> None:
        super().__init__()
        self._up = _activated(old.fc1.weight, old.fc1.bias, old.activation_fn)
        self._down = packed_linear(old.fc2.weight, old.fc2.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._down(self._up(hidden_states))


def _activated(weight: Tensor, bias: Tensor, activation: Linear) -> Linear:
    from transformers.activations import GELUTanh

    if isinstance(activation, GELUTanh):
        if is_onednn_bfloat16(weight.device, weight.dtype):
            return onednn_linear(weight, bias, then_gelu=True)
        if weight.dtype == torch.float32:  # 16 bits would round more
            activation = _gelu
    linear = packed_linear(weight, bias)
    return lambda rows: activation(linear(rows))


def _gelu(x: Tensor) -> Tensor:
    """The tanh GELU, by 1 + tanh(u) = 2 sigmoid(2u). Torch's tanh takes three times as long."""
    slope = torch.addcmul(x.new_tensor(_SLOPE), x, x, value=0.044715 * _SLOPE)
    return slope.mul_(x).sigmoid_().mul_(x)
