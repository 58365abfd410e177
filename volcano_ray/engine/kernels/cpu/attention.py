"""Attention over blocks of rows and keys, by online softmax straight from the pool.

A row's shared block runs first, and leaves its output and the logarithm of its softmax's total.
The row's own block goes on from those.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from volcano_ray.engine.kernels.cpu.launching import Kernel, arguments, compiled, empty
from volcano_ray.engine.kernels.cpu.products import STEP, multiply
from volcano_ray.engine.kernels.cpu.rowwise import LOG2_E
from volcano_ray.engine.kernels.cpu.target import ROWS, WIDTH
from volcano_ray.engine.kernels.cpu.vectors import (
    Pointer,
    exp2,
    lanes,
    largest_of,
    maximum,
    minimum,
    prefetch,
    scratch,
    total_of,
    view,
    zeros,
)

_TILES = 8  # of WIDTH queries, in a task: they read each key from the pool once
_QUERIES = _TILES * WIDTH
_KEYS = 96  # at a time
_KEYS_AHEAD = 8  # for which the cache is asked
_FEW_QUERIES = WIDTH // 2  # up to here, a tile would be mostly padding
_BY_WIDTH = WIDTH, STEP * WIDTH  # the strides of plain rows
_LOWEST, _HUGE = -1e30, 1e38


class Launch(NamedTuple):
    kernel: Kernel
    blocks: Tensor
    pieces: int  # of the largest block
    is_causal: bool
    resumed_rows: int  # the leading ones, which go on from an earlier launch


class Attender:
    """Runs blocks as a `Plan` has them, for heads of one size and dtype."""

    def __init__(self, dtype: torch.dtype, size: int, heads: int, kv_heads: int) -> None:
        self._heads, self._kv_heads = heads, kv_heads
        pointers = *[Pointer(dtype, size)] * 3, Pointer("float32"), *[Pointer("int32")] * 2
        kinds = *pointers, *[types.int64] * 7
        self._kernels = compiled(_by_query, *kinds), compiled(_by_tiles, *kinds)

    def launches(self, blocks: np.ndarray, is_causal: bool, resumed_rows: int = 0) -> list[Launch]:
        queries = blocks[:, 1] * (self._heads // self._kv_heads)
        is_few, found = queries <= _FEW_QUERIES, []
        for kernel, chosen in zip(self._kernels, (is_few, ~is_few), strict=True):
            if len(some := indices(blocks[chosen])):
                pieces = -(-int(queries[chosen].max()) // _QUERIES)
                found.append(Launch(kernel, some, pieces, is_causal, resumed_rows))
        return found

    def run(self, launches: list[Launch], queries: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        """`queries` is [rows, heads or more, size], and `cache` [slots, 2 * kv_heads, size]."""
        rows, _, size = queries.shape
        out = empty(rows, self._heads * size, dtype=queries.dtype)
        logarithms = empty(rows, self._heads, dtype=torch.float32)
        pointers = [each.data_ptr() for each in (queries, cache, out, logarithms, slots)]
        sizes = queries.stride(0), cache.stride(0), self._heads, self._kv_heads
        for kernel, blocks, pieces, *flags in launches:
            tasks = blocks.shape[0] * self._kv_heads * pieces
            kernel(tasks, *pointers, blocks.data_ptr(), *sizes, pieces, *flags)
        return out


def indices(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int32, order="C"))


def _by_query(_: int, __: int, frame: Any) -> None:
    """A task is a block's KV head. A head's values lie along the vectors."""
    given = arguments(frame)
    queries, cache, out, logarithms, key_slots, blocks, row_stride, slot_stride = given[:8]
    heads, kv_heads, _pieces, is_causal, resumed_rows = given[8:]
    size, group = lanes(queries), heads // kv_heads
    scores = scratch(logarithms, _KEYS)
    wide_scores = view(scores, WIDTH)
    for task in frame:
        block, kv_head = blocks + task // kv_heads * 4, task % kv_heads
        first_row, rows, slots, key_count = block[0], block[1], key_slots + block[2], block[3]
        keys, values = cache + kv_head * size, cache + (kv_heads + kv_head) * size
        for index in range(rows * group):
            row, head = first_row + index // group, kv_head * group + index % group
            seen = key_count - is_causal * (first_row + rows - 1 - row)
            query = queries[row * row_stride + head * size] * (LOG2_E / math.sqrt(size))
            own = row * heads + head
            peak, total, mixed = _LOWEST, 0.0, zeros(out)
            if row < resumed_rows:
                peak, total, mixed = logarithms[own], 1.0, out[own * size]
            for start in range(0, seen, _KEYS):
                count = min(_KEYS, seen - start)
                for at in range(0, _KEYS, WIDTH):
                    wide_scores[at] = _LOWEST
                for at in range(count):
                    if index == 0:
                        ahead = slots[min(start + at + _KEYS_AHEAD, key_count - 1)] * slot_stride
                        prefetch(keys + ahead)
                        prefetch(values + ahead)
                    scores[at] = total_of(query * keys[slots[start + at] * slot_stride])
                peaks, totals = zeros(wide_scores) + peak, zeros(wide_scores)
                for at in range(0, count, WIDTH):
                    peaks = maximum(peaks, wide_scores[at])
                new_peak = largest_of(peaks)
                for at in range(0, count, WIDTH):
                    wide_scores[at] = exp2(wide_scores[at] - new_peak)
                    totals += wide_scores[at]
                decay = math.exp((peak - new_peak) / LOG2_E)
                peak, total, mixed = new_peak, total * decay + total_of(totals), mixed * decay
                for at in range(count):
                    mixed += values[slots[start + at] * slot_stride] * scores[at]
            out[own * size] = mixed * (1 / total)
            logarithms[own] = peak + math.log(total) * LOG2_E


def _by_tiles(_: int, __: int, frame: Any) -> None:
    """A task is a piece of a block's KV head. Queries lie along the vectors.

    So the softmax needs no sum across a vector, and no key has to be transposed.
    """
    given = arguments(frame)
    queries, cache, out, logarithms, key_slots, blocks, row_stride, slot_stride = given[:8]
    heads, kv_heads, pieces, is_causal, resumed_rows = given[8:]
    size, group = lanes(queries), heads // kv_heads
    depth = (size + STEP - 1) // STEP * STEP
    keys, values = scratch(cache, _KEYS), scratch(cache, _KEYS)
    # These two are [tiles, depth, WIDTH].
    asked, mixed = view(scratch(out, _QUERIES), WIDTH), view(scratch(out, _QUERIES), WIDTH)
    peaks, totals, seen = scratch(mixed, _TILES), scratch(mixed, _TILES), scratch(mixed, _TILES)
    scores, product = scratch(mixed, _KEYS), scratch(mixed, ROWS)
    for at in range(size, depth):
        for key in range(_KEYS):
            view(keys, 0)[key * depth + at] = 0
        for tile in range(0, _QUERIES, WIDTH):
            asked[tile * depth + at * WIDTH] = 0
    for task in frame:
        block, kv_head = blocks + task // pieces // kv_heads * 4, task // pieces % kv_heads
        first_row, rows, slots, key_count = block[0], block[1], key_slots + block[2], block[3]
        first = task % pieces * _QUERIES
        count, most_seen = min(_QUERIES, rows * group - first), 0
        padded = (count + WIDTH - 1) // WIDTH * WIDTH
        for index in range(padded):  # a query goes down its lane
            query = first + min(index, count - 1)
            row, head = first_row + query // group, kv_head * group + query % group
            own, lane = row * heads + head, index // WIDTH * WIDTH * depth + index % WIDTH
            most_seen = key_count - is_causal * (first_row + rows - 1 - row)
            resumes = row < resumed_rows
            view(seen, 0)[index] = most_seen - 0.5
            view(peaks, 0)[index] = logarithms[own] if resumes else _LOWEST
            view(totals, 0)[index] = resumes
            keys[0] = queries[row * row_stride + head * size] * (LOG2_E / math.sqrt(size))
            values[0] = out[own * size] if resumes else zeros(out)
            for at in range(size):
                view(asked, 0)[lane + at * WIDTH] = view(keys, 0)[at]
                view(mixed, 0)[lane + at * WIDTH] = view(values, 0)[at]

        for start in range(0, most_seen, _KEYS):
            # Padding repeats the last key, so that no unwritten slot is read.
            for key in range(min(_KEYS, (most_seen - start + STEP - 1) // STEP * STEP)):
                ahead = slots[min(start + key + _KEYS_AHEAD, most_seen - 1)] * slot_stride
                prefetch(cache + (ahead + kv_head * size))
                prefetch(cache + (ahead + (kv_heads + kv_head) * size))
                stored = cache + slots[min(start + key, most_seen - 1)] * slot_stride
                keys[key * depth] = stored[kv_head * size]
                values[key * size] = stored[(kv_heads + kv_head) * size]
            for tile in range(0, padded, WIDTH):
                last_seen = int(view(seen, 0)[tile + WIDTH - 1])
                used = min(_KEYS, (last_seen - start + STEP) // STEP * STEP)
                if used <= 0:
                    continue
                for key in range(0, used, ROWS):
                    some, against = min(ROWS, used - key), asked + tile * depth
                    into, these = scores + key * WIDTH, keys + key * depth
                    multiply(into, these, (1, STEP, depth), against, _BY_WIDTH, some, depth, None)
                for key in range(max(int(view(seen, 0)[tile]) + 1 - start, 0), used):
                    mask = (seen[tile] - (start + key)) * _HUGE
                    scores[key * WIDTH] = minimum(scores[key * WIDTH], mask)
                peak = peaks[tile]
                for at in range(0, used * WIDTH, WIDTH):
                    peak = maximum(peak, scores[at])
                decay = exp2(peaks[tile] - peak)
                total = totals[tile] * decay
                for at in range(0, used * WIDTH, WIDTH):
                    scores[at] = exp2(scores[at] - peak)
                    total += scores[at]
                peaks[tile], totals[tile] = peak, total
                sums = mixed + tile * depth
                for column in range(0, size, ROWS):
                    some, these = min(ROWS, size - column), values + column
                    strides = size, STEP * size, 1
                    multiply(product, these, strides, scores, _BY_WIDTH, some, used, None)
                    for at in range(column * WIDTH, (column + some) * WIDTH, WIDTH):
                        sums[at] = sums[at] * decay + product[at - column * WIDTH]

        for index in range(count):
            query = first + index
            own = (first_row + query // group) * heads + kv_head * group + query % group
            lane, whole = index // WIDTH * WIDTH * depth + index % WIDTH, view(totals, 0)[index]
            for at in range(size):
                view(values, 0)[at] = view(mixed, 0)[lane + at * WIDTH]
            out[own * size] = values[0] * (1 / whole)
            logarithms[own] = view(peaks, 0)[index] + math.log(whole) * LOG2_E
