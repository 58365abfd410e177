"""A LLaVA with random weights and a stand-in tokenizer, for machines with no model files."""

from __future__ import annotations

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
from transformers import AutoModelForImageTextToText, LlavaConfig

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
# Whole words, except where Llama's tokenizer splits those that every prompt has.
_PIECE = r"▁A(?=SS)|SS|IST|ANT|▁?US|ER|▁pol(?=ite)|▁Gener|▁Ad(?=just)|▁Fe(?=ed)|▁?[A-Za-z]+\d*|.|\n"
_PROMPT_WORDS = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. USER: ASSISTANT:USER: Please "
    "describe the given image in detail? Is there an Yes No A B"
)


def config(shape: str, *, image_size: int | None = None, vocabulary: int = 32000) -> Any:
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


def random_llava(config: Any, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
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
    words = list(dict.fromkeys(["<unk>", "<s>", "</s>", "▁", *known]))
    words += [f"▁w{index}" for index in range(config.image_token_id - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(split=False), pre_tokenizers.Split(Regex(_PIECE), "isolated")]
    )
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    side = config.vision_config.image_size
    processor = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def save_toy(folder: Path) -> Path:
    """A whole checkpoint that is quick enough for very many questions."""
    toy = config("tiny", vocabulary=1000)
    with redirect_stdout(sys.stderr):  # saving imports DeepSpeed, which prints
        random_llava(toy).save_pretrained(folder)
    write_processor(folder, toy)
    return folder
