"""The decoder's operations on a GPU: fused, and with no copy of the pool's keys and values."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from volcano_ray.engine.kernels import Attention
from volcano_ray.engine.kernels.cuda import triton_programs as programs
from volcano_ray.engine.kernels.torch_kernels import TorchKernels
from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.engine.layers.quantization import GROUP, widened_product
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.shape import DecoderShape

_GATE_BLOCK = 1024
_ROTARY_HEADS = 16
_INT8_COLUMNS = 32
_MOST_INT8_ROWS = 256  # past this, widening the weight for cuBLAS is a small part of the time
_ALIGNMENT = 4  # int32s. Triton compiles again for a pointer that is not on 16 bytes


class Tiling(NamedTuple):
    """How `attend` is compiled and launched."""

    queries: int  # the most that one program takes
    keys: int  # at a time
    warps: int
    stages: int
    finish: bool = False
    splits: int = 1


# For blocks of few rows and of many. With 64 keys, the latter would spill registers.
SHARED = Tiling(16, 64, 4, 3), Tiling(64, 32, 4, 3)
OWN = Tiling(16, 64, 4, 3, finish=True), Tiling(64, 32, 4, 3, finish=True)
# For a step with too few blocks to occupy the GPU. One launch takes both kinds.
SPLIT = Tiling(16, 64, 4, 3, splits=8)
LARGEST_SPLIT = 32  # rows


class Launch(NamedTuple):
    blocks: Tensor  # [programs, 5]
    tiling: Tiling


class TritonKernels(TorchKernels):
    name, can_be_recorded = "Triton", True

    def __init__(self, shape: DecoderShape, device: torch.device, quantize: bool = False) -> None:
        super().__init__(shape, device, quantize)
        self._group = shape.heads // shape.kv_heads

    @staticmethod
    def int8_product(weight: Tensor, scales: Tensor, rows: Tensor) -> Tensor:
        if len(rows) > _MOST_INT8_ROWS:
            return widened_product(weight, scales, rows)
        (width, depth), count = weight.shape, len(rows)
        out, at_once = rows.new_empty(count, width), 16 if count <= 16 else 64
        programs.int8_product[(triton.cdiv(count, at_once), triton.cdiv(width, _INT8_COLUMNS))](
            *(rows, weight, scales, out, count),
            WIDTH=width,
            DEPTH=depth,
            ROWS=at_once,
            COLUMNS=_INT8_COLUMNS,
            GROUP=GROUP,
        )
        return out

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
        cut = [each for each in self.blocks(plan, len(plan.ids)) if len(each[0])]
        arrays = [plan.positions, plan.slots, plan.key_slots, *(blocks for blocks, _ in cut)]
        packed = to_device(pack(arrays), self._device)
        positions, slots, key_slots, *blocks = unpack(packed, [array.shape for array in arrays])
        launches = list(map(Launch, blocks, (tiling for _, tiling in cut)))
        return self.attention_over(positions, slots, key_slots, launches)

    def launches(self, rows: int) -> list[tuple[int, Tiling]]:
        """The tilings for a step of this size, each with the most blocks that it can be given."""
        if rows <= LARGEST_SPLIT:
            return [(2 * rows, SPLIT)]
        shared, own = (rows // self._most_rows(few) for few, _ in (SHARED, OWN))
        return list(zip((rows // 2, shared, rows, own), (*SHARED, *OWN), strict=True))

    def blocks(self, plan: Plan, rows: int) -> list[tuple[np.ndarray, Tiling]]:
        """The blocks of each of `launches`, one for each program."""
        follows = plan.own[:, 0] < plan.shared_rows
        own_kinds = np.where(follows, programs.FOLLOWING.value, programs.ALONE.value)
        shared = np.column_stack([plan.shared, np.full(len(plan.shared), programs.SHARED.value)])
        own = np.column_stack([plan.own, own_kinds])
        if rows <= LARGEST_SPLIT:
            return [(self._cut(np.vstack([shared, own]), SPLIT), SPLIT)]
        cut = []
        for blocks, (few, many) in ((shared, SHARED), (own, OWN)):
            is_few = blocks[:, 1] <= self._most_rows(few)
            cut += [(blocks[is_few], few), (self._cut(blocks[~is_few], many), many)]
        return cut

    def _cut(self, blocks: np.ndarray, tiling: Tiling) -> np.ndarray:
        most_rows = self._most_rows(tiling)
        if blocks[:, 1].max(initial=0) <= most_rows:
            return blocks
        counts = -(-blocks[:, 1] // most_rows)
        first_row, rows, first_key, keys, kind = blocks.repeat(counts, 0).T
        skipped = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * most_rows
        taken = np.minimum(rows - skipped, most_rows)
        seen = np.where(kind == programs.SHARED.value, keys, keys - (rows - skipped - taken))
        return np.stack([first_row + skipped, taken, first_key, seen, kind], 1)

    def attention_over(
        self, positions: Tensor, slots: Tensor, key_slots: Tensor, launches: Sequence[Launch]
    ) -> Attention:
        """Shared launches come first. Only the device reads the tensors, so a graph can refill."""
        shape, rows, splits = self._shape, len(slots), launches[0].tiling.splits
        sizes = {"HEADS": shape.heads, "KV_HEADS": shape.kv_heads, "SIZE": shape.head_size}
        parts = 2 * splits if splits > 1 else 1
        turns = self._rotary(positions)
        part_out = turns.new_empty(rows, shape.heads, parts, shape.head_size)
        part_weight = turns.new_empty(rows, shape.heads, parts)

        def attend(qkv: Tensor, cache: Tensor, norms: Tensor | None = None) -> Tensor:
            programs.rotate_and_store[(rows, triton.cdiv(qkv.shape[1], _ROTARY_HEADS))](
                *(qkv, cache, turns, slots, qkv if norms is None else norms, shape.norm_epsilon),
                **sizes,
                BLOCK=_ROTARY_HEADS,
                NORM=norms is not None,
            )
            out = qkv.new_empty(rows, shape.heads * shape.head_size)
            for blocks, tiling in launches:
                programs.attend[(shape.kv_heads, len(blocks), splits)](
                    *(qkv, cache, blocks, key_slots, part_out, part_weight, out),
                    **sizes,
                    QUERIES=self._queries(tiling),
                    KEYS=max(16, tiling.keys * 2 // qkv.itemsize),  # what shared memory holds
                    FINISH=tiling.finish,
                    SPLITS=splits,
                    num_warps=tiling.warps,
                    num_stages=tiling.stages,
                )
            if splits > 1:
                programs.merge[(rows * shape.heads,)](
                    part_out, part_weight, out, SIZE=shape.head_size, PARTS=parts
                )
            return out

        return attend

    def _queries(self, tiling: Tiling) -> int:
        return max(tiling.queries, triton.next_power_of_2(self._group))

    def _most_rows(self, tiling: Tiling) -> int:
        return self._queries(tiling) // self._group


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
