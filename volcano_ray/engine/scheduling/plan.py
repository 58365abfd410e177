"""Packs a step's chunks into flat arrays, with attention split into shared and own blocks.

Sequences under one prefix get neighbouring rows and one shared block, which reads that prefix
once. Each also gets a causal block over its own suffix. The kernels merge the two.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from volcano_ray.engine.scheduling.job import Chunk
from volcano_ray.engine.scheduling.prefix_tree import Node
from volcano_ray.engine.scheduling.scheduler import Step
from volcano_ray.models.prompt import Tile

_LEAST_SAVED_READS = 48  # below this, a shared block costs more than it saves


class Patch(NamedTuple):
    """Rows `row:row + length` take a tile's features from `offset` on."""

    row: int
    tile: Tile
    offset: int
    length: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A block is (first row, rows, first key, keys), where keys index `key_slots`."""

    ids: np.ndarray  # [rows]; 0 under a patch, and negative for a pick of the step before
    positions: np.ndarray  # [rows]
    slots: np.ndarray  # [rows], where each row's key and value go
    patches: list[Patch]
    key_slots: np.ndarray
    shared: np.ndarray  # [blocks, 4]; every row sees every key
    own: np.ndarray  # [blocks, 4]; the last row sees every key, the one before it one fewer
    shared_rows: int  # the leading rows, which have a shared block
    logit_rows: np.ndarray  # by the step's picks, then by context


def plan(step: Step) -> Plan:
    ids: list[int] = []
    positions: list[int] = []
    slots, key_slots, shared, own, patches, logit_rows = [], [], [], [], [], {}
    key_count = shared_rows = 0
    for prefix, members in _group(step.chunks):
        if prefix:
            rows = sum(chunk.stop - chunk.start + len(chunk.context.draft) for chunk in members)
            shared.append((len(ids), rows, key_count, prefix))
            key_slots.append(members[0].context.slots[:prefix])
            key_count += prefix
            shared_rows += rows
        for context, start, stop, _ in members:
            row = len(ids)
            ids += context.keys[start:stop]
            logit_rows[context] = range(len(ids) - 1, len(ids) + len(context.draft))
            ids += context.draft
            stop += len(context.draft)
            own.append((row, stop - start, key_count, stop - prefix))
            key_slots.append(context.slots[prefix:stop])
            key_count += stop - prefix
            slots.append(context.slots[start:stop])
            positions += range(start, stop)
            for position, tile in context.tiles:
                if start < position + tile.length and position < stop:
                    first, end = max(start, position), min(stop, position + tile.length)
                    patches.append(Patch(row + first - start, tile, first - position, end - first))
                    ids[row + first - start : row + end - start] = [0] * (end - first)
    return Plan(
        ids=np.array(ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.concatenate(slots),
        patches=patches,
        key_slots=np.concatenate(key_slots),
        shared=np.array(shared, np.int32).reshape(-1, 4),
        own=np.array(own, np.int32),
        shared_rows=shared_rows,
        logit_rows=np.array(
            [row for job in step.picking for c in job.contexts for row in logit_rows[c]], np.int64
        ),
    )


def _group(chunks: list[Chunk]) -> list[tuple[int, list[Chunk]]]:
    """Cuts the tree where that saves the most reads. Chunks that share nothing come last."""
    members: dict[Node, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        members[chunk.prefix].append(chunk)
    nodes = set(members)
    for node in list(nodes):
        while node.parent is not None and node.parent not in nodes:
            node = node.parent
            nodes.add(node)
    saved: dict[Node, int] = defaultdict(int)
    groups: dict[Node, list[tuple[int, list[Chunk]]]] = defaultdict(list)
    # Ties are broken by slot and not by address, so that a run repeats exactly.
    for node in sorted(nodes, key=lambda n: (n.end, n.end and n.slots.item(0)), reverse=True):
        saved_here = (len(members[node]) - 1) * node.end
        if saved_here >= max(saved[node], _LEAST_SAVED_READS):
            saved[node], groups[node] = saved_here, [(node.end, members[node])]
        if node.parent is not None:
            members[node.parent] += members[node]
            saved[node.parent] += saved[node]
            groups[node.parent] += groups[node]
    grouped = {chunk.context for _, group in groups[node] for chunk in group}  # `node` is the root
    return [*groups[node], (0, [chunk for chunk in chunks if chunk.context not in grouped])]
