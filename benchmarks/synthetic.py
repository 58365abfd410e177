"""Models with random weights and a stand-in tokenizer, for machines with no model files."""

from __future__ import annotations

import argparse
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import astuple
from pathlib import Path
from typing import Any

import questions
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, LlavaConfig

from volcano_ray.core.phrases import SHORT_ANSWER
from volcano_ray.methods.volcano.prompts import StagePrompts

_TEXT_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_CLIP_LARGE = (24, 1024, 4096, 16)
# The decoder's and the tower's values for those keys, then KV heads and the image's side.
SHAPES = {
    "7b": ((32, 4096, 11008, 32), _CLIP_LARGE, 32, 336),
    "13b": ((40, 5120, 13824, 40), _CLIP_LARGE, 40, 336),
    "small": ((4, 1024, 2752, 8), (3, 128, 256, 2), 8, 336),  # 7B's heads and prompt lengths
    "tiny": ((2, 64, 96, 4), (3, 32, 48, 2), 2, 112),
}
# The model's type, its decoder's and tower's settings, and its rotary sections.
_QWEN_SHAPES: dict[str, tuple[str, dict[str, Any], dict[str, Any], list[int]]] = {
    "qwen2-2b": (
        "qwen2_vl",
        dict(zip(_TEXT_KEYS, (28, 1536, 8960, 12), strict=True))
        | {"num_key_value_heads": 2, "vocab_size": 151936},
        {"hidden_size": 1536},
        [16, 24, 24],
    ),
    "qwen3-small": (  # Qwen3-VL-4B's heads
        "qwen3_vl",
        dict(zip(_TEXT_KEYS, (4, 128, 256, 8), strict=True))
        | {"num_key_value_heads": 2, "head_dim": 128, "vocab_size": 4000, "initializer_range": 0.1},
        {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
        | {"out_hidden_size": 128, "deepstack_visual_indexes": [0, 1, 2]},
        [24, 20, 20],
    ),
}
_QWEN_CONTROLS = {
    "vision_start": "<|vision_start|>",
    "image": "<|image_pad|>",
    "vision_end": "<|vision_end|>",
    "video": "<|video_pad|>",
}
_QWEN_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}</s>\n"
    "{% endfor %}<s>assistant:"
)
# Whole words, except where Llama's tokenizer splits those that every prompt has.
_PIECE = r"▁A(?=SS)|SS|IST|ANT|▁?US|ER|▁pol(?=ite)|▁Gener|▁Ad(?=just)|▁Fe(?=ed)|▁?[A-Za-z]+\d*|.|\n"
_PROMPT_WORDS = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. USER: ASSISTANT:USER: Please "
    "describe the given image in detail? Is there an Yes No A B"
)


def config(shape: str, *, image_size: int | None = None, vocabulary: int = 32000) -> Any:
    if shape in _QWEN_SHAPES:
        return _qwen_config(shape)
    text, vision, kv_heads, side = SHAPES[shape]
    # A small model needs larger weights for its logits to depend on the prompt.
    spread = 0.02 if text[1] >= 4096 else 1.5 / text[1] ** 0.5
    return LlavaConfig(
        text_config={
            "model_type": "llama",
            **dict(zip(_TEXT_KEYS, text, strict=True)),
            "num_key_value_heads": kv_heads,
            "vocab_size": vocabulary + 64,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "initializer_range": spread,
        },
        vision_config={
            "model_type": "clip_vision_model",
            **dict(zip(_TEXT_KEYS, vision, strict=True)),
            "image_size": image_size or side,
            "patch_size": 14,
        },
        image_token_index=vocabulary,
    )


def _qwen_config(shape: str) -> Any:
    kind, text, vision, sections = _QWEN_SHAPES[shape]
    ids = {f"{name}_token_id": 3 + at for at, name in enumerate(_QWEN_CONTROLS)}
    rotary = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    text = text | {"rope_parameters": rotary, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)


def shrunk(config: Any) -> Any:
    """Any family's config with few and narrow layers, and all else as it was."""
    whole = config.to_dict()
    text, vision = whole["text_config"], whole["vision_config"]
    # Not 64 / 16 heads, where a head's size is a setting of its own.
    heads = 8 if text.get("head_dim") and config.model_type != "llava_next" else 4
    _shrink(text, num_hidden_layers=4, hidden_size=64, intermediate_size=96, head_dim=16)
    _shrink(text, num_attention_heads=heads, num_key_value_heads=2, initializer_range=0.19)
    _shrink(
        text,
        layer_types=(text.get("layer_types") or [])[2:6],
        sliding_window=48 if "gemma" in config.model_type else text.get("sliding_window"),
    )
    _shrink(text, linear_key_head_dim=16, linear_value_head_dim=16)
    rotary = text["rope_parameters"]
    _shrink(rotary, mrope_section=[4, 2, 2], partial_rotary_factor=1.0)
    _shrink(vision, depth=3, num_hidden_layers=2, num_heads=2, num_attention_heads=2)
    _shrink(vision, embed_dim=32, hidden_size=64 if "embed_dim" in vision else 32)
    _shrink(vision, intermediate_size=48, out_hidden_size=64, initializer_range=0.1)
    _shrink(vision, fullatt_block_indexes=[1], deepstack_visual_indexes=[0, 1, 2])
    return type(config).from_dict(whole)


def _shrink(settings: dict[str, Any], **smaller: Any) -> None:
    settings |= {name: value for name, value in smaller.items() if settings.get(name)}


def random_weights(config: Any, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
        for values in model.parameters():
            if values.ndim == 1:  # norms start at one and biases at zero, which would hide a mix-up
                values.add_(torch.randn_like(values), alpha=0.1)
    return model


def write_processor(folder: Path, config: Any) -> None:
    """Each id is a word, so generated text takes as many tokens when it comes back in a prompt."""
    texts = [_PROMPT_WORDS, SHORT_ANSWER, questions.DESCRIPTION, *astuple(StagePrompts())]
    texts += [*questions.THINGS, *questions.OPEN_QUESTIONS]
    known = re.findall(_PIECE, "▁".join(["", *texts]).replace(" ", "▁"))
    is_qwen = config.model_type != "llava"
    controls = ["<unk>", "<s>", "</s>", *(_QWEN_CONTROLS.values() if is_qwen else ())]
    words = list(dict.fromkeys([*controls, "▁", *known]))
    size = config.text_config.vocab_size if is_qwen else config.image_token_id
    words += [f"▁w{index}" for index in range(size - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(split=False), pre_tokenizers.Split(Regex(_PIECE), "isolated")]
    )
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    if is_qwen:
        named = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>", "pad_token": "<unk>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
        (folder / "chat_template.jinja").write_text(_QWEN_TEMPLATE)
        processor = {"patch_size": config.vision_config.patch_size}
        processor["image_processor_type"] = "Qwen2VLImageProcessor"
    else:
        side = config.vision_config.image_size
        processor = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def save_toy(folder: Path) -> Path:
    """A whole checkpoint that is quick enough for very many questions."""
    toy = config("tiny", vocabulary=1000)
    with redirect_stdout(sys.stderr):  # saving imports DeepSpeed, which prints
        random_weights(toy).save_pretrained(folder)
    write_processor(folder, toy)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Saves a checkpoint with random weights.")
    parser.add_argument("shape", choices=[*SHAPES, *_QWEN_SHAPES])
    parser.add_argument("folder", type=Path)
    asked = parser.parse_args()
    random_weights(chosen := config(asked.shape), dtype=torch.bfloat16).save_pretrained(
        asked.folder
    )
    write_processor(asked.folder, chosen)
