"""Transformers' processors that give the very ids and pixels that training saw."""

from typing import Any

from tokenizers.processors import TemplateProcessing
from transformers import (
    Idefics3Processor,
    LlavaImageProcessorPil,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

from volcano_ray.core.sample import PLACEHOLDER
from volcano_ray.models.families.base import Family
from volcano_ray.models.families.llava import SYSTEM, Llava

# Sets `text` and `images` for a message whose content is a string or a list of parts.
_EACH_MESSAGE = (
    "{% for m in messages %}"
    "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{% set text = parts | selectattr('type', 'eq', 'text') | map(attribute='text') "
    "| join('\\n') | trim %}"
    "{% set images = parts | rejectattr('type', 'eq', 'text') | list | length %}"
)
_LLAVA_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ \" "
    + SYSTEM.format("user")
    + ' " }}{% endif %}'
    + _EACH_MESSAGE
    + "{% if m.role == 'system' %}{{ ' ' + text + ' ' }}"
    "{% elif m.role == 'user' %}{{ 'USER: ' + '<image> \\n' * images + text + ' ' }}"
    "{% else %}{{ 'ASSISTANT: ' + text + '</s>' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_SMOLVLM_TEMPLATE = (
    "<|im_start|>" + _EACH_MESSAGE + "{{ m.role | capitalize }}"
    "{{ (':' + '<image>' * images if images else ': ') + text + '<end_of_utterance>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def processor_of(family: Family) -> Any:
    tokenizer = family.codec.without_leading_marker()
    end = tokenizer.id_to_token(family.end_id)
    if not isinstance(family, Llava):
        return Idefics3Processor(
            family.image_processor,
            PreTrainedTokenizerFast(
                tokenizer_object=tokenizer, eos_token=end, pad_token="<|im_end|>"
            ),
            image_seq_len=family.tile_length,
            chat_template=_SMOLVLM_TEMPLATE,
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
        chat_template=_LLAVA_TEMPLATE,
    )
