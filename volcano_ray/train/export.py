"""Writes the trained model in Hugging Face's format, whatever format it came in."""

import copy
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from torch import Tensor
from torch.nn import functional
from transformers import (
    AutoModelForImageTextToText,
    GenerationConfig,
    Idefics3Processor,
    LlavaImageProcessorPil,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import PLACEHOLDER
from volcano_ray.models.families.base import Family
from volcano_ray.models.families.llava import Llava
from volcano_ray.models.loading.identity import TRAINED_MARK
from volcano_ray.models.loading.weights import Weights, canonical
from volcano_ray.models.prompt import ChatTemplate
from volcano_ray.train.model import lora_config
from volcano_ray.train.recipe import Recipe

_VOCABULARY_STEP = 64
_STAGING = ".export-"


def check_exportable(family: Family) -> None:
    if getattr(family.config, "projector_layers", 2) != 2:
        raise InputError("a LLaVA with a linear projector cannot be trained: use LLaVA-1.5")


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

    processor, config = processor_of(family), copy.deepcopy(family.config)
    dtype = next(iter(trained.values())).dtype
    config.image_token_id = processor.tokenizer.convert_tokens_to_ids(PLACEHOLDER)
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
        eos_token_id=family.end_id,
        pad_token_id=processor.tokenizer.pad_token_id,
        suppress_tokens=list(range(family.shape.vocabulary, config.text_config.vocab_size)) or None,
    )
    # Beside a local folder's other files, where there is room for it.
    for abandoned in Path(out).glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=None if "://" in out else out) as folder:
        model.save_pretrained(folder, max_shard_size="5GB")
        processor.save_pretrained(folder)
        storage.move_files(folder, out)


# `ChatTemplate.pieces` in Jinja, for a template `t`. A content is a string or a list of parts.
_JINJA = (
    "{{ t.start }}{% if messages[0].role != 'system' and t.system %}"
    "{{ t.labels.system + t.system + t.endings.system }}{% endif %}"
    "{% for m in messages %}"
    "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{% set text = parts | selectattr('type', 'eq', 'text') | map(attribute='text') "
    "| join('\\n') | trim %}"
    "{% set images = parts | rejectattr('type', 'eq', 'text') | list | length %}"
    "{{ t.labels[m.role] | trim if images and not t.space_before_image else t.labels[m.role] }}"
    "{{ t.image * images + text + t.endings[m.role] }}"
    "{% endfor %}{% if add_generation_prompt %}{{ t.labels.assistant | trim }}{% endif %}"
)


def processor_of(family: Family) -> Any:
    """A transformers processor that gives the very ids and pixels that training saw."""
    tokenizer = family.codec.without_leading_marker()
    end = tokenizer.id_to_token(family.end_id)
    if not isinstance(family, Llava):
        return Idefics3Processor(
            family.image_processor,
            PreTrainedTokenizerFast(
                tokenizer_object=tokenizer, eos_token=end, pad_token="<|im_end|>"
            ),
            image_seq_len=family.tile_length,
            chat_template=_as_jinja(family.template, tokenizer, PLACEHOLDER),
        )
    tokenizer.add_special_tokens([PLACEHOLDER])
    tokenizer.post_processor = TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", family.codec.control("<s>"))]
    )
    options = family.image_processor.to_dict() | {"do_pad": family.aspect == "pad"}
    del options["image_processor_type"]
    return LlavaProcessor(
        LlavaImageProcessorPil(**options),
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, bos_token="<s>", eos_token=end, pad_token="<unk>"
        ),
        patch_size=family.config.vision_config.patch_size,
        vision_feature_select_strategy=family.config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
        chat_template=_as_jinja(family.template, tokenizer, f"{PLACEHOLDER} \n"),
    )


def _as_jinja(template: ChatTemplate, tokenizer: Tokenizer, image: str) -> str:
    def text(pieces: Sequence[str | int]) -> str:
        return "".join(p if isinstance(p, str) else str(tokenizer.id_to_token(p)) for p in pieces)

    values = {
        "start": text(template.start).removeprefix("<s>"),  # LLaVA's tokenizer adds that itself
        "labels": template.labels,
        "endings": {role: text(ending) for role, ending in template.endings.items()},
        "system": template.default_system,
        "space_before_image": template.space_before_image,
        "image": image,
    }
    return f"{{% set t = {json.dumps(values)} %}}{_JINJA}"
