"""Puts the CPU's kernels into a frozen vision tower."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, QuickGELUActivation

from volcano_ray.engine.kernels import Linear
from volcano_ray.engine.kernels.cpu import onednn
from volcano_ray.engine.kernels.cpu.attention import Attender
from volcano_ray.engine.kernels.cpu.linear import PackedLinear

_SLOPE = 2 * math.sqrt(2 / math.pi)  # as 1 + tanh(u) = 2 * sigmoid(2 * u)
_AS_SIGMOIDS = {GELUTanh: (_SLOPE, 0.044715 * _SLOPE), QuickGELUActivation: (1.702, 0)}


def speed_up(tower: nn.Module, quantize: bool = False) -> None:
    """Replaces CLIP's and SigLIP's attention and MLP in place, and any tower's linear layers."""
    for layer in [each for each in tower.modules() if hasattr(each, "self_attn")]:
        layer.self_attn = _Attention(layer.self_attn, quantize)
        layer.mlp = _Mlp(layer.mlp, quantize)
    for name in [name for name, _ in tower.named_modules()]:
        module = tower.get_submodule(name)
        if isinstance(module, nn.Linear):
            tower.set_submodule(name, _Linear(module, quantize))
        elif isinstance(module, nn.Conv2d):
            # The patches then come out row by row, where every layer would otherwise copy them so.
            module.to(memory_format=torch.channels_last)


class _Linear(nn.Module):
    def __init__(self, old: nn.Linear, quantize: bool) -> None:
        super().__init__()
        self.forward = _linear(old.weight, old.bias, quantize)


class _Attention(nn.Module):
    def __init__(self, old: Any, quantize: bool) -> None:
        super().__init__()
        parts = old.q_proj, old.k_proj, old.v_proj
        weight = torch.cat([part.weight for part in parts])
        self._qkv = _linear(weight, torch.cat([part.bias for part in parts]), quantize)
        self._out = _linear(old.out_proj.weight, old.out_proj.bias, quantize)
        self._heads = old.num_heads
        self._attender = Attender(weight.dtype, old.head_dim, self._heads, self._heads)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Tiles are never padded, so there is no mask."""
        tiles, patches, _width = hidden_states.shape
        qkv = self._qkv(hidden_states).view(tiles * patches, 3 * self._heads, -1)
        blocks = np.array([(at, patches, at, patches) for at in range(0, len(qkv), patches)])
        launches = self._attender.launches(blocks, is_causal=False)
        slots = torch.arange(len(qkv), dtype=torch.int32)
        attended = self._attender.run(launches, qkv, qkv[:, self._heads :], slots)
        return self._out(attended.view(tiles, patches, -1)), None


class _Mlp(nn.Module):
    def __init__(self, old: Any, quantize: bool) -> None:
        super().__init__()
        self._up = _linear(old.fc1.weight, old.fc1.bias, quantize, old.activation_fn)
        self._down = _linear(old.fc2.weight, old.fc2.bias, quantize)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._down(self._up(hidden_states))


def _linear(weight: Tensor, bias: Tensor, quantize: bool, then: Any = None) -> Linear:
    if onednn.is_faster(weight.dtype, quantize):
        linear = onednn.linear(weight, bias)
    elif fused := _AS_SIGMOIDS.get(type(then)):
        return PackedLinear(weight, bias, quantize=quantize, activation=fused)
    else:
        linear = PackedLinear(weight, bias, quantize=quantize)
    return linear if then is None else lambda rows: then(linear(rows))
