"""The vocabulary that methods, generators and their callers share."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol

from volcano_ray.core.errors import InputError
from volcano_ray.core.stateless import is_stateless

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

Role = Literal["user", "assistant"]
Finish = Literal["stop", "length"]


class Distortion(Protocol):
    """Changes normalised pixels. Equal frozen dataclasses share one pass of the vision tower."""

    def __call__(self, pixels: ndarray) -> ndarray: ...


class Blend(Protocol):
    """Merges the logits of a request's contexts.

    Equal blends are run as one batch. A closure or a mutable object has its row to itself, and so
    may keep state.
    """

    def __call__(self, logits: Tensor, steps: Tensor) -> Tensor | tuple[Tensor, Tensor | None]:
        """Maps float32 [contexts, batch, vocabulary] to [batch, vocabulary], and perhaps notes.

        `steps` has the number of tokens that each row has made so far. A note is one number for a
        row, which its `Token` gets.
        """


@dataclass(frozen=True)
class Image:
    """The bytes of an image file. Two images with the same bytes are equal."""

    data: bytes = field(repr=False, compare=False)
    name: str = field(default="(embedded)", compare=False)
    distortion: Distortion | None = field(default=None, compare=False)
    digest: str = field(init=False)
    _variant: object = field(init=False, repr=False)  # stands for the distortion in comparisons

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", hashlib.sha256(self.data).hexdigest())
        is_shared = self.distortion is None or is_stateless(self.distortion)
        object.__setattr__(self, "_variant", self.distortion if is_shared else object())


@dataclass(frozen=True)
class Turn[Source]:
    """One message. Its images come before its text, as in the models' training.

    In a Conversation they are Images. In a Sample they may still be paths or URLs.
    """

    role: Role
    text: str
    images: tuple[Source, ...] = ()


@dataclass(frozen=True)
class Conversation:
    """Turns that end with the user's question. With no `system`, the model's own is used."""

    turns: tuple[Turn[Image], ...]
    system: str | None = None

    def __post_init__(self) -> None:
        if not self.turns or self.turns[-1].role != "user":
            raise InputError("a conversation must end with the user's question")

    @property
    def question(self) -> str:
        return self.turns[-1].text

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(image for turn in self.turns for image in turn.images)

    def asking(self, question: str) -> Conversation:
        """The same history and images with another last question."""
        return replace(self, turns=(*self.turns[:-1], replace(self.turns[-1], text=question)))

    def without_history(self) -> Conversation:
        """The last question alone, with every image of the conversation."""
        return replace(self, turns=(Turn("user", self.question, self.images),))

    def with_images(self, change: Callable[[Image], Image | None]) -> Conversation:
        """Replaces each image, or drops it where `change` gives None."""
        turns = (replace(t, images=tuple(filter(None, map(change, t.images)))) for t in self.turns)
        return replace(self, turns=tuple(turns))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are picked. Temperature 0 is greedy; otherwise `seed` fixes the draws."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    repetition_penalty: float = 1.0  # transformers': on the prompt's tokens too
    frequency_penalty: float = 0.0  # these two are OpenAI's: on the completion's tokens alone
    presence_penalty: float = 0.0
    json_schema: str | None = None  # as JSON text. Only tokens that keep to it can be picked
    seed: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    stop: tuple[str, ...] = ()  # texts that end the completion, and are left out of it

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str
    note: float | None = None  # what the blend reported for this step
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Request:
    """One generation. Every context continues with the same chosen token.

    With `continuations`, nothing is generated: each is scored as the start of the answer.
    """

    contexts: tuple[Conversation, ...]
    sampling: Sampling
    blend: Blend | None = None
    stage: str = "answer"
    priority: int = 0  # higher goes first
    asked_at: float | None = None  # time.monotonic() of the question; older goes first
    on_token: Callable[[Token], None] | None = None  # called in the caller's event loop
    with_tokens: bool = True  # in the completion; `logprobs` gives them in any case
    continuations: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.contexts or (len(self.contexts) > 1 and self.blend is None):
            raise InputError("a request needs one context, or several and a blend")
        if self.sampling.max_new_tokens < 1:
            raise InputError("max_new_tokens must be at least 1")
        if isinstance(self.continuations, str) or not all(self.continuations):
            raise InputError("continuations must be a tuple of texts, and none can be empty")

    def follows(self, chat: Conversation) -> bool:
        """Whether it is a plain request that differs from `chat` only in its last question."""
        return self.blend is None and self.contexts[0] == chat.asking(self.contexts[0].question)


@dataclass(frozen=True)
class Completion:
    text: str
    finish: Finish
    prompt_tokens: int
    new_tokens: int
    tokens: tuple[Token, ...] = ()  # empty from a remote model
    scores: tuple[float, ...] = ()  # the log-probability of each of the request's continuations
    thinking: str = ""  # what came in <think> before the text; not among the tokens


class Generator(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Runs one request. Cancelling the awaiting task frees its work."""


@dataclass(frozen=True)
class Answer[Trace]:
    """What a method returns. Its trace is saved as JSON.

    `follow_up` is the Generator that a method which revises this answer gets as its model.
    """

    text: str
    trace: Trace = field(default_factory=dict)  # type: ignore[assignment]
    completion: Completion | None = field(default=None, compare=False, repr=False)  # of `text`
    follow_up: Generator | None = field(default=None, compare=False, repr=False, kw_only=True)


def before_stop(text: str, stops: Iterable[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def derive_seed(seed: int, conversation: Conversation, *purpose: object) -> int:
    """A seed that depends on the question and its images, and not on batch, replica or order."""
    digests = [image.digest for image in conversation.images]
    material = ascii((seed, digests, conversation.question, purpose))
    return int.from_bytes(hashlib.sha256(material.encode()).digest()[:4]) >> 1
