"""A Llama decoder over packed tokens, with its KV pool."""

from dataclasses import dataclass

import torch
from torch import Tensor

from volcano_ray.engine.kernels import Attention, Kernels, Linear, huge_pages
from volcano_ray.engine.layers.rotary import pair_up
from volcano_ray.models.loading.weights import Weights
from volcano_ray.models.shape import DecoderShape


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_and_up: Linear
    down: Linear


class Decoder:
    def __init__(
        self,
        shape: DecoderShape,
        weights: Weights,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.shape, self.kernels = shape, kernels
        width, size = shape.width, shape.head_size

        def take(name: str, *dimensions: int) -> Tensor:
            return weights.take(f"{name}.weight", *dimensions).to(device, dtype)

        def layer(name: str) -> Layer:
            queries = take(f"{name}.self_attn.q_proj", shape.heads * size, width)
            keys = take(f"{name}.self_attn.k_proj", shape.kv_heads * size, width)
            values = take(f"{name}.self_attn.v_proj", shape.kv_heads * size, width)
            gate = take(f"{name}.mlp.gate_proj", shape.mlp_width, width)
            up = take(f"{name}.mlp.up_proj", shape.mlp_width, width)
            return Layer(
                attention_norm=take(f"{name}.input_layernorm", width),
                qkv=kernels.linear(
                    torch.cat([pair_up(queries, size), pair_up(keys, size), values])
                ),
                out=kernels.linear(take(f"{name}.self_attn.o_proj", width, shape.heads * size)),
                mlp_norm=take(f"{name}.post_attention_layernorm", width),
                gate_and_up=kernels.linear(torch.cat([gate, up])),
                down=kernels.linear(take(f"{name}.mlp.down_proj", width, shape.mlp_width)),
            )

        self.embedding = head = take("text.embed_tokens", shape.stored_vocabulary, width)
        if weights.has("head.") or not shape.tied_head:
            head = take("head", shape.stored_vocabulary, width)
        self.head = kernels.head(head[: shape.vocabulary])
        self.layers = [layer(f"text.layers.{index}") for index in range(shape.layers)]
        self.norm = take("text.norm", width)

    def new_pool(self, slots: int) -> Tensor:
        """[layers, slots, keys then values by head, head_size]. Never read before written."""
        shape = self.shape
        size, like = (shape.layers, slots, 2 * shape.kv_heads, shape.head_size), self.embedding
        return huge_pages.empty(size, like.dtype) if like.is_cpu else like.new_empty(size)

    def forward(
        self, hidden: Tensor, pool: Tensor, attend: Attention, wanted: Tensor | None = None
    ) -> Tensor:
        """Runs embeddings [rows, width], which it overwrites. Gives the `wanted` rows' states."""
        kernels, update = self.kernels, None
        for layer, cache in zip(self.layers, pool, strict=True):
            qkv = layer.qkv(kernels.add_norm(hidden, update, layer.attention_norm))
            attended = attend(qkv.view(len(qkv), -1, self.shape.head_size), cache)
            if layer is self.layers[-1] and wanted is not None:
                # The other rows have stored their keys and values, and nothing else is read.
                hidden, attended = hidden[wanted], attended[wanted]
                if len(wanted) == 0:
                    return hidden
            normed = kernels.add_norm(hidden, layer.out(attended), layer.mlp_norm)
            update = layer.down(kernels.gate(layer.gate_and_up(normed)))
        return kernels.add_norm(hidden, update, self.norm)
