"""A conversation as the engine takes it: token ids, with image tiles in their places."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from volcano_ray.core.chat import Conversation, Image
from volcano_ray.models.text import TextCodec


class Box(NamedTuple):
    """A part of the upright photo, in shares of its sides. Padding lies beyond 0 or 1."""

    left: float = 0
    top: float = 0
    right: float = 1
    bottom: float = 1


@dataclass(frozen=True)
class Tile:
    """One input of the vision tower. Its `length` positions end with its grid, row by row."""

    key: int  # negative, so that it is no token's id
    length: int
    pixels: np.ndarray = field(compare=False, repr=False)
    box: Box = field(default=Box(), compare=False)

    @classmethod
    def of(cls, identity: str, length: int, pixels: np.ndarray, box: Box) -> Tile:
        """Keyed by `identity`, which must cover the image's content and all that was done to it."""
        key = -1 - int.from_bytes(hashlib.sha256(identity.encode()).digest())
        return cls(key, length, pixels, box)


type Piece = str | int | Tile  # text, a control token's id, or a tile
type Layouts = Mapping[Image, Sequence[Piece]]  # what stands for each image in a prompt


@dataclass(frozen=True, kw_only=True)
class ChatTemplate:
    """How a family writes a conversation. The engine, training and exported models all follow it.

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
