"""The dimensions of a decoder, and how it differs from Llama's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from volcano_ray.core.errors import unsupported

_DIFFERENCES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "qwen2": {"has_qkv_bias": True},
    "qwen3": {"has_head_norms": True},
}


@dataclass(frozen=True, kw_only=True)
class DecoderShape:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    stored_vocabulary: int  # rows of the embedding and head, filler included
    vocabulary: int  # tokens that may be generated
    norm_epsilon: float
    rope_base: float
    tied_head: bool
    has_qkv_bias: bool = False
    has_head_norms: bool = False  # on each query and key
    rope_axes: tuple[int, ...] = ()  # which axis turns each pair of a head; the first if empty
    deepstack_layers: int = 0  # so many leading layers get more of an image's features added

    @classmethod
    def of(cls, config: Any, vocabulary: int, like: str | None = None) -> DecoderShape:
        """Reads the `text_config` of a transformers config, as the type that it is `like`."""
        text = config.text_config
        if (kind := like or text.model_type) not in _DIFFERENCES:
            raise unsupported(f"the language model {kind!r}")
        # Dynamic scaling begins only past the context.
        if text.rope_parameters.get("rope_type", "default") not in ("default", "dynamic"):
            raise unsupported(f"rotary scaling {text.rope_parameters['rope_type']!r}")
        has_biases = any(getattr(text, name, False) for name in ("attention_bias", "mlp_bias"))
        if has_biases or text.hidden_act != "silu":
            raise unsupported("a Llama with biases or an activation other than SiLU")
        longest = text.max_position_embeddings
        return cls(
            **_DIFFERENCES[kind],
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            mlp_width=text.intermediate_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_size=getattr(text, "head_dim", None)
            or text.hidden_size // text.num_attention_heads,
            context=min(longest, getattr(text, "sliding_window", None) or longest),
            stored_vocabulary=text.vocab_size,
            vocabulary=min(vocabulary, text.vocab_size),
            norm_epsilon=text.rms_norm_eps,
            rope_base=text.rope_parameters["rope_theta"],
            tied_head=any(getattr(each, "tie_word_embeddings", False) for each in (config, text)),
        )

    @property
    def layer_parameter_count(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.mlp_width + 2)

    @property
    def parameter_count(self) -> int:
        return self.layer_parameter_count + self.width * (2 * self.stored_vocabulary + 1)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size
