"""Runs one scheduled step on the device: vision tower, decoder, sampler."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from volcano_ray.engine.counters import Counters
from volcano_ray.engine.decoder import Decoder
from volcano_ray.engine.job import Pick
from volcano_ray.engine.plan import Patch, Plan, plan
from volcano_ray.engine.sampler import pick_tokens
from volcano_ray.engine.scheduler import Step
from volcano_ray.engine.tile_cache import TileCache


class Runner:
    def __init__(
        self, decoder: Decoder, vision: nn.Module, capacity: int, vision_batch: int
    ) -> None:
        self.decoder, self.capacity = decoder, capacity
        self.counters = Counters()
        self.pool = decoder.new_pool(capacity + 1)  # padding rows write to the last slot
        # Gives the logit rows' states from a recorded CUDA graph, or None if there is none to use.
        self.replay: Callable[[Plan], Tensor | None] = lambda _: None
        # Features outlive eviction from the pool, and serve a tile in another place.
        self.tiles = TileCache(vision, self.pool, vision_batch)

    @torch.inference_mode()
    def run(self, step: Step, meanwhile: Callable[[], None]) -> list[Pick | Exception]:
        """Calls `meanwhile` as the long wait begins: on a GPU, once the kernels are launched."""
        packed = plan(step)
        self.counters.steps += 1
        self.counters.computed_tokens += len(packed.ids)
        self.counters.attended_keys += len(packed.key_slots)
        if self.pool.is_cpu:
            meanwhile()
        states = self.replay(packed)
        if states is None:
            wanted = torch.from_numpy(packed.logit_rows).to(self.pool.device)
            attend = self.decoder.kernels.attention(packed)
            states = self.decoder.forward(
                self.embed(packed.ids, packed.patches), self.pool, attend, wanted
            )
        logits = self.decoder.head(states) if step.picking else None
        if not self.pool.is_cpu:
            meanwhile()
        return [] if logits is None else pick_tokens(logits, step.picks)

    def embed(self, ids: np.ndarray, patches: list[Patch]) -> Tensor:
        hidden = self.decoder.embedding.index_select(0, torch.from_numpy(ids).to(self.pool.device))
        if patches:
            ranges = [np.arange(p.row, p.row + p.length) for p in patches]
            rows = torch.from_numpy(np.concatenate(ranges)).to(self.pool.device)
            # After that copy, which would wait for the tower.
            features = self.tiles.features([p.tile for p in patches])
            hidden[rows] = torch.cat(
                [f[p.offset : p.offset + p.length] for p, f in zip(patches, features, strict=True)]
            )
            self.counters.image_tokens += len(rows)
            self.counters.vision_passes = self.tiles.passes
        return hidden
