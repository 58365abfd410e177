"""The decoder's operations on a CPU: fused, and with no copy of the pool's keys and values."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from numba import types
from torch import Tensor

from volcano_ray.engine.kernels import Attention, Linear
from volcano_ray.engine.kernels.cpu import onednn, rowwise
from volcano_ray.engine.kernels.cpu.attention import Attender, indices
from volcano_ray.engine.kernels.cpu.launching import compiled, empty
from volcano_ray.engine.kernels.cpu.linear import PackedLinear
from volcano_ray.engine.kernels.cpu.target import WIDTH
from volcano_ray.engine.kernels.cpu.vectors import Pointer
from volcano_ray.engine.layers.rotary import Rotary
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.shape import DecoderShape

_LEAST_ROWS = 8  # for a thread: fewer are done before another would have started


@dataclass(frozen=True)
class StepAttention:
    attend: Attention
    inputs: list[Tensor]  # all that it reads of the plan
    outline: Hashable  # steps with equal outlines launch the same kernels, but for `inputs`

    def __call__(self, qkv: Tensor, cache: Tensor, norms: Tensor | None = None) -> Tensor:
        return self.attend(qkv, cache, norms)


class NumbaKernels:
    name = "Numba"

    def __init__(self, shape: DecoderShape, dtype: torch.dtype, quantize: bool = False) -> None:
        self._shape, self._quantize = shape, quantize
        self._rotary = Rotary(shape, torch.device("cpu"))
        sizes = (each * shape.head_size for each in (shape.heads, 2 * shape.kv_heads))
        is_padded = any(each % WIDTH for each in (shape.width, shape.mlp_width, *sizes))
        self._uses_onednn = onednn.is_faster(dtype, quantize)
        self.can_be_recorded = not (is_padded or self._uses_onednn)  # no torch operation in a layer
        self._attender = Attender(dtype, shape.head_size, shape.heads, shape.kv_heads)
        rows, mlp_rows = (
            Pointer(dtype, math.gcd(n, WIDTH)) for n in (shape.width, shape.mlp_width)
        )
        heads, turns = Pointer(dtype, shape.head_size), Pointer("float32", shape.head_size)
        places, number = Pointer("int32"), types.int64
        self._add_norm = compiled(rowwise.add_norm, *[rows] * 4, number, number, types.float64)
        self._gate = compiled(rowwise.gate, mlp_rows, mlp_rows, number)
        self._rotate_and_store = compiled(
            rowwise.rotate_and_store,
            *(heads, heads, turns, places, heads),
            *(number, types.float64, number, number),
        )

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if self._uses_onednn:
            return onednn.linear(weight, bias)
        return PackedLinear(weight, bias, quantize=self._quantize)

    def head(self, weight: Tensor) -> Linear:
        return PackedLinear(weight, quantize=self._quantize, out_dtype=torch.float32)

    def add_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        out, (rows, width) = empty(*hidden.shape, dtype=hidden.dtype), hidden.shape
        added = 0 if update is None else update.data_ptr()
        pointers = hidden.data_ptr(), added, weight.data_ptr(), out.data_ptr()
        epsilon = self._shape.norm_epsilon
        self._add_norm(rows, *pointers, width, added != 0, epsilon, least=_LEAST_ROWS)
        return out

    def gate(self, gate_and_up: Tensor) -> Tensor:
        rows, width = gate_and_up.shape[0], self._shape.mlp_width
        out = empty(rows, width, dtype=gate_and_up.dtype)
        self._gate(rows, gate_and_up.data_ptr(), out.data_ptr(), width, least=_LEAST_ROWS)
        return out

    def attention(self, plan: Plan) -> StepAttention:
        attender, heads = self._attender, (self._shape.heads, self._shape.kv_heads)
        launches = attender.launches(plan.shared, is_causal=False)
        launches += attender.launches(plan.own, is_causal=True, resumed_rows=plan.shared_rows)
        slots, key_slots = indices(plan.slots), indices(plan.key_slots)
        turns = self._rotary(torch.from_numpy(plan.positions))

        def attend(qkv: Tensor, cache: Tensor, norms: Tensor | None = None) -> Tensor:
            pointers = [each.data_ptr() for each in (qkv, cache, turns, slots)]
            weights = 0 if norms is None else norms.data_ptr()
            norming = weights, weights != 0, self._shape.norm_epsilon
            self._rotate_and_store(qkv.shape[0], *pointers, *norming, *heads, least=_LEAST_ROWS)
            return attender.run(launches, qkv, cache, key_slots)

        inputs = [turns, slots, key_slots, *(each.blocks for each in launches)]
        outline = len(slots), *((kernel, len(blocks), *rest) for kernel, blocks, *rest in launches)
        return StepAttention(attend, inputs, outline)
