"""Runs one scheduled step on the device: vision tower, decoder, sampler."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from volcano_ray.engine.kernels import Replay
from volcano_ray.engine.kernels.torch_kernels import turn_heads
from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.layers.rotary import Rotary
from volcano_ray.engine.layers.sampler import ReadTokens, sample_tokens
from volcano_ray.engine.layers.tile_cache import TileCache
from volcano_ray.engine.scheduling.plan import ImageRows, plan
from volcano_ray.engine.scheduling.scheduler import Counters, Step
from volcano_ray.models.prompt import Prompt, rotary_positions


class ModelRunner:
    """Owns the weights and the KV pool. Only the engine's thread may call it."""

    def __init__(
        self, decoder: Decoder, vision: nn.Module, capacity: int, vision_batch: int
    ) -> None:
        self.decoder, self.capacity = decoder, capacity
        self.counters = Counters()
        self.pool = decoder.new_pool(capacity + 1)  # padding rows write to the last slot
        self.replay: Replay | None = None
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
        hidden, *deepstack = self.embed(packed.ids, packed.image_rows)
        states = self.replay(packed, hidden) if self.replay and not deepstack else None
        if states is None:
            wanted = to_device(packed.logit_rows, self.pool.device)
            attend = self.decoder.kernels.attention(packed)
            states = self.decoder.forward(hidden, self.pool, attend, wanted, deepstack)
        read: ReadTokens = list
        if step.to_sample:
            self._sampled, read = sample_tokens(self.decoder.head(states), step.sampled_rows)
        if not self.pool.is_cpu:
            while_busy()
        return read

    def embed(self, ids: np.ndarray, image_rows: list[ImageRows]) -> list[Tensor]:
        """The decoder's input, and its deepstack if there is an image.

        A negative id indexes the last step's tokens, from their end.
        """
        tokens = to_device(ids, self.pool.device)
        if ids.min() < 0:
            tokens = tokens.where(tokens >= 0, self._sampled[tokens.clamp(max=0)])
        hidden = self.decoder.embedding.index_select(0, tokens)
        deepstack_layers = self.decoder.shape.deepstack_layers if image_rows else 0
        inputs = [hidden, *(torch.zeros_like(hidden) for _ in range(deepstack_layers))]
        features = self.tiles.features([span.tile for span in image_rows])
        for (row, _, offset, length), of_tile in zip(image_rows, features, strict=True):
            for each, part in zip(inputs, of_tile.chunk(len(inputs), 1), strict=True):
                each[row : row + length] = part[offset : offset + length]
            self.counters.image_tokens += length
        self.counters.vision_passes = self.tiles.passes
        return inputs


@torch.inference_mode()
def probe_attention(
    runner: ModelRunner, prompt: Prompt, answer: Sequence[int], take: Callable[[Tensor], None]
) -> None:
    """Runs a finished text again with no cache, to show each layer's attention weights.

    `take` gets one layer's at a time: [heads, answer tokens, positions], from where each token was
    predicted.
    """
    shape, device = runner.decoder.shape, runner.pool.device
    ids = np.array([max(key, 0) for key in (*prompt.keys, *answer[:-1])], np.int32)
    image_rows = [ImageRows(row, tile, 0, tile.length) for row, tile in prompt.tiles]
    turns = Rotary(shape, device)(to_device(rotary_positions(prompt.tiles, len(ids)), device))
    positions = torch.arange(len(ids), device=device)
    later = positions > positions[-len(answer) :, None]

    def attend(qkv: Tensor, cache: Tensor, norms: Tensor | None = None) -> Tensor:
        turn_heads(shape, wide := qkv.float(), turns, norms)
        q, *kv = wide.transpose(0, 1).split([shape.heads, shape.kv_heads, shape.kv_heads])
        k, v = (each.repeat_interleave(shape.heads // shape.kv_heads, 0) for each in kv)
        scores = q[:, -len(answer) :] @ k.mT * shape.head_size**-0.5
        take(scores.masked_fill_(later, -torch.inf).softmax(-1))
        mixed = functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)
        return mixed[0].transpose(0, 1).reshape(len(ids), -1).to(qkv.dtype)

    hidden, *deepstack = runner.embed(ids, image_rows)
    runner.decoder.forward(hidden, runner.decoder.new_pool(0), attend, deepstack=deepstack)
