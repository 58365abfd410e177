"""What a request may hold."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from volcano_ray.core.errors import InputError
from volcano_ray.core.method import Mode
from volcano_ray.core.schemas import checked_schema
from volcano_ray.serve.errors import ApiError, unsupported

MAX_BODY_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000  # of all a request's images
MAX_IMAGES = 8
MAX_MESSAGES = 128
MAX_NEW_TOKENS = 16_384  # a request for more is held to it
MAX_CHOICES = 16
MAX_CHECKED_CHARACTERS = 20_000

# These are accepted only with a value that changes nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "modalities": (["text"],),
    "store": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "tool_calls": ([],),
    "annotations": ([],),
    "provider_specific_fields": ({}, {"refusal": None}),  # in LiteLLM's replies, which come back
    "service_tier": ("auto", "default"),
    "include_obfuscation": (False,),
    "background": (False,),
    "truncation": ("disabled",),
}


def _is_neutral(name: str, value: Any) -> bool:
    return value in _NEUTRAL.get(name, ())


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        options = given.keys() - cls.model_fields if cls.model_config["extra"] == "allow" else ()
        return {
            k: v for k, v in given.items() if k in options or not (v is None or _is_neutral(k, v))
        }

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


def or_text(field: str, **others: str) -> BeforeValidator:
    """Lets a string stand for a list of one item, which has it as its `field`."""
    return BeforeValidator(lambda it: [others | {field: it}] if isinstance(it, str) else it)


Detail = Literal["auto", "low", "high", "original"]  # the model has one way to see an image


class _ImageUrl(Strict):
    url: str
    detail: Detail = "auto"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class _Part(Strict):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _ImageUrl | None = None


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], or_text("text", type="text")]
    name: str | None = None  # no chat template has a place for it
    parsed: Any = None  # the openai client's copy of the content


class StreamOptions(Strict):
    include_usage: bool = False


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    body: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema()


_Stop = Annotated[str, Field(min_length=1, max_length=256)]
Tokens = Annotated[int | None, Field(ge=1)]
_Penalty = Annotated[float | None, Field(ge=-2, le=2)]
_SAMPLING = "temperature top_p top_k seed frequency_penalty presence_penalty repetition_penalty"


class Generating(Strict):
    """What the two kinds of request have in common. Any other field is an option of the mode."""

    model_config = ConfigDict(extra="allow")

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # vLLM's clients say -1 for all
    do_sample: bool | None = None
    frequency_penalty: _Penalty = None
    presence_penalty: _Penalty = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None
    top_logprobs: int = Field(0, ge=0, le=20)
    # These four label a call, and have no effect on an answer anywhere.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None


class ChatRequest(Generating):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Tokens = None
    max_completion_tokens: Tokens = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    stop: Annotated[list[_Stop], Field(max_length=4)] | _Stop = []
    logprobs: bool = False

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
        shared = self.model_dump(include=set(_SAMPLING.split()), exclude_none=True)
        if tokens := self.max_completion_tokens or self.max_tokens:
            shared["max_new_tokens"] = min(tokens, MAX_NEW_TOKENS)
        if self.top_k == -1:
            shared["top_k"] = 0
        if self.do_sample is not None:
            shared["temperature"] = shared.get("temperature", 1.0) * self.do_sample
        if "response_format" in self.model_fields_set:
            shared["json_schema"] = None if self.response_format.type == "text" else self._schema()
        options = {
            name: value
            for name, value in (self.model_extra or {}).items()
            if name in mode.parameters or not _is_neutral(name, value)
        }
        return shared, options

    def _schema(self) -> str:
        try:
            return checked_schema(self.response_format.json_schema.body)
        except InputError as error:
            raise ApiError(400, str(error), "invalid_json_schema", "response_format") from None


class CheckRequest(Strict):
    """The body of /v1/check. Any other field is an option of the check."""

    model_config = ConfigDict(extra="allow")

    image: str
    text: str = Field(min_length=1, max_length=MAX_CHECKED_CHARACTERS)
