"""Runs one scheduled step on the device: vision tower, decoder, sampler."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from volcano_ray.engine.counters import Counters
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.layers.sampler import ReadPicks, pick_tokens
from volcano_ray.engine.scheduling.plan import Patch, Plan, plan
from volcano_ray.engine.scheduling.scheduler import Step
from volcano_ray.engine.tile_cache import TileCache
from volcano_ray.engine.transfer import to_device


class Runner:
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
        self._picked = torch.empty(0)  # the last step's tokens, on the device

    @torch.inference_mode()
    def launch(self, step: Step, meanwhile: Callable[[], None]) -> ReadPicks:
        """Calls `meanwhile` as the long wait begins: on a GPU, once the kernels are launched."""
        packed = plan(step)
        self.counters.steps += 1
        self.counters.computed_tokens += len(packed.ids)
        self.counters.attended_keys += len(packed.key_slots)
        if self.pool.is_cpu:
            meanwhile()
        hidden = self.embed(packed.ids, packed.patches)
        states = self.replay(packed, hidden) if self.replay else None
        if states is None:
            wanted = to_device(packed.logit_rows, self.pool.device)
            attend = self.decoder.kernels.attention(packed)
            states = self.decoder.forward(hidden, self.pool, attend, wanted)
        read: ReadPicks = list
        if step.picking:
            self._picked, read = pick_tokens(self.decoder.head(states), step.picks)
        if not self.pool.is_cpu:
            meanwhile()
        return read

    def embed(self, ids: np.ndarray, patches: list[Patch]) -> Tensor:
        tokens = to_device(ids, self.pool.device)
        if ids.min() < 0:
            tokens = tokens.where(tokens >= 0, self._picked[tokens.clamp(max=0)])
        hidden = self.decoder.embedding.index_select(0, tokens)
        features = self.tiles.features([patch.tile for patch in patches])
        for (row, _, offset, length), of_tile in zip(patches, features, strict=True):
            hidden[row : row + length] = of_tile[offset : offset + length]
            self.counters.image_tokens += length
        self.counters.vision_passes = self.tiles.passes
        return hidden
