"""The one decoder of all families, over packed tokens, with its KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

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
    head_norms: Tensor | None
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

        def take(name: str, *dimensions: int, part: str = "weight") -> Tensor:
            return weights.take(f"{name}.{part}", *dimensions).to(device, dtype)

        def qkv(name: str, part: str, *depth: int) -> Tensor:
            heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}.items()
            q, k, v = (take(f"{name}.{x}_proj", n * size, *depth, part=part) for x, n in heads)
            return torch.cat([pair_up(q, size), pair_up(k, size), v])

        def head_norms(name: str) -> Tensor:
            return torch.stack([pair_up(take(f"{name}.{x}_norm", size), size) for x in "qk"])

        def layer(name: str) -> Layer:
            attention = f"{name}.self_attn"
            bias = qkv(attention, "bias") if shape.has_qkv_bias else None
            gate = take(f"{name}.mlp.gate_proj", shape.mlp_width, width)
            up = take(f"{name}.mlp.up_proj", shape.mlp_width, width)
            return Layer(
                attention_norm=take(f"{name}.input_layernorm", width),
                qkv=kernels.linear(qkv(attention, "weight", width), bias),
                head_norms=head_norms(attention) if shape.has_head_norms else None,
                out=kernels.linear(take(f"{attention}.o_proj", width, shape.heads * size)),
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
        self,
        hidden: Tensor,
        pool: Tensor,
        attend: Attention,
        wanted: Tensor | None = None,
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        """Runs embeddings [rows, width], which it overwrites. Gives the `wanted` rows' states.

        Each of `deepstack` is added to the output of a leading layer.
        """
        kernels, update = self.kernels, None
        for layer, cache, added in zip_longest(self.layers, pool, deepstack):
            qkv = layer.qkv(kernels.add_norm(hidden, update, layer.attention_norm))
            attended = attend(qkv.view(len(qkv), -1, self.shape.head_size), cache, layer.head_norms)
            if layer is self.layers[-1] and wanted is not None:
                # The other rows have stored their keys and values, and nothing else is read.
                hidden, attended = hidden[wanted], attended[wanted]
                added = None if added is None else added[wanted]
                if len(wanted) == 0:
                    return hidden
            normed = kernels.add_norm(hidden, layer.out(attended), layer.mlp_norm)
            update = layer.down(kernels.gate(layer.gate_and_up(normed)))
            if added is not None:
                hidden += added
        return kernels.add_norm(hidden, update, self.norm)
