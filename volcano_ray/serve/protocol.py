"""What a request may hold."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from volcano_ray.core.method import Mode
from volcano_ray.serve.errors import ApiError, unsupported

MAX_BODY_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000  # of all a request's images
MAX_IMAGES = 8
MAX_MESSAGES = 128
MAX_NEW_TOKENS = 4096
MAX_CHECKED_CHARACTERS = 20_000

# These are accepted only with the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "store": False,
    "tools": [],
    "tool_choice": "none",
    "tool_calls": [],
    "annotations": [],
    "detail": "auto",
    "service_tier": "auto",
    "include_obfuscation": False,
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        options = given.keys() - cls.model_fields if cls.model_config["extra"] == "allow" else ()
        return {k: v for k, v in given.items() if k in options or v not in (None, _NEUTRAL.get(k))}

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            path = first["loc"][:1] if "stop" in first["loc"][:1] else first["loc"]
            param = ".".join(map(str, path))[:200] or None
            if first["type"] == "extra_forbidden":
                raise unsupported(str(param)) from None
            raise ApiError(
                400, f"{param or 'body'}: {first['msg']}", "invalid_value", param
            ) from None


class _ImageUrl(_Strict):
    url: str


class _Part(_Strict):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _ImageUrl | None = None


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part]

    @model_validator(mode="before")
    @classmethod
    def _text_as_a_part(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("content"), str):
            return given | {"content": [{"type": "text", "text": given["content"]}]}
        return given


class _StreamOptions(_Strict):
    include_usage: bool = False


_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Tokens = Annotated[int | None, Field(ge=1, le=MAX_NEW_TOKENS)]


class ChatRequest(_Strict):
    model_config = ConfigDict(extra="allow")

    model: str
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Tokens = None
    max_completion_tokens: _Tokens = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=4)] | _Stop = []
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    # These four label a call, and have no effect on an answer anywhere.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        asked = super().read(body)
        if asked.top_logprobs and not asked.logprobs:
            raise ApiError(
                400, "top_logprobs needs logprobs: true", "invalid_value", "top_logprobs"
            )
        return asked

    def settings(self, mode: Mode) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings that every mode has, and the other fields, which are its options."""
        shared = self.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True)
        if tokens := self.max_completion_tokens or self.max_tokens:
            shared["max_new_tokens"] = tokens
        options = {
            name: value
            for name, value in (self.model_extra or {}).items()
            if name in mode.parameters or value != _NEUTRAL.get(name)
        }
        return shared, options


class CheckRequest(_Strict):
    """The body of /v1/check. Any other field is an option of the check."""

    model_config = ConfigDict(extra="allow")

    image: str
    text: str = Field(min_length=1, max_length=MAX_CHECKED_CHARACTERS)
