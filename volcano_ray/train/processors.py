"""The transformers processor that goes with an exported model."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import (
    Idefics3Processor,
    LlavaImageProcessorPil,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

from volcano_ray.core.sample import PLACEHOLDER
from volcano_ray.models.families.base import Family
from volcano_ray.models.families.llava import Llava
from volcano_ray.models.families.qwen2_vl import Qwen2Vl
from volcano_ray.models.families.smolvlm import SmolVlm
from volcano_ray.models.prompt import ChatTemplate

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


def processor_of(family: Family) -> tuple[Any, list[Any]]:
    """Its tokenizer, and the parts to save. They give the ids and pixels that training saw."""
    if isinstance(family, Qwen2Vl):  # in parts, since the whole would need torchvision
        tokenizer = copy.deepcopy(family.tokenizer)
        tokenizer.chat_template = family.template_source
        return tokenizer, [tokenizer, family.image_processor]
    assert isinstance(family, Llava | SmolVlm)
    whole = _of_llava(family) if isinstance(family, Llava) else _of_smolvlm(family)
    return whole.tokenizer, [whole]


def _of_smolvlm(family: SmolVlm) -> Any:
    tokenizer = family.codec.without_leading_marker()
    end = tokenizer.id_to_token(family.end_ids[0])
    return Idefics3Processor(
        family.image_processor,
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, pad_token="<|im_end|>"),
        image_seq_len=family.side**2,
        chat_template=_as_jinja(family.template, tokenizer, PLACEHOLDER),
    )


def _of_llava(family: Llava) -> Any:
    tokenizer = family.codec.without_leading_marker()
    tokenizer.add_special_tokens([PLACEHOLDER])
    tokenizer.post_processor = TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", family.codec.control("<s>"))]
    )
    options = family.image_processor.to_dict() | {"do_pad": family.aspect == "pad"}
    del options["image_processor_type"]
    return LlavaProcessor(
        LlavaImageProcessorPil(**options),
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<unk>"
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
