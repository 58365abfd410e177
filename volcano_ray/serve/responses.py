"""OpenAI's Responses API, as another form of a chat request and of its reply."""

import json
import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from volcano_ray.serve.errors import ApiError
from volcano_ray.serve.protocol import (
    MAX_MESSAGES,
    ChatRequest,
    Detail,
    Generating,
    NamedSchema,
    Strict,
    Tokens,
    or_text,
)
from volcano_ray.serve.replies import Part


class _Content(Strict):
    type: Literal["input_text", "output_text", "input_image"]
    text: str | None = None
    image_url: str | None = None
    detail: Detail = "auto"
    logprobs: Any = None  # these two come back with an earlier output
    parsed: Any = None

    def as_chat(self) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": self.image_url}
        return {"type": "text", "text": self.text}


class _Item(Strict):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Content], or_text("text", type="input_text")]
    id: str | None = None
    status: str | None = None


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Strict):
    format: _Format = _Format(type="text")


class ResponseRequest(Generating):
    input: Annotated[
        list[_Item],
        Field(min_length=1, max_length=MAX_MESSAGES - 1),
        or_text("content", role="user"),
    ]
    instructions: str | None = None
    max_output_tokens: Tokens = None
    text: _Text = _Text()
    include: list[Literal["message.output_text.logprobs"]] = Field(default=[])
    store: bool = False  # nothing is kept either way, and the reply says so

    def as_chat(self) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        turns = [{"role": i.role, "content": [c.as_chat() for c in i.content]} for i in self.input]
        shape = {"type": self.text.format.type, "json_schema": {"schema": self.text.format.body}}
        chat = self.model_dump(include={*Generating.model_fields}) | (self.model_extra or {})
        chat |= {
            "messages": [*system, *turns],
            "n": 1,
            "max_tokens": self.max_output_tokens,
            "response_format": shape if "text" in self.model_fields_set else None,
            "logprobs": bool(self.include or self.top_logprobs),
            "stream_options": {"include_usage": True},
        }
        return ChatRequest.read(json.dumps(chat).encode())


class ResponseWriter:
    """Writes one response, from the parts of a chat completion."""

    def __init__(self, asked: ResponseRequest, model: str) -> None:
        self._numbers, self._text, self._logprobs = count(), "", list[Any]()
        self._where = {"item_id": f"msg_{uuid.uuid4().hex}", "output_index": 0, "content_index": 0}
        echoed = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text"}
        self._response: dict[str, Any] = asked.model_dump(
            include=echoed, by_alias=True, exclude_unset=True
        ) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": False,
            "store": False,
            "tool_choice": "none",
            "tools": [],
        }

    def whole(self, part: Part) -> dict[str, Any]:
        self._take(part, "message")
        return self._finished()

    def opening(self) -> Iterator[str]:
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)
        item: dict[str, Any] = self._message() | {"content": []}
        yield self._event("response.output_item.added", output_index=0, item=item)
        yield self._event("response.content_part.added", **self._where, part=self._content())

    def on_the_way(self, part: Part) -> Iterator[str]:
        delta, logprobs = self._take(part, "delta")
        if delta or logprobs:
            name = "response.output_text.delta"
            yield self._event(name, **self._where, delta=delta, logprobs=logprobs)

    def ending(self) -> Iterator[str]:
        response, text = self._finished(), {"text": self._text, "logprobs": self._logprobs}
        yield self._event("response.output_text.done", **self._where, **text)
        yield self._event("response.content_part.done", **self._where, part=self._content())
        yield self._event("response.output_item.done", output_index=0, item=self._message())
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> Iterator[str]:
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        failed = {"status": "failed", "error": fault | {"message": error.message}}
        yield self._event("response.failed", response=self._response | failed)

    def _take(self, part: Part, holder: str) -> tuple[str, list[Any]]:
        if usage := part.get("usage"):
            self._response["usage"] = {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            }
        text, logprobs = "", list[Any]()
        for choice in part["choices"]:
            text = choice[holder].get("content", "")
            logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
            if finish := choice["finish_reason"]:
                self._response |= {"status": "completed", "trace": part["trace"]}
                if finish == "length":
                    details = {"reason": "max_output_tokens"}
                    self._response |= {"status": "incomplete", "incomplete_details": details}
        self._text += text
        self._logprobs += logprobs
        return text, logprobs

    def _finished(self) -> dict[str, Any]:
        return self._response | {"output": [self._message()]}

    def _message(self) -> dict[str, Any]:
        head = {"id": self._where["item_id"], "type": "message", "role": "assistant"}
        return head | {"status": self._response["status"], "content": [self._content()]}

    def _content(self) -> dict[str, Any]:
        said = {"type": "output_text", "text": self._text}
        return said | {"annotations": [], "logprobs": self._logprobs}

    def _event(self, name: str, **fields: Any) -> str:
        data = {"type": name, "sequence_number": next(self._numbers), **fields}
        return f"event: {name}\ndata: {json.dumps(data)}\n\n"
