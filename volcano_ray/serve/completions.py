"""Writes a chat completion, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from volcano_ray.serve.errors import ApiError
from volcano_ray.serve.replies import Part


class CompletionWriter:
    def __init__(self, model: str, choices: int) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._choices = choices

    def whole(self, part: Part) -> dict[str, Any]:
        return self._head | {"object": "chat.completion"} | part

    def opening(self) -> Iterator[str]:
        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        for index in range(self._choices):
            yield from self.on_the_way({"choices": [{"index": index, **role}]})

    def on_the_way(self, part: Part) -> Iterator[str]:
        yield f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk'} | part)}\n\n"

    def ending(self) -> Iterator[str]:
        yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterator[str]:
        yield f"data: {json.dumps(error.body())}\n\n"
