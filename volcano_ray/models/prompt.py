"""A conversation as the engine takes it: token ids, with image tiles in their places."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from volcano_ray.core.chat import Conversation, Image
from volcano_ray.models.text import TextCodec

AXES = 3  # of a rotary position: time, row and column. Text has the same number on each


class Box(NamedTuple):
    """A part of the upright photo, in shares of its sides. Padding lies beyond 0 or 1."""

    left: float = 0
    top: float = 0
    right: float = 1
    bottom: float = 1

    @classmethod
    def cells(cls, rows: int, columns: int) -> list[Box]:
        return [
            cls(column / columns, row / rows, (column + 1) / columns, (row + 1) / rows)
            for row in range(rows)
            for column in range(columns)
        ]

    @classmethod
    def square(cls, side: int, size: tuple[int, int]) -> Box:
        """In the middle of a photo of this width and height."""
        across, down = (side / each / 2 for each in size)
        return cls(0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down)


class Grid(NamedTuple):
    """From `start` on, a tile's positions show `box`, row by row."""

    start: int
    rows: int
    columns: int
    box: Box = Box()
    newlines: int = 0  # positions after each row

    @property
    def end(self) -> int:
        return self.start + self.rows * (self.columns + self.newlines)


@dataclass(frozen=True, kw_only=True)
class Tile:
    """One input of the vision tower, which gives `length` positions."""

    key: int  # negative, so that it is no token's id
    length: int
    pixels: np.ndarray = field(compare=False, repr=False)
    grids: Sequence[Grid] = field(compare=False)
    size: tuple[int, ...] = ()  # what else the family's tower must be told
    has_axes: bool = False  # its rotary positions go by row and column

    @property
    def skipped(self) -> int:
        """By how much it puts the rotary positions of later tokens behind their indices."""
        return self.length - max(self.grids[0].rows, self.grids[0].columns) if self.has_axes else 0


def tile_key(identity: str) -> int:
    """`identity` must cover the image's content and all that was done to it."""
    return -1 - int.from_bytes(hashlib.sha256(identity.encode()).digest())


def rotary_positions(tiles: Iterable[tuple[int, Tile]], length: int) -> np.ndarray:
    """Of a sequence's first tokens: [length, AXES]."""
    positions = np.arange(length, dtype=np.int32)[:, None].repeat(AXES, 1)
    for start, tile in tiles:
        if tile.has_axes and start < length:
            own = positions[start : start + tile.length]
            rows, columns = np.divmod(np.arange(len(own)), tile.grids[0].columns)
            own[:] = own[0] + np.column_stack([0 * rows, rows, columns])
            positions[start + tile.length :] -= tile.skipped
    return positions


type Piece = str | int | Tile  # text, a control token's id, or a tile
type Layouts = Mapping[Image, Sequence[Piece]]  # what stands for each image in a prompt


@dataclass(frozen=True, kw_only=True)
class ChatTemplate:
    """LLaVA-1.5's and SmolVLM's prompts. The engine, training and exported models all follow it.

    A message is its role's label, its images, its text and its role's ending.
    """

    start: Sequence[str | int]
    labels: Mapping[str, str]  # by role: system, user and assistant
    endings: Mapping[str, Sequence[str | int]]
    default_system: str = ""
    space_before_image: bool = True  # or else the label loses its last space there

    def pieces(self, chat: Conversation, layouts: Layouts) -> Iterator[Piece]:
        yield from self.start
        if system := self.default_system if chat.system is None else chat.system:
            yield from (self.labels["system"], system, *self.endings["system"])
        for turn in chat.turns:
            label = self.labels[turn.role]
            yield label.rstrip() if turn.images and not self.space_before_image else label
            for image in turn.images:
                yield from layouts[image]
            yield from (turn.text, *self.endings[turn.role])
        yield self.labels["assistant"].rstrip()


@dataclass(frozen=True)
class Prompt:
    keys: tuple[int, ...]  # token ids, and a tile's key at each of its positions
    tiles: tuple[tuple[int, Tile], ...] = ()  # with the position where each starts

    @property
    def identity(self) -> Hashable:
        """Equal for prompts with equal outputs. It holds no pixels."""
        return self.keys

    @classmethod
    def assemble(cls, pieces: Iterable[Piece], codec: TextCodec) -> Prompt:
        """Tokenises pieces. Neighbouring texts are encoded as one, as in a whole prompt."""
        keys: list[int] = []
        tiles = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            for piece in ["".join(map(str, run))] if is_text else run:
                if isinstance(piece, str):
                    keys += codec.encode(piece)
                elif isinstance(piece, int):
                    keys.append(piece)
                else:
                    tiles.append((len(keys), piece))
                    keys += [piece.key] * piece.length
        return cls(tuple(keys), tuple(tiles))
