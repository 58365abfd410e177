"""Section 5 of the Volcano paper: how a text's tokens attend to the image, and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from volcano_ray.core.chat import Conversation
from volcano_ray.core.errors import SampleError
from volcano_ray.engine.engine import Engine
from volcano_ray.engine.model_runner import probe_attention
from volcano_ray.models.prompt import Tile

SIDE = 96  # of a map over the photo; a multiple of both families' grids
_TOP = 3


class LayerPool:
    """The mean of the top three over layers, and then over heads. Keeps three layers' worth."""

    def __init__(self, columns: Sequence[int]) -> None:
        self._columns = list(columns)
        self._top: list[Tensor] = []

    def add(self, weights: Tensor) -> None:
        new = weights[..., self._columns]
        for rank, held in enumerate(self._top):
            self._top[rank], new = held.maximum(new), held.minimum(new)
        if len(self._top) < _TOP:
            self._top.append(new)

    def pooled(self) -> np.ndarray:
        """The pooled attention, as [tokens, columns]."""
        by_head = torch.stack(self._top).mean(0)
        return by_head.topk(min(_TOP, len(by_head)), 0).values.mean(0).cpu().numpy()


@dataclass(frozen=True)
class Attention:
    tokens: list[str]
    weights: np.ndarray  # [tokens, the tiles' positions]
    tiles: Sequence[Tile]

    @property
    def amounts(self) -> np.ndarray:
        """Each token's pooled attention to the whole image."""
        return self.weights.sum(1)

    def over_tokens(self, top: int) -> np.ndarray:
        """For each position, the mean of its `top` tokens."""
        return np.sort(self.weights, 0)[-top:].mean(0)

    def on_photo(self, weights: np.ndarray) -> np.ndarray:
        """From [..., positions] to [..., SIDE, SIDE]. What a crop left out is 0."""
        painted = np.zeros((*weights.shape[:-1], SIDE, SIDE), np.float32)
        centres, end = (np.arange(SIDE) + 0.5) / SIDE, 0
        for tile in self.tiles:
            cells, (left, top, right, bottom) = math.isqrt(tile.length), tile.box
            end += tile.length
            grid = weights[..., end - cells**2 : end].reshape(*weights.shape[:-1], cells, cells)
            rows, columns = (
                np.floor((centres - low) / (high - low) * cells).astype(int).clip(-1, cells)
                for low, high in ((top, bottom), (left, right))
            )
            bordered = np.pad(grid, [*[(0, 0)] * (grid.ndim - 2), (0, 1), (0, 1)])  # -1 is 0 too
            painted = np.maximum(painted, bordered[..., rows[:, None], columns])
        return painted


async def attention_of(engine: Engine, chat: Conversation, text: str) -> Attention:
    """The attention of `text`, given as the answer, to the conversation's first image."""
    prompt, family = await engine.prompt(chat), engine.family
    answer = family.answer_ids(text)[: family.shape.context - len(prompt.keys)]
    if not text or not prompt.tiles:
        raise SampleError("there is no attention to show: it needs an image, and a text")
    first = {piece for piece in await engine.layout(chat.images[0]) if isinstance(piece, Tile)}
    placed = prompt.tiles[: len(first)]
    pool = LayerPool([row + at for row, tile in placed for at in range(tile.length)])
    await engine.when_idle(partial(probe_attention, prompt=prompt, answer=answer, take=pool.add))
    tokens = list(map(family.codec.stream(), answer))
    return Attention(tokens, pool.pooled(), [tile for _, tile in placed])
