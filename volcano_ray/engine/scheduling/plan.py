"""Packs a step's chunks into flat arrays, with attention split into shared and own blocks.

Sequences under one prefix get neighbouring rows and one shared block, which reads that prefix
once. Each also gets a causal block over its own suffix. The kernels merge the two.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from volcano_ray.engine.scheduling.prefix_tree import Node
from volcano_ray.engine.scheduling.scheduler import Step
from volcano_ray.engine.scheduling.sequence import Chunk
from volcano_ray.models.prompt import AXES, Tile, rotary_positions

_LEAST_SAVED_READS = 48  # below this, a shared block costs more than it saves


class ImageRows(NamedTuple):
    """Rows `row:row + length` take a tile's features from `offset` on."""

    row: int
    tile: Tile
    offset: int
    length: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One step as flat arrays: the kernels' input, known elsewhere as attention metadata.

    A block is (first row, rows, first key, keys), where keys index `key_slots`.
    """

    ids: np.ndarray  # [rows]; 0 under an image, and negative for a token of the step before
    positions: np.ndarray  # [rows, AXES], for the rotary embedding
    slots: np.ndarray  # [rows], where each row's key and value go
    image_rows: list[ImageRows]
    key_slots: np.ndarray
    shared: np.ndarray  # [blocks, 4]; every row sees every key
    own: np.ndarray  # [blocks, 4]; the last row sees every key, the one before it one fewer
    shared_rows: int  # the leading rows, which have a shared block
    logit_rows: np.ndarray  # by the step's groups, then by sequence


def plan(step: Step) -> Plan:
    ids: list[int] = []
    positions: list[int] = []
    slots, key_slots, shared, own, image_rows, logit_rows = [], [], [], [], [], {}
    on_axes: list[tuple[int, np.ndarray]] = []
    key_count = shared_rows = 0
    for prefix, members in _by_shared_prefix(step.chunks):
        if prefix:
            rows = sum(chunk.stop - chunk.start + len(chunk.sequence.draft) for chunk in members)
            shared.append((len(ids), rows, key_count, prefix))
            key_slots.append(members[0].sequence.slots[:prefix])
            key_count += prefix
            shared_rows += rows
        for sequence, start, stop, _ in members:
            row = len(ids)
            ids += sequence.keys[start:stop]
            logit_rows[sequence] = range(len(ids) - 1, len(ids) + len(sequence.draft))
            ids += sequence.draft
            stop += len(sequence.draft)
            own.append((row, stop - start, key_count, stop - prefix))
            key_slots.append(sequence.slots[prefix:stop])
            key_count += stop - prefix
            slots.append(sequence.slots[start:stop])
            positions += range(start - sequence.skipped, stop - sequence.skipped)
            if start < sequence.axes_end:
                on_axes.append((row, rotary_positions(sequence.prompt.tiles, stop)[start:]))
            for position, tile in sequence.prompt.tiles:
                if start < position + tile.length and position < stop:
                    first, end = max(start, position), min(stop, position + tile.length)
                    image_rows.append(
                        ImageRows(row + first - start, tile, first - position, end - first)
                    )
                    ids[row + first - start : row + end - start] = [0] * (end - first)
    by_axis = np.array(positions, np.int32)[:, None].repeat(AXES, 1)
    for row, some in on_axes:
        by_axis[row : row + len(some)] = some
    return Plan(
        ids=np.array(ids, np.int32),
        positions=by_axis,
        slots=np.concatenate(slots),
        image_rows=image_rows,
        key_slots=np.concatenate(key_slots),
        shared=np.array(shared, np.int32).reshape(-1, 4),
        own=np.array(own, np.int32),
        shared_rows=shared_rows,
        logit_rows=np.array(
            [row for group in step.to_sample for c in group.sequences for row in logit_rows[c]],
            np.int64,
        ),
    )


def _by_shared_prefix(chunks: list[Chunk]) -> list[tuple[int, list[Chunk]]]:
    """Sorts chunks under the prefixes that save the most reads, each given with its length.

    Chunks that share nothing come last.
    """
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
    grouped = {chunk.sequence for _, some in groups[node] for chunk in some}  # `node` is the root
    return [*groups[node], (0, [chunk for chunk in chunks if chunk.sequence not in grouped])]
