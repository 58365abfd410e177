"""Turns records into tokens, and packs them as a tree in which a shared prefix stands once.

Each answer is one path from the root: the very prompt that the engine would build for it, then the
answer. A token attends to its ancestors, so the loss is that of each record on its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from volcano_ray.core.chat import Conversation, Image, Turn
from volcano_ray.core.images import load_image
from volcano_ray.core.sample import ImageSource, Sample
from volcano_ray.models.families.base import Family
from volcano_ray.models.prompt import AXES, Piece, Prompt, Tile, rotary_positions
from volcano_ray.train.recipe import WEIGHT

_ROOT = -1


class Example(NamedTuple):
    prompt: Prompt
    answer: list[int]
    weight: float  # of each answer token in the loss


class Tokenised(NamedTuple):
    examples: list[Example]
    is_shortened: bool


class Tokeniser:
    """Turns a record into an example for each answer. It keeps images, so make one per batch."""

    def __init__(self, family: Family, max_length: int) -> None:
        self._family, self._max_length = family, min(max_length, family.shape.context)
        self._images: dict[ImageSource, Image] = {}
        self._layouts: dict[Image, Sequence[Piece]] = {}

    def __call__(self, record: Sample) -> Tokenised:
        turns = tuple(
            Turn(m.role, m.text, tuple(map(self._load, m.images))) for m in record.messages
        )
        examples = []
        for at in (at for at in range(1, len(turns), 2) if turns[at].text):
            prompt = self._family.prompt(Conversation(turns[:at], record.system), self._layouts)
            prompt = self._family.without_thinking(prompt)
            answer = [*self._family.answer_ids(turns[at].text), self._family.end_ids[0]]
            room = self._max_length - len(prompt.keys)
            if room > 0:
                examples.append(Example(prompt, answer[:room], record.columns.get(WEIGHT, 1.0)))
            if room < len(answer):
                return Tokenised(examples, True)
        return Tokenised(examples, False)

    def _load(self, source: ImageSource) -> Image:
        if source not in self._images:
            image = load_image(source)
            self._layouts[image] = self._family.lay_out(image)
            self._images[source] = image
        return self._images[source]


@dataclass
class Pack:
    """One forward pass. Each list but the last three has an entry for each row."""

    ids: list[int] = field(default_factory=list)  # 0 under a tile
    positions: list[list[int]] = field(default_factory=list)  # on each rotary axis
    parents: list[int] = field(default_factory=list)
    tiles: list[tuple[int, Tile]] = field(default_factory=list)  # with the row where each starts
    targets: list[tuple[int, int]] = field(default_factory=list)  # a row, and its next token
    weights: list[float] = field(default_factory=list)  # for each target

    @classmethod
    def idle(cls) -> Pack:
        """A pack with no targets, for a worker that must keep in step with busier ones."""
        return cls([0], [[0] * AXES], [_ROOT])

    def visibility(self) -> np.ndarray:
        """[rows, rows]: true where the column is the row or one of its ancestors."""
        sees = np.eye(len(self.ids), dtype=bool)
        for row, parent in enumerate(self.parents):
            if parent != _ROOT:
                sees[row] |= sees[parent]
        return sees


class _Tree:
    def __init__(self) -> None:
        self.pack = Pack()
        self._rows: dict[tuple[int, int], int] = {}  # by parent and key

    def has_room(self, examples: Iterable[Example], limit: int) -> bool:
        rows = dict(self._rows)
        for example in examples:
            row = _ROOT
            for key in _inputs(example):
                row = rows.setdefault((row, key), len(rows))
        return len(rows) <= limit or not self._rows

    def add(self, example: Example) -> None:
        pack, tiles, path = self.pack, dict(example.prompt.tiles), [_ROOT]
        keys = _inputs(example)
        positions = rotary_positions(example.prompt.tiles, len(keys))
        for position, key in enumerate(keys):
            row = self._rows.setdefault((path[-1], key), len(pack.ids))
            if row == len(pack.ids):
                pack.ids.append(max(key, 0))
                pack.positions.append(positions[position].tolist())
                pack.parents.append(path[-1])
                if position in tiles:
                    pack.tiles.append((row, tiles[position]))
            path.append(row)
        pack.targets += zip(path[-len(example.answer) :], example.answer, strict=True)
        pack.weights += [example.weight] * len(example.answer)


def _inputs(example: Example) -> tuple[int, ...]:
    return (*example.prompt.keys, *example.answer[:-1])  # nothing is predicted from the last


def pack_records(records: Sequence[Sample], tokenise: Tokeniser, limit: int) -> Iterator[Pack]:
    """Packs of at most `limit` rows. An image's neighbouring records share one, if they fit."""
    tree = _Tree()
    for _, group in groupby(records, lambda record: record.images or id(record)):
        by_record = [tokenise(record).examples for record in group]
        everything = [example for examples in by_record for example in examples]
        for index, examples in enumerate(by_record):
            if not tree.has_room(examples if index else everything, limit):
                yield tree.pack
                tree = _Tree()
            for example in examples:
                tree.add(example)
    if tree.pack.ids:
        yield tree.pack
