"""Writes the trained model in Hugging Face's format, whatever format it came in."""

import copy
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from transformers import (
    AutoModelForImageTextToText,
    GenerationConfig,
)

from volcano_ray.core import storage
from volcano_ray.core.errors import untrainable
from volcano_ray.core.sample import PLACEHOLDER
from volcano_ray.models.families.base import Family
from volcano_ray.models.families.llava import Llava
from volcano_ray.models.families.qwen2_vl import Qwen2Vl
from volcano_ray.models.identity import TRAINED_MARK
from volcano_ray.models.loading.weights import Weights, canonical
from volcano_ray.train.model import lora_config
from volcano_ray.train.processors import processor_of
from volcano_ray.train.recipe import Recipe

_VOCABULARY_STEP = 64
_STAGING = ".export-"


def check_exportable(family: Family) -> None:
    if getattr(family.config, "projector_layers", 2) != 2:
        raise untrainable("a LLaVA with a linear projector")
    if not isinstance(family, Llava | Qwen2Vl) and family.config.model_type != "idefics3":
        raise untrainable(family.config.model_type)


def export(
    family: Family,
    weights: Weights,
    trained: Mapping[str, Tensor],
    recipe: Recipe,
    out: str,
    *,
    trained_for_volcano: bool,
) -> None:
    """Saves `weights`, which training began with, updated by `trained`. A LoRA is merged in."""
    update = Weights(
        "the training", {n.replace(".default.", "."): t.detach for n, t in trained.items()}
    )
    if recipe.lora:
        weights.merge_lora(update, lora_config(recipe))
    else:
        weights.overlay(update)
    if family.shape.tied_head:
        weights.stored["head.weight"] = weights.stored["text.embed_tokens.weight"]

    (tokenizer, processor_parts), config = processor_of(family), copy.deepcopy(family.config)
    dtype = next(iter(trained.values())).dtype
    if not isinstance(family, Qwen2Vl):
        config.image_token_id = tokenizer.convert_tokens_to_ids(PLACEHOLDER)
    setattr(config, TRAINED_MARK, trained_for_volcano)
    # The original LLaVA format has no row for the image's token.
    added = _VOCABULARY_STEP if config.image_token_id >= family.shape.stored_vocabulary else 0
    config.text_config.vocab_size += added
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)

    def tensor(name: str, shape: torch.Size) -> Tensor:
        rows = added if name in ("head.weight", "text.embed_tokens.weight") else 0
        taken = weights.take(name, shape[0] - rows, *shape[1:]).to(dtype, copy=True)
        return functional.pad(taken, (0, 0, 0, rows)) if rows else taken

    state = {n: tensor(canonical(n), empty.shape) for n, empty in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    model.generation_config = GenerationConfig(
        eos_token_id=list(family.end_ids),
        pad_token_id=tokenizer.pad_token_id,
        suppress_tokens=list(range(family.shape.vocabulary, config.text_config.vocab_size)) or None,
    )
    # Beside a local folder's other files, where there is room for it.
    for abandoned in Path(out).glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=None if "://" in out else out) as folder:
        model.save_pretrained(folder, max_shard_size="5GB")
        for part in processor_parts:
            part.save_pretrained(folder)
        storage.move_files(folder, out)
