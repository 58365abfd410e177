"""What a chat completion request may hold, and OpenAI's shape for an error."""

import random
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from volcano_ray.core.settings import DecideRule, MethodSettings, Mode

MAX_BODY_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000  # of all a request's images
MAX_IMAGES = 8
MAX_MESSAGES = 128
MAX_NEW_TOKENS = 4096
MAX_ROUNDS = 8
RETRY_SECONDS = 2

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
_METHOD_FIELDS = "temperature top_p seed beta alpha max_rounds decide noise_step contrast".split()


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.message, self.code, self.param)

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = kinds.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None and v != _NEUTRAL.get(k)}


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
    beta: float | None = Field(None, ge=0, le=1000)
    alpha: float | None = Field(None, ge=0, le=1)
    max_rounds: int | None = Field(None, ge=0, le=MAX_ROUNDS)
    decide: DecideRule | None = None
    noise_step: int | None = Field(None, ge=0, le=999)
    contrast: float | None = Field(None, ge=0, le=1000)

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            asked = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            path = first["loc"][:1] if "stop" in first["loc"][:1] else first["loc"]
            param = ".".join(map(str, path))[:200] or None
            if first["type"] == "extra_forbidden":
                raise _unsupported(str(param)) from None
            raise ApiError(
                400, f"{param or 'body'}: {first['msg']}", "invalid_value", param
            ) from None
        if asked.top_logprobs and not asked.logprobs:
            raise ApiError(
                400, "top_logprobs needs logprobs: true", "invalid_value", "top_logprobs"
            )
        return asked

    def method(self, mode: Mode, defaults: MethodSettings) -> MethodSettings:
        given = self.model_dump(include=set(_METHOD_FIELDS), exclude_none=True)
        used_by = {"rvd": ("beta", "alpha"), "volcano": ("max_rounds", "decide")}
        for method, names in (used_by | {"vcd": ("noise_step", "contrast")}).items():
            if method not in mode and (unused := given.keys() & names):
                raise _unsupported(min(unused), f" by the model {mode}")
        if tokens := self.max_completion_tokens or self.max_tokens:
            given["max_new_tokens"] = tokens
        if "beta" in given:
            given.setdefault("alpha", None)  # the server's fixed alpha would override it
        if given.get("temperature", defaults.temperature):  # asking again should give another draw
            given.setdefault("seed", random.getrandbits(63))
        return replace(defaults, mode=mode, **given)


def _unsupported(param: str, by: str = "") -> ApiError:
    return ApiError(400, f"{param} is not supported{by}", "unsupported_parameter", param)
