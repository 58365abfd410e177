"""The dimensions of a Llama decoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from volcano_ray.models.loading.checkpoint import unsupported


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

    @classmethod
    def of(cls, config: Any, vocabulary: int) -> DecoderShape:
        """Reads the `text_config` of a transformers config."""
        text = config.text_config
        if text.model_type != "llama":
            raise unsupported(f"the language model {text.model_type!r}")
        if text.rope_parameters.get("rope_type", "default") != "default":
            raise unsupported(f"rotary scaling {text.rope_parameters['rope_type']!r}")
        if text.attention_bias or text.mlp_bias or text.hidden_act != "silu":
            raise unsupported("a Llama with biases or an activation other than SiLU")
        return cls(
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            mlp_width=text.intermediate_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_size=text.head_dim,
            context=text.max_position_embeddings,
            stored_vocabulary=text.vocab_size,
            vocabulary=min(vocabulary, text.vocab_size),
            norm_epsilon=text.rms_norm_eps,
            rope_base=text.rope_parameters["rope_theta"],
            tied_head=bool(
                getattr(config, "tie_word_embeddings", False) or text.tie_word_embeddings
            ),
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
