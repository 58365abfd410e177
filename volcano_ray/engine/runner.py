"""Runs one scheduled step on the device: vision tower, decoder, sampler."""

from __future__ import annotations

from collections import OrderedDict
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

_KEPT_TILES = 64  # features outlive eviction from the pool, and serve a tile in another place


class Runner:
    def __init__(
        self, decoder: Decoder, vision: nn.Module, capacity: int, vision_batch: int
    ) -> None:
        self.decoder, self.capacity = decoder, capacity
        self.counters = Counters()
        self.pool = decoder.new_pool(capacity + 1)  # padding rows write to the last slot
        # Gives the logit rows' states from a recorded CUDA graph, or None if there is none to use.
        self.replay: Callable[[Plan], Tensor | None] = lambda _: None
        self._vision, self._vision_batch = vision, vision_batch
        self._features: OrderedDict[int, Tensor] = OrderedDict()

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

    def forget_images(self) -> None:
        self._features.clear()

    def embed(self, ids: np.ndarray, patches: list[Patch]) -> Tensor:
        hidden = self.decoder.embedding.index_select(0, torch.from_numpy(ids).to(self.pool.device))
        if patches:
            ranges = [np.arange(p.row, p.row + p.length) for p in patches]
            rows = torch.from_numpy(np.concatenate(ranges)).to(self.pool.device)
            self._encode_new_tiles(patches)  # after that copy, which would wait for the tower
            hidden[rows] = torch.cat(
                [self._features[p.tile.key][p.offset : p.offset + p.length] for p in patches]
            )
            self.counters.image_tokens += len(rows)
            while len(self._features) > _KEPT_TILES:
                self._features.popitem(last=False)
        return hidden

    def _encode_new_tiles(self, patches: list[Patch]) -> None:
        new = list({p.tile: None for p in patches if p.tile.key not in self._features})
        for start in range(0, len(new), self._vision_batch):
            tiles = new[start : start + self._vision_batch]
            pixels = torch.from_numpy(np.stack([tile.pixels for tile in tiles]))
            features = self._vision(pixels.to(self.pool.device).to(self.pool.dtype))
            self._features.update(zip((t.key for t in tiles), features.unbind(), strict=True))
        self.counters.vision_passes += len(new)
        for patch in patches:
            self._features.move_to_end(patch.tile.key)
