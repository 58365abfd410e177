"""Prompts by a model's own processor."""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import sqrt
from typing import Any
from weakref import WeakValueDictionary

import PIL.Image
import torch
from jinja2 import TemplateError
from torch import Tensor

from volcano_ray.core.chat import Conversation, Image
from volcano_ray.core.errors import SampleError
from volcano_ray.core.images import decode
from volcano_ray.models.distortions import distorted, identity_of
from volcano_ray.models.own_template import messages_of, refused
from volcano_ray.models.prompt import Layouts, Piece, Prompt
from volcano_ray.models.prompter import Prompter
from volcano_ray.models.text import TextCodec

_RECENT_IMAGES = 8


@dataclass(eq=False)
class Pictures:
    """What the model takes of a conversation's images. Prompts with the same ones share it."""

    name: str
    inputs: dict[str, Any]  # the model's arguments. Its core puts features in place of pixels


@dataclass(frozen=True, kw_only=True)
class ProcessedPrompt(Prompt):
    by_token: dict[str, Tensor] = field(compare=False)  # the mask, and such as token types
    pictures: Pictures

    @property
    def identity(self) -> tuple[tuple[int, ...], str]:
        return self.keys, self.pictures.name


class _Remembering:
    """Stands in for an image processor, which would redo its work for each stage of a method."""

    def __init__(self, own: Any) -> None:
        self._own, self._recent = own, OrderedDict[str, Any]()
        self.key = ""  # names the images of the next call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        found = self._recent.pop(self.key, None) or self._own(*arguments, **named)
        self._recent[self.key] = found
        if len(self._recent) > _RECENT_IMAGES:
            self._recent.popitem(last=False)
        return type(found)(dict(found))  # a processor removes keys from it

    def clear(self) -> None:
        self._recent.clear()


class ProcessorPrompter(Prompter):
    is_slow = True

    def __init__(
        self, processor: Any, context: int, end_ids: Sequence[int], max_pixels: int | None
    ) -> None:
        self.codec, self.end_ids = TextCodec(processor.tokenizer.backend_tokenizer), end_ids
        self._processor, self._context, self._max_pixels = processor, context, max_pixels
        added, bos = processor.tokenizer.encode(""), processor.tokenizer.bos_token_id
        self._start = (bos,) if bos in added else ()  # for a template that leaves it out
        self._control_start = _control_start(processor.tokenizer)
        self._lock = threading.Lock()  # for the tokenizer, whose settings each call changes
        self._images = processor.image_processor = _Remembering(processor.image_processor)
        self._picture = lru_cache(_RECENT_IMAGES)(self._decoded)
        self._shared = WeakValueDictionary[str, Pictures]()

    @property
    def context(self) -> int:
        return self._context

    def forget(self) -> None:
        self._images.clear()
        self._picture.cache_clear()

    def lay_out(self, image: Image) -> Sequence[Piece]:
        return ()  # a processor takes all of a conversation's images together

    def prompt(self, chat: Conversation, layouts: Layouts) -> ProcessedPrompt:
        messages, pictures = messages_of(chat), map(self._picture, chat.images)
        for part in (part for message in messages for part in message["content"]):
            if part["type"] == "image":
                part["image"] = next(pictures)
            else:
                part["text"] = self._control_start.sub("\\g<0>\N{WORD JOINER}", part["text"])
        try:
            with self._lock:
                self._images.key = ascii(
                    [[i.digest for i in turn.images] for turn in chat.turns if turn.images]
                )
                inputs = self._processor.apply_chat_template(
                    messages,
                    add_generation_prompt=True,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                    processor_kwargs={"add_special_tokens": False},
                )
        except TemplateError as error:
            raise refused(error) from error
        except ValueError as error:
            raise SampleError(f"the model's processor refuses this question: {error}") from error
        ids = inputs.pop("input_ids")
        by_token = {n: inputs.pop(n)[0] for n in list(inputs) if _is_by_token(n, inputs[n], ids)}
        name = " ".join(map(identity_of, chat.images))
        own = Pictures(name, _with_distortion(dict(inputs), chat.images))
        with self._lock:
            shared = self._shared.setdefault(name, own)
        keys = tuple(ids[0].tolist())
        if self._start and keys[:1] != self._start:
            keys = self._start + keys
            by_token = {name: torch.cat([each[:1], each]) for name, each in by_token.items()}
        return ProcessedPrompt(keys, by_token=by_token, pictures=shared)

    def _decoded(self, image: Image) -> PIL.Image.Image:
        picture = decode(image)
        if (
            self._max_pixels
            and (scale := sqrt(self._max_pixels / picture.width / picture.height)) < 1
        ):
            size = max(1, int(picture.width * scale)), max(1, int(picture.height * scale))
            return picture.resize(size, PIL.Image.Resampling.BICUBIC)
        return picture


def _control_start(tokenizer: Any) -> re.Pattern[str]:
    """Finds the first character of each control token, which is then parted from the rest.

    Not `sanitize_control_tokens`: Idefics3's processor fails under it, and Gemma's still counts
    an image's token.
    """
    added = tokenizer.added_tokens_decoder.values()
    controls = (re.escape(each.content) for each in added if each.special or each.content[0] == "<")
    return re.compile(f"(?={'|'.join(controls)}).")


def _is_by_token(name: str, value: Any, ids: Tensor) -> bool:
    return "pixel" not in name and torch.is_tensor(value) and value.shape[:2] == ids.shape


def _with_distortion(inputs: dict[str, Any], images: Sequence[Image]) -> dict[str, Any]:
    """Only the model knows whose pixels are whose, so the first distortion is done to them all."""
    if not any(image.distortion for image in images):
        return inputs
    if len({type(image.distortion) for image in images}) > 1 or "pixel_values" not in inputs:
        raise SampleError("--backend transformers can only distort all of a prompt's images alike")
    pixels = distorted(images[0], inputs["pixel_values"].float().numpy())
    return inputs | {"pixel_values": torch.from_numpy(pixels)}
