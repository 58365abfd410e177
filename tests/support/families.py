"""Tiny random checkpoints from each family's real files, and their own processors as the oracle."""

import gzip
import io
import json
import shutil
from functools import cache

import numpy as np
import PIL.Image
import synthetic
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support.data import shared
from tests.support.oracle import Oracle, pictures
from volcano_ray.core.chat import Image

IN_ENGINE = {
    "qwen2": "Qwen2-VL-2B-Instruct",
    "qwen2.5": "Qwen2.5-VL-3B-Instruct",
    "qwen3": "Qwen3-VL-4B-Instruct",
    "next": "llava-v1.6-mistral-7b-hf",
    "onevision": "llava-onevision-qwen2-7b-ov-hf",
    "internvl": "InternVL3-2B-hf",
}
OTHERS = {"gemma3": "gemma-3-4b-it", "qwen3.5": "Qwen3.5-0.8B"}

# For the two whose template we lack: a role's ending, what stands for an image, and for a text.
_CHAT_ML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + 'ROLE' }}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else 'TEXT' + part.text }}{% endfor %}{{ '<|im_end|>END' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_TEMPLATES = {
    "onevision": {"ROLE": " ", "IMAGE": "<image>", "'TEXT'": "'\n'", "END": ""},
    "internvl": {"ROLE": "\n", "IMAGE": "<IMG_CONTEXT>\n", "'TEXT'": "''", "END": "\n"},
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA_TOKENS["image_token"] = "<image_soft_token>"


def noise(width, height):
    pixels = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return Image(file.getvalue())


def save(name, folder):
    real = shared("model_meta") / (IN_ENGINE | OTHERS)[name]
    shutil.copytree(real, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    folder.chmod(0o755)
    tokenizer, config = _tokenizer(name, folder), AutoConfig.from_pretrained(folder)
    kept = {path: path.read_bytes() for path in folder.glob("*config.json")}
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if name in _TEMPLATES:
        template = _CHAT_ML
        for part, text in _TEMPLATES[name].items():
            template = template.replace(part, text)
        (folder / "chat_template.jinja").write_text(template)
    if name in OTHERS:  # their own tokenizers are not at hand
        config.text_config.vocab_size = len(tokenizer)
        marks = {"boi_token_id": "<start_of_image>", "eoi_token_id": "<end_of_image>"}
        marks |= {f"vision_{end}_token_id": f"<|vision_{end}|>" for end in ("start", "end")}
        marks["image_token_id"] = "<image_soft_token>" if name == "gemma3" else "<|image_pad|>"
        for key in (key for key in marks if hasattr(config, key)):
            setattr(config, key, tokenizer.convert_tokens_to_ids(marks[key]))
        config.text_config.eos_token_id = tokenizer.eos_token_id
    synthetic.random_weights(synthetic.shrunk(config)).save_pretrained(folder)
    if kept.get(generation := folder / "generation_config.json"):
        generation.write_bytes(kept[generation])
    return folder


def _tokenizer(name, folder):
    llava = shared("llava_meta/llava-1.5-7b-hf")
    if name == "gemma3":
        tokenizer = AutoTokenizer.from_pretrained(llava, extra_special_tokens=_GEMMA_TOKENS)
        tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
        tokenizer.chat_template = None
        tokenizer.save_pretrained(folder)
        return tokenizer
    if name == "next":
        shutil.copyfile(llava / "tokenizer.json", folder / "tokenizer.json")
        # Later commits of the repository have this file.
        counts = {"patch_size": 14, "num_additional_image_tokens": 1}
        counts["vision_feature_select_strategy"] = "default"
        (folder / "processor_config.json").write_text(json.dumps(counts))
        return AutoTokenizer.from_pretrained(folder)
    if name == "qwen3.5":
        other = shared("model_meta") / IN_ENGINE["qwen3"] / "tokenizer_config.json"
        shutil.copyfile(other, folder / "tokenizer_config.json")
    for packed in shared("model_meta/qwen_tokenizer").iterdir():
        (folder / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return transformers.Qwen2Tokenizer.from_pretrained(folder)


class ProcessorOracle(Oracle):
    def __init__(self, folder, **image_options):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

        class Stills(transformers.PROCESSOR_MAPPING[type(self.model.config)]):
            @classmethod
            def get_attributes(cls):
                return ["image_processor", "tokenizer"]  # its video part would need torchvision

        self.processor = Stills.from_pretrained(folder)
        self.vocabulary, self._options = len(self.processor.tokenizer), image_options
        self.inputs = cache(self.inputs)

    def inputs(self, chat):
        seen, system = iter(pictures(chat)), [("system", chat.system, ())] if chat.system else []
        messages = [
            {
                "role": role,
                "content": [{"type": "image", "image": next(seen)} for _ in images]
                + [{"type": "text", "text": text}],
            }
            for role, text, images in system + [(t.role, t.text, t.images) for t in chat.turns]
        ]
        return self.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=self._options,
        )

    @torch.inference_mode()
    def forward(self, chat, generated, **options):
        given, more = dict(self.inputs(chat)), torch.tensor([generated[:-1]], dtype=torch.int64)
        for name, added in {"input_ids": more, "attention_mask": more * 0 + 1}.items():
            given[name] = torch.cat([given[name], added], 1)
        for name in (name for name in given if name.endswith("token_type_ids")):
            given[name] = torch.cat([given[name], more * 0], 1)
        return self.model(**given, logits_to_keep=len(generated), use_cache=False, **options)

    def logits(self, chat, generated):
        return self.forward(chat, generated).logits[0, -len(generated) :, : self.vocabulary]

    @torch.inference_mode()
    def generate(self, chat, count):
        given = self.inputs(chat)
        fillers = range(self.vocabulary, self.model.config.text_config.vocab_size)
        output = self.model.generate(
            **given,
            max_new_tokens=count,
            do_sample=False,
            repetition_penalty=1.0,
            suppress_tokens=list(fillers) or None,
        )
        return output[0, given["input_ids"].shape[1] :].tolist()
