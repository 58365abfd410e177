"""Attention in plain torch. A row's shared prefix and own suffix are computed apart, and merged.

A small step spends much of its time on calls, so buffers and their views are made once a step.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from volcano_ray.engine.kernels.cpu.padding import Padded, padded_batches
from volcano_ray.engine.kernels.cpu.softmax import exponentiate, in_range, score
from volcano_ray.engine.layers.linear import is_onednn_bfloat16
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.shape import DecoderShape

_FEW_QUERIES = 8  # up to here, each reads its values in place faster than they are gathered


@dataclass(frozen=True, kw_only=True, slots=True)
class _Batch:
    places: Tensor  # of the keys, and then of the values unless those are read in place
    gathered: Tensor  # [places, head_size]
    keys: Tensor  # [items, head_size, keys]
    values: Tensor | tuple[Tensor, Tensor]  # gathered, or each query's places and where they start
    mask: Tensor | None  # [blocks, 1, queries or 1, keys]
    scores_by_block: Tensor  # [blocks, KV heads, queries, keys]
    scores: Tensor  # this and the rest are [items, queries, ...]
    queries: Tensor
    sums: Tensor
    totals: Tensor
    peaks: Tensor

    def attend(self, stored: Tensor, below_peaks: bool) -> None:
        if stored.dtype == self.gathered.dtype:
            torch.index_select(stored, 0, self.places, out=self.gathered)
        else:
            self.gathered.copy_(stored.index_select(0, self.places))
        if self.mask is not None:
            self.scores_by_block.copy_(self.mask)
        scores = score(self.queries, self.keys, self.scores, adding=self.mask is not None)
        if below_peaks:
            scores -= torch.amax(scores, -1, keepdim=True, out=self.peaks)
        weights = exponentiate(scores, self.totals)
        if isinstance(self.values, Tensor):
            torch.bmm(weights, self.values, out=self.sums)
        else:
            self.sums.copy_(_add_up(stored, *self.values, weights.view(-1)).view_as(self.sums))


class TorchAttention:
    """One step's attention, called for each layer.

    A `careful` one takes scores of any size: it works in float32 and subtracts each row's peak.
    """

    def __init__(
        self,
        plan: Plan,
        shape: DecoderShape,
        rotations: Tensor,
        stored_as: torch.dtype,
        careful: bool = False,
    ) -> None:
        self._shape, self._device, size = shape, rotations.device, shape.head_size
        self._is_careful = careful or not rotations.is_cpu  # checking the range would stop a GPU
        self._careful = functools.cache(
            lambda: TorchAttention(plan, shape, rotations, stored_as, careful=True)
        )
        is_narrow = not careful and is_onednn_bfloat16(self._device, stored_as)
        self._dtype = stored_as if is_narrow else torch.float32
        self._reads_in_place = self._dtype == stored_as
        self._slots = self._indices(plan.slots)
        self._rotations = rotations[self._indices(plan.positions)][:, None]
        all_heads = shape.heads + 2 * shape.kv_heads
        self._wide = rotations.new_empty(len(plan.ids), all_heads, size, dtype=torch.float32)
        self._narrow = self._wide.to(stored_as)  # `_wide` itself if that is float32
        turning = self._wide[:, : shape.heads + shape.kv_heads]
        self._turning = torch.view_as_complex(turning.unflatten(-1, (-1, 2)))
        self._keys_and_values = self._narrow[:, shape.heads :]
        self._heads = (self._narrow if self._reads_in_place else self._wide).view(-1, size)

        padded = list(padded_batches(plan, shape, self._device.type))
        counts = [each.rows.size for each in padded]
        new = self._heads.new_empty
        self._gathered = new(max(2 * each.keys.size for each in padded), size)
        self._scores = new(max(each.keys.size * each.rows.shape[1] for each in padded))
        buffers = [new(sum(counts), width) for width in (size, size, 1, 1)]
        self._queries, self._sums, self._totals, self._peaks = buffers
        self._batches = list(map(self._batch, padded, *(each.split(counts) for each in buffers)))

        rows, heads, is_real = np.hstack(
            [np.reshape([each.rows, each.heads, each.is_real], (3, -1)) for each in padded]
        )
        self._sources = self._indices(rows * all_heads + heads)
        # Each head of each row is in the buffers once for its own block, and once for a shared one.
        places = np.flatnonzero(is_real)
        owners = (rows * shape.heads + heads)[places]
        parts = np.bincount(owners)
        self._places = self._indices(places[owners.argsort(kind="stable")])
        self._parts, self._starts = self._indices(parts), self._indices(parts.cumsum() - parts)

    def __call__(self, qkv: Tensor, cache: Tensor) -> Tensor:
        self._wide.copy_(qkv)
        self._turning.mul_(self._rotations)
        self._narrow.copy_(self._wide)
        cache.index_copy_(0, self._slots, self._keys_and_values)
        torch.index_select(self._heads, 0, self._sources, out=self._queries)
        stored = cache.view(-1, self._shape.head_size)
        for batch in self._batches:
            batch.attend(stored, below_peaks=self._is_careful)
        shares = self._shares() if self._is_careful else None
        totals = _add_up(self._totals, self._places, self._starts, shares)
        if not (self._is_careful or in_range(totals)):
            return self._careful()(qkv, cache)
        sums = _add_up(self._sums, self._places, self._starts, shares)
        return sums.div_(totals).view(qkv.shape[0], -1).to(qkv.dtype)

    def _shares(self) -> Tensor:
        """The factors that bring a row's two parts below the same peak."""
        highest = embedding_bag(self._places, self._peaks, self._starts, mode="max")
        highest = highest.repeat_interleave(self._parts, output_size=len(self._places))
        return (self._peaks[self._places, 0] - highest).exp2_()

    def _batch(self, padded: Padded, *buffers: Tensor) -> _Batch:
        (items, count), keys = padded.rows.shape, padded.keys.shape[1]
        in_place = count <= _FEW_QUERIES and self._reads_in_place
        places = self._indices(padded.keys if in_place else np.stack([padded.keys, padded.values]))
        gathered = self._gathered[: len(places)]
        by_item = gathered.view(-1, items, keys, self._shape.head_size)
        values: Tensor | tuple[Tensor, Tensor] = by_item[-1]
        if in_place:
            starts = np.arange(items * count) * keys
            values = self._indices(padded.values.repeat(count, 0)), self._indices(starts)
        mask = None
        if padded.unseen.any():
            bias = torch.from_numpy(np.where(padded.unseen, np.float32("-inf"), np.float32(0)))
            mask = bias.to(self._device, self._dtype)[:, None]
        scores = self._scores[: items * count * keys].view(items, count, keys)
        queries, sums, totals, peaks = (each.view(items, count, -1) for each in buffers)
        return _Batch(
            places=places,
            gathered=gathered,
            keys=by_item[0].mT,
            values=values,
            mask=mask,
            scores_by_block=scores.unflatten(0, (-1, self._shape.kv_heads)),
            scores=scores,
            queries=queries,
            sums=sums,
            totals=totals,
            peaks=peaks,
        )

    def _indices(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.ravel()).to(self._device, torch.int64)


def _add_up(table: Tensor, places: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """The weighted sum of the table's rows at each run of places, with no copy of them."""
    return torch.embedding_bag(table, places, starts, per_sample_weights=weights)[0]
