"""A plan's attention in torch. Blocks of about one size are padded into one batched call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from volcano_ray.engine.plan import Plan
from volcano_ray.models.shape import DecoderShape

# Costs are in query-key pairs.
_READ_COST = 6  # of gathering one key
_CALL_COST = {"cpu": 4000, "cuda": 100_000}  # of one more batch
_GATHERED_VALUES = {"cpu": 2**21, "cuda": 2**26}  # in a batch; a CPU should keep them in its cache
_FEW_QUERIES = 16


class _Batch(NamedTuple):
    blocks: int
    queries: Tensor  # rows of the projections seen as [-1, head_size]
    keys: Tensor  # slots
    mask: Tensor | None


class TorchAttention:
    def __init__(self, plan: Plan, shape: DecoderShape, rotations: Tensor) -> None:
        self._shape, self._device, self._key_slots = shape, rotations.device, plan.key_slots
        self._slots = self._indices(plan.slots)
        self._rotations = rotations[self._indices(plan.positions)][:, None]
        self._shared_rows = plan.shared_rows
        self._own = self._prepare(plan.own, len(plan.ids), causal=True)
        self._shared = self._prepare(plan.shared, plan.shared_rows, causal=False)

    def __call__(self, qkv: Tensor, cache: Tensor) -> Tensor:
        shape = self._shape
        turning = qkv[:, : shape.heads + shape.kv_heads]
        turned = turning.float()  # the same tensor, in float32
        torch.view_as_complex(turned.unflatten(-1, (-1, 2))).mul_(self._rotations)
        if turned is not turning:
            turning.copy_(turned)
        cache[self._slots] = qkv[:, shape.heads :]

        heads = qkv.view(-1, shape.head_size)
        attended, own_weight = self._run(*self._own, heads, cache)
        if self._shared_rows:
            shared, shared_weight = self._run(*self._shared, heads, cache)
            share = shared_weight.sub_(own_weight[: len(shared)]).sigmoid_()
            attended[: len(shared)].lerp_(shared, share[:, None])
        return attended.view(len(qkv), -1).to(qkv.dtype)

    def _run(
        self, batches: list[_Batch], order: Tensor, heads: Tensor, cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gives float32 outputs [rows * heads, head_size] and the log-sum-exp of each."""
        kv_heads, size = self._shape.kv_heads, self._shape.head_size
        outputs, weights = [], []
        for blocks, queries, keys, mask in batches:
            q = heads.index_select(0, queries).view(blocks, -1, kv_heads, size).transpose(1, 2)
            kv = cache.index_select(0, keys).view(blocks, -1, 2 * kv_heads, size).transpose(1, 2)
            output, weight = _attend(q, kv, mask)
            outputs.append(output.transpose(1, 2).reshape(-1, size).float())
            weights.append(weight.transpose(1, 2).reshape(-1))
        return _joined(outputs).index_select(0, order), _joined(weights).index_select(0, order)

    def _prepare(self, blocks: np.ndarray, rows: int, causal: bool) -> tuple[list[_Batch], Tensor]:
        """Gives the batches, and where each head of each row is among their outputs."""
        shape = self._shape
        group = shape.heads // shape.kv_heads
        # The query heads that share a KV head become rows: [row, head in group, KV head].
        head_order = np.arange(shape.heads).reshape(shape.kv_heads, group).T.ravel()
        order = np.empty((rows, shape.heads), np.int64)
        batches, done = [], 0
        most_keys = _GATHERED_VALUES[self._device.type] // (2 * shape.kv_heads * shape.head_size)
        for similar in _similar(blocks, most_keys, _CALL_COST[self._device.type]):
            first_row, row_count, first_key, key_count = similar.T[:, :, None]
            row, key = np.arange(row_count.max()), np.arange(key_count.max())
            real_rows = row < row_count
            # Padding repeats the last row or key, so that no unwritten slot is read.
            row_index = first_row + np.minimum(row, row_count - 1)
            keys = self._key_slots[first_key + np.minimum(key, key_count - 1)]
            queries = row_index[..., None] * (shape.heads + 2 * shape.kv_heads) + head_order
            places = done + np.arange(queries.size).reshape(queries.shape)
            order[row_index[real_rows][:, None], head_order] = places[real_rows]
            done += queries.size
            seen = key_count
            if causal and len(row) > 1:
                seen = (key_count - row_count + 1 + row_index - first_row).repeat(group, 1)
            hidden = key >= seen[:, None, :, None]
            mask = None
            if hidden.any():
                bias = np.where(hidden, np.float32("-inf"), np.float32(0))
                mask = torch.from_numpy(bias).to(self._device)
            batches.append(_Batch(len(similar), self._indices(queries), self._indices(keys), mask))
        return batches, self._indices(order)

    def _indices(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.ravel()).to(self._device, torch.int64)


def _attend(q: Tensor, kv: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if not q.is_cpu or q.shape[2] < _FEW_QUERIES:  # the CPU kernel is slow for few 16-bit queries
        q, kv = q.float(), kv.float()
    k, v = kv.chunk(2, 1)
    if q.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, attn_mask=mask
        )
    return attend_by_products(q, k, v, mask)


def attend_by_products(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:
        scores += mask
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _similar(blocks: np.ndarray, most_keys: int, call_cost: int) -> Iterator[np.ndarray]:
    """Sorts the blocks by size, and cuts wherever the padding would cost more than another call."""
    blocks = blocks[np.lexsort((blocks[:, 3], np.log2(blocks[:, 1]).round()))]
    start = real = rows = keys = 0
    for index, (_, block_rows, _, block_keys) in enumerate(blocks.tolist()):
        cost = block_keys * (block_rows + _READ_COST)
        rows, keys, real = max(rows, block_rows), max(keys, block_keys), real + cost
        gathered = (index + 1 - start) * keys
        wasted = gathered * (rows + _READ_COST) - real
        if index > start and (wasted > call_cost or gathered > most_keys):
            yield blocks[start:index]
            start, real, rows, keys = index, cost, block_rows, block_keys
    if len(blocks):
        yield blocks[start:]
