"""Writes a conversation by the checkpoint's own Jinja template, with users' text kept as text."""

import re
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from volcano_ray.core.chat import Conversation
from volcano_ray.core.errors import SampleError, TemplateRefuses
from volcano_ray.models.prompt import Layouts, Piece
from volcano_ray.models.text import TextCodec


def messages_of(chat: Conversation) -> list[dict[str, Any]]:
    """In the form that transformers' templates take. An image's part holds no image."""
    turns = [("system", chat.system, 0)] if chat.system else []
    turns += [(turn.role, turn.text, len(turn.images)) for turn in chat.turns]
    return [
        {
            "role": role,
            "content": [
                *({"type": "image"} for _ in range(images)),
                {"type": "text", "text": text},
            ],
        }
        for role, text, images in turns
    ]


def refused(error: TemplateError) -> TemplateRefuses:
    return TemplateRefuses(f"the model's chat template refuses this conversation: {error}")


class OwnTemplate:
    """The template's control tokens are renamed to a secret, which no user can then type."""

    def __init__(self, source: str, tokenizer: Any, codec: TextCodec, image_id: int) -> None:
        self._tokenizer, self._codec, self._image_id = tokenizer, codec, image_id
        self._mark = uuid4().hex
        controls = {token: id for token, id in tokenizer.get_added_vocab().items() if token.strip()}
        pattern = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))

        def renamed(text: str) -> str:
            return pattern.sub(lambda found: f"{self._mark}{controls[found[0]]}{self._mark}", text)

        named = tokenizer.special_tokens_map.items()
        self._given = {name: renamed(token) for name, token in named if isinstance(token, str)}
        self._given["chat_template"] = renamed(source)
        self._start = tokenizer.encode("")

    def pieces(self, chat: Conversation, layouts: Layouts) -> Iterator[Piece]:
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages_of(chat), add_generation_prompt=True, tokenize=False, **self._given
            )
        except TemplateError as error:
            raise refused(error) from error
        first, *parts = rendered.split(self._mark)
        controls, images = list(map(int, parts[::2])), iter(chat.images)
        if (shown := controls.count(self._image_id)) != len(chat.images):
            raise SampleError(
                f"the model's chat template shows {shown} of these {len(chat.images)} images"
            )
        if first or controls[:1] != self._start:
            yield from self._start
        yield self._codec.with_marker(first, is_first=True)
        for control, text in zip(controls, parts[1::2], strict=True):
            yield from layouts[next(images)] if control == self._image_id else (control,)
            yield self._codec.with_marker(text, is_first=False)
