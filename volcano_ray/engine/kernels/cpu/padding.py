"""Pads a plan's blocks of about one size into batches, for torch's batched products.

Each KV head of each block is one item of a batch. The query heads that share it become its rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from volcano_ray.engine.kernels.cpu.softmax import VALUES_AT_ONCE
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.shape import DecoderShape

# Costs are in query-key pairs.
_READ_COST = 6  # of gathering one key
_CALL_COST = {"cpu": 8000, "cuda": 100_000}  # of one more batch
_PIECE_ROWS = 128
_KEY_MULTIPLE = 16  # oneDNN compiles a kernel for each new shape


@dataclass(frozen=True, kw_only=True)
class Padded:
    """Padding repeats the last row or key, so that no unwritten slot is read."""

    rows: np.ndarray  # [items, queries], each query's row in the step
    heads: np.ndarray  # [items, queries]
    is_real: np.ndarray  # [items, queries]
    keys: np.ndarray  # [items, keys], as places in a layer's pool seen as [-1, head_size]
    values: np.ndarray  # likewise
    unseen: np.ndarray  # [blocks, queries or 1, keys]


def padded_batches(plan: Plan, shape: DecoderShape, device: str) -> Iterator[Padded]:
    pairs = VALUES_AT_ONCE[device] // shape.heads
    for blocks, is_shared in ((plan.own, False), (plan.shared, True)):
        for similar in _similar(_cut_up(blocks, pairs, is_shared), shape, device):
            yield _pad(similar, plan.key_slots, shape, is_shared)


def _pad(blocks: np.ndarray, key_slots: np.ndarray, shape: DecoderShape, is_shared: bool) -> Padded:
    kv_heads, group = shape.kv_heads, shape.heads // shape.kv_heads
    first_row, row_count, first_key, key_count = blocks.T[:, :, None]
    row = np.arange(row_count.max()).repeat(group)
    key = np.arange(-(-key_count.max() // _KEY_MULTIPLE) * _KEY_MULTIPLE)
    kv_head = np.tile(np.arange(kv_heads), len(blocks))[:, None]
    slots = key_slots[first_key + np.minimum(key, key_count - 1)].repeat(kv_heads, 0)
    keys = slots.astype(np.int64) * 2 * kv_heads + kv_head
    seen = key_count
    if not is_shared and len(row) > group:
        seen = key_count - np.maximum(row_count - 1 - row, 0)
    return Padded(
        rows=(first_row + np.minimum(row, row_count - 1)).repeat(kv_heads, 0),
        heads=kv_head * group + np.arange(len(row)) % group,
        is_real=(row < row_count).repeat(kv_heads, 0),
        keys=keys,
        values=keys + kv_heads,
        unseen=key >= seen[..., None],
    )


def _cut_up(blocks: np.ndarray, pairs: int, is_shared: bool) -> np.ndarray:
    """Fewer rows have fewer scores at once. Early causal rows also skip the later keys."""
    is_long, pieces = blocks[:, 1] > _PIECE_ROWS, []
    for first_row, rows, first_key, keys in blocks[is_long].tolist():
        most_rows = max(_PIECE_ROWS, pairs // keys) if is_shared else _PIECE_ROWS
        for start in range(0, rows, most_rows):
            stop = min(start + most_rows, rows)
            seen = keys if is_shared else keys - rows + stop
            pieces.append((first_row + start, stop - start, first_key, seen))
    return np.vstack([blocks[~is_long], *pieces])


def _similar(blocks: np.ndarray, shape: DecoderShape, device: str) -> Iterator[np.ndarray]:
    """Sorts the blocks by size, and cuts wherever the padding would cost more than another call."""
    blocks = blocks[np.lexsort((blocks[:, 3], np.log2(blocks[:, 1]).round()))]
    start = real = rows = keys = 0
    for index, (_, block_rows, _, block_keys) in enumerate(blocks.tolist()):
        cost = block_keys * (block_rows + _READ_COST)
        rows, keys, real = max(rows, block_rows), max(keys, block_keys), real + cost
        gathered = (index + 1 - start) * keys
        wasted = gathered * (rows + _READ_COST) - real
        values = gathered * (2 * shape.kv_heads * shape.head_size + rows * shape.heads)
        if index > start and (wasted > _CALL_COST[device] or values > VALUES_AT_ONCE[device]):
            yield blocks[start:index]
            start, real, rows, keys = index, cost, block_rows, block_keys
    if len(blocks):
        yield blocks[start:]
