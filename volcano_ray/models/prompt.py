"""A conversation as the engine takes it: token ids, with image tiles in their places."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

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
        """`identity` must cover the image's content and all that was done to it."""
        key = -1 - int.from_bytes(hashlib.sha256(identity.encode()).digest())
        return cls(key, length, pixels, box)


type Piece = str | int | Tile  # text, a control token's id, or a tile


@dataclass(frozen=True)
class Prompt:
    keys: tuple[int, ...]  # token ids, and a tile's key at each of its positions
    tiles: tuple[tuple[int, Tile], ...] = ()  # with the position where each starts

    @classmethod
    def assemble(cls, pieces: Iterable[Piece], codec: TextCodec) -> Prompt:
        """Neighbouring texts are encoded as one, as they would be in a whole prompt."""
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
