"""Runs one scheduled step on the device: vision tower, decoder, sampler."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from volcano_ray.engine.counters import Counters
from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.layers.sampler import ReadTokens, sample_tokens
from volcano_ray.engine.layers.tile_cache import TileCache
from volcano_ray.engine.scheduling.plan import ImageRows, Plan, plan
from volcano_ray.engine.scheduling.scheduler import Step


class ModelRunner:
    """Owns the weights and the KV pool. Only the engine's thread may call it."""

    def __init__(
        self, decoder: Decoder, vision: nn.Module, capacity: int, vision_batch: int
    ) -> None:
        self.decoder, self.capacity = decoder, capacity
        self.counters = Counters()
        self.pool = decoder.new_pool(capacity + 1)  # padding rows write to the last slot
        # Gives the logit rows' states from a CUDA graph, or None for a step that fits none.
        self.replay: Callable[[Plan, Tensor], Tensor | None] | None = None
        # Features outlive eviction from the pool, and serve a tile in another place.
        self.tiles = TileCache(vision, self.pool, vision_batch)
        self._sampled = torch.empty(0)  # the last step's tokens, on the device

    @torch.inference_mode()
    def launch(self, step: Step, while_busy: Callable[[], None]) -> ReadTokens:
        """Starts a step, and gives the function that waits for its tokens.

        `while_busy` is called as the long wait begins: on a GPU, once the kernels are launched.
        """
        packed = plan(step)
        self.counters.steps += 1
        self.counters.computed_tokens += len(packed.ids)
        self.counters.attended_keys += len(packed.key_slots)
        if self.pool.is_cpu:
            while_busy()
        hidden = self.embed(packed.ids, packed.image_rows)
        states = self.replay(packed, hidden) if self.replay else None
        if states is None:
            wanted = to_device(packed.logit_rows, self.pool.device)
            attend = self.decoder.kernels.attention(packed)
            states = self.decoder.forward(hidden, self.pool, attend, wanted)
        read: ReadTokens = list
        if step.to_sample:
            self._sampled, read = sample_tokens(self.decoder.head(states), step.sampled_rows)
        if not self.pool.is_cpu:
            while_busy()
        return read

    def embed(self, ids: np.ndarray, image_rows: list[ImageRows]) -> Tensor:
        """The decoder's input. A negative id indexes the last step's tokens, from their end."""
        tokens = to_device(ids, self.pool.device)
        if ids.min() < 0:
            tokens = tokens.where(tokens >= 0, self._sampled[tokens.clamp(max=0)])
        hidden = self.decoder.embedding.index_select(0, tokens)
        features = self.tiles.features([span.tile for span in image_rows])
        for (row, _, offset, length), of_tile in zip(image_rows, features, strict=True):
            hidden[row : row + length] = of_tile[offset : offset + length]
            self.counters.image_tokens += length
        self.counters.vision_passes = self.tiles.passes
        return hidden
