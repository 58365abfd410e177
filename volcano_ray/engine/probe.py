"""A separate pass over a finished text, which shows each layer's attention. It uses no cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from volcano_ray.engine.layers.rotary import rotations
from volcano_ray.engine.model_runner import ModelRunner
from volcano_ray.engine.scheduling.plan import ImageRows
from volcano_ray.models.prompt import Prompt


@torch.inference_mode()
def probe_attention(
    runner: ModelRunner, prompt: Prompt, answer: Sequence[int], take: Callable[[Tensor], None]
) -> None:
    """Gives `take` [heads, answer tokens, positions], from where each token was predicted.

    One layer's weights exist at a time.
    """
    shape, device = runner.decoder.shape, runner.pool.device
    ids = np.array([max(key, 0) for key in (*prompt.keys, *answer[:-1])], np.int32)
    image_rows = [ImageRows(row, tile, 0, tile.length) for row, tile in prompt.tiles]
    turns = torch.view_as_complex(rotations(shape, device))[: len(ids), None]
    positions = torch.arange(len(ids), device=device)
    later = positions > positions[-len(answer) :, None]

    def attend(qkv: Tensor, _: Tensor) -> Tensor:
        wide = qkv.float()
        turning = wide[:, : shape.heads + shape.kv_heads]
        torch.view_as_complex(turning.unflatten(-1, (-1, 2))).mul_(turns)
        q, *kv = wide.transpose(0, 1).split([shape.heads, shape.kv_heads, shape.kv_heads])
        k, v = (each.repeat_interleave(shape.heads // shape.kv_heads, 0) for each in kv)
        scores = q[:, -len(answer) :] @ k.mT * shape.head_size**-0.5
        take(scores.masked_fill_(later, -torch.inf).softmax(-1))
        mixed = functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)
        return mixed[0].transpose(0, 1).reshape(len(ids), -1).to(qkv.dtype)

    runner.decoder.forward(runner.embed(ids, image_rows), runner.decoder.new_pool(0), attend)
