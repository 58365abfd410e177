"""The decoder's operations in plain torch: the fast kernels' oracle, and their stand-in."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from volcano_ray.engine.kernels import Attention, Linear
from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.engine.layers.quantization import to_int8, widened_product
from volcano_ray.engine.layers.rotary import Rotary
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.shape import DecoderShape

_VALUES_AT_ONCE = 2**26  # keys, values and scores that one batch of sequences may gather


class TorchKernels:
    name, can_be_recorded = "torch", False
    int8_product = staticmethod(widened_product)

    def __init__(self, shape: DecoderShape, device: torch.device, quantize: bool = False) -> None:
        self._shape, self._device, self._quantize = shape, device, quantize
        self._rotary = Rotary(shape, device)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if not self._quantize:
            return partial(functional.linear, weight=weight, bias=bias)
        product = partial(self.int8_product, *to_int8(weight))
        return product if bias is None else lambda rows: product(rows).add_(bias)

    def head(self, weight: Tensor) -> Linear:
        if weight.is_cuda and weight.dtype != torch.float32:
            return partial(torch.mm, mat2=weight.T, out_dtype=torch.float32)
        return partial(functional.linear, weight=weight)

    def add_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            hidden.add_(update)
        return functional.rms_norm(hidden, weight.shape, weight, self._shape.norm_epsilon)

    def gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def attention(self, plan: Plan) -> Attention:
        heads, kv_heads = self._shape.heads, self._shape.kv_heads
        moved = partial(to_device, device=self._device)
        slots = moved(plan.slots)
        turns = self._rotary(moved(plan.positions))
        batches = [tuple(map(moved, batch)) for batch in _batches(plan, self._shape)]

        def attend(qkv: Tensor, cache: Tensor, norms: Tensor | None = None) -> Tensor:
            turn_heads(self._shape, qkv, turns, norms)
            cache[slots] = qkv[:, heads:]
            out = torch.empty_like(qkv[:, :heads], memory_format=torch.contiguous_format)
            for rows, key_slots, is_seen in batches:
                queries = qkv[rows, :heads].transpose(1, 2)
                keys, values = cache[key_slots].transpose(1, 2).chunk(2, 1)
                out[rows] = functional.scaled_dot_product_attention(
                    queries, keys, values, is_seen, enable_gqa=heads != kv_heads
                ).transpose(1, 2)
            return out.flatten(1)

        return attend


def turn_heads(shape: DecoderShape, qkv: Tensor, turns: Tensor, norms: Tensor | None) -> None:
    """Normalises and rotates the queries and keys in place."""
    turning = qkv[:, : shape.heads + shape.kv_heads]
    wide = turning.float()
    if norms is not None:
        wide = functional.rms_norm(wide, wide.shape[-1:], eps=shape.norm_epsilon)
        wide[:, : shape.heads] *= norms[0]
        wide[:, shape.heads :] *= norms[1]
    pairs = torch.view_as_complex(wide.unflatten(-1, (-1, 2)))
    turning.copy_(torch.view_as_real(pairs * torch.view_as_complex(turns)[:, None]).flatten(2))


def _batches(plan: Plan, shape: DecoderShape) -> Iterator[tuple[np.ndarray, ...]]:
    """Sequences with as many rows as each other: those rows, their keys' slots, and the mask."""
    prefixes = {
        row: plan.key_slots[first_key : first_key + keys]
        for first_row, rows, first_key, keys in plan.shared.tolist()
        for row in range(first_row, first_row + rows)
    }
    for count in np.unique(plan.own[:, 1]):
        blocks = plan.own[plan.own[:, 1] == count]
        slots = [
            np.concatenate([prefixes.get(row, plan.slots[:0]), plan.key_slots[at : at + keys]])
            for row, _, at, keys in blocks.tolist()
        ]
        lengths = np.array(list(map(len, slots)))
        key, row = np.arange(lengths.max()), np.arange(count)
        # Padding repeats the last key, so that no unwritten slot is read.
        padded = np.stack([each.take(key, mode="clip") for each in slots])
        is_seen = key <= (lengths[:, None] - count + row)[:, None, :, None]
        most = max(1, _VALUES_AT_ONCE // (len(key) * shape.heads * (2 * shape.head_size + count)))
        for at in range(0, len(blocks), most):
            yield tuple(each[at : at + most] for each in (blocks[:, :1] + row, padded, is_seen))
