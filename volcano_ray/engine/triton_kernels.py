"""The decoder's operations on a GPU: fused, and with no copy of the pool's keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from volcano_ray.engine import triton_programs as programs
from volcano_ray.engine.kernels import Attention, Linear
from volcano_ray.engine.plan import Plan
from volcano_ray.engine.rotary import rotations
from volcano_ray.models.shape import DecoderShape

_GATE_BLOCK = 1024
_ROTARY_HEADS = 16
_ALIGNMENT = 4  # int32s. Triton compiles again for a pointer that is not on 16 bytes


class Launch(NamedTuple):
    blocks: Tensor  # [programs, 5]
    queries: int  # the most that one program takes
    own: bool


class TritonKernels:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        self._shape = shape
        self._rotations = rotations(shape, device)
        self._group = shape.heads // shape.kv_heads
        self.few_queries = max(16, triton.next_power_of_2(self._group))
        self._many_queries = max(64, self.few_queries)

    @torch.inference_mode()
    def compile(self, dtype: torch.dtype) -> None:
        """Launches every kernel once, on zeros."""
        shape, device = self._shape, self._rotations.device
        zeros = partial(torch.zeros, dtype=dtype, device=device)
        first = torch.zeros(1, dtype=torch.int32, device=device)
        block = first.new_tensor([[0, 1, 0, 1, 1]])
        sizes = self.few_queries, self._many_queries
        launches = [Launch(block, queries, own) for own in (False, True) for queries in sizes]
        with torch.cuda.device_of(first):
            for update in (None, zeros(1, shape.width)):
                self.add_norm(zeros(1, shape.width), update, zeros(shape.width))
            self.gate(zeros(1, 2 * shape.mlp_width))
            self.attention_over(first, first, first, launches)(
                zeros(1, shape.heads + 2 * shape.kv_heads, shape.head_size),
                zeros(1, 2 * shape.kv_heads, shape.head_size),
            )

    def linear(self, weight: Tensor) -> Linear:
        return partial(functional.linear, weight=weight)

    def add_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        out, width = torch.empty_like(hidden), hidden.shape[1]
        programs.add_norm[(len(hidden),)](
            hidden,
            hidden if update is None else update,
            weight,
            out,
            self._shape.norm_epsilon,
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            ADD=update is not None,
            num_warps=8 if width > 2048 else 4,
        )
        return out

    def gate(self, gate_and_up: Tensor) -> Tensor:
        rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
        out = gate_and_up.new_empty(rows, width)
        grid = (rows, triton.cdiv(width, _GATE_BLOCK))
        programs.gate[grid](gate_and_up, out, WIDTH=width, BLOCK=_GATE_BLOCK)
        return out

    def attention(self, plan: Plan) -> Attention:
        kinds, programs_of_kind = [], []
        for own, blocks in ((False, plan.shared), (True, plan.own)):
            few = blocks[:, 1] * self._group <= self.few_queries
            for queries, chosen in ((self.few_queries, few), (self._many_queries, ~few)):
                if chosen.any():
                    kinds.append((queries, own))
                    programs_of_kind.append(
                        self.split(blocks[chosen], queries, own, plan.shared_rows)
                    )
        arrays = [plan.positions, plan.slots, plan.key_slots, *programs_of_kind]
        packed = torch.from_numpy(pack(arrays)).to(self._rotations.device)
        positions, slots, key_slots, *blocks_of_kind = unpack(packed, [a.shape for a in arrays])
        launches = [Launch(b, *kind) for b, kind in zip(blocks_of_kind, kinds, strict=True)]
        return self.attention_over(positions, slots, key_slots, launches)

    def split(self, blocks: np.ndarray, queries: int, own: bool, shared_rows: int) -> np.ndarray:
        """Cuts a plan's blocks into one for each program."""
        most_rows = queries // self._group
        counts = -(-blocks[:, 1] // most_rows)
        first_row, rows, first_key, keys = blocks.repeat(counts, 0).T
        skipped = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * most_rows
        taken = np.minimum(rows - skipped, most_rows)
        seen = keys - (rows - skipped - taken) if own else keys
        return np.stack([first_row + skipped, taken, first_key, seen, first_row < shared_rows], 1)

    def attention_over(
        self, positions: Tensor, slots: Tensor, key_slots: Tensor, launches: Sequence[Launch]
    ) -> Attention:
        """Shared launches come first. Reads the tensors when called, so a graph can refill them."""
        shape, rows = self._shape, len(slots)
        sizes = {"HEADS": shape.heads, "KV_HEADS": shape.kv_heads, "SIZE": shape.head_size}
        shared_out = self._rotations.new_empty(rows, shape.heads, shape.head_size)
        shared_weight = self._rotations.new_empty(rows, shape.heads)

        def attend(qkv: Tensor, cache: Tensor) -> Tensor:
            programs.rotate_and_store[(rows, triton.cdiv(qkv.shape[1], _ROTARY_HEADS))](
                qkv, cache, self._rotations, positions, slots, **sizes, BLOCK=_ROTARY_HEADS
            )
            out = qkv.new_empty(rows, shape.heads * shape.head_size)
            for blocks, queries, own in launches:
                programs.attend[(len(blocks), shape.kv_heads)](
                    *(qkv, cache, blocks, key_slots, shared_out, shared_weight, out),
                    **sizes,
                    QUERIES=queries,
                    KEYS=32 if qkv.dtype == torch.float32 else 64,  # what shared memory holds
                    OWN=own,
                )
            return out

        return attend


def pack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins arrays, so that one copy takes them to the device."""
    starts = _starts([array.shape for array in arrays])
    packed = np.zeros(starts[-1], np.int32)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.size] = array.ravel()
    return packed


def unpack(packed: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    pairs = zip(_starts(shapes), shapes, strict=False)
    return [packed[start : start + math.prod(shape)].view(shape) for start, shape in pairs]


def _starts(shapes: Sequence[tuple[int, ...]]) -> list[int]:
    return [0, *accumulate(-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in shapes)]
