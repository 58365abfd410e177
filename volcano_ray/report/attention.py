"""Section 5 of the Volcano paper: how a text's tokens attend to the image, and where."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from volcano_ray.core.chat import Conversation
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.engine.core import EngineCore
from volcano_ray.engine.engine import Engine
from volcano_ray.engine.model_runner import probe_attention
from volcano_ray.models.prompt import Grid, Tile

SIDE = 96  # of a map over the photo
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
        starts = accumulate((tile.length for tile in self.tiles), initial=0)
        for start, tile in zip(starts, self.tiles, strict=False):
            for grid in tile.grids:
                own = weights[..., start + grid.start : start + grid.end]
                painted = np.maximum(painted, _spread(own, grid))
        return painted


def _spread(weights: np.ndarray, grid: Grid) -> np.ndarray:
    """One grid's weights over the whole photo."""
    cells = weights.reshape(*weights.shape[:-1], grid.rows, grid.columns + grid.newlines)
    centres, (left, top, right, bottom) = (np.arange(SIDE) + 0.5) / SIDE, grid.box
    rows, columns = (
        np.floor((centres - low) / (high - low) * count).astype(int).clip(-1, count)
        for low, high, count in ((top, bottom, grid.rows), (left, right, grid.columns))
    )
    margins = [*[(0, 0)] * (cells.ndim - 2), (0, 1), (0, 1)]  # so that index -1 is 0 too
    return np.pad(cells[..., : grid.columns], margins)[..., rows[:, None], columns]


async def attention_of(engine: Engine, chat: Conversation, text: str) -> Attention:
    """The attention of `text`, given as the answer, to the conversation's first image."""
    if not isinstance(core := engine.core, EngineCore):
        raise InputError("explain needs the engine: --backend transformers shows no attention")
    family = engine.family
    prompt = family.without_thinking(await engine.prompt(chat))
    answer = family.answer_ids(text)[: family.context - len(prompt.keys)]
    if not text or not prompt.tiles:
        raise SampleError("there is no attention to show: it needs an image, and a text")
    first = {piece for piece in await engine.layout(chat.images[0]) if isinstance(piece, Tile)}
    placed = prompt.tiles[: len(first.intersection(tile for _, tile in prompt.tiles))]
    pool = LayerPool([row + at for row, tile in placed for at in range(tile.length)])
    await core.when_idle(partial(probe_attention, prompt=prompt, answer=answer, take=pool.add))
    tokens = list(map(family.codec.stream(), answer))
    return Attention(tokens, pool.pooled(), [tile for _, tile in placed])
