"""Runs a mode on one question: it seeds, orders and counts the calls, and cuts the answer."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

from volcano_ray.core.chat import (
    Answer,
    Completion,
    Conversation,
    Generator,
    Request,
    Token,
    Turn,
    before_stop,
    derive_seed,
)
from volcano_ray.core.errors import MethodError, SampleError, VolcanoError
from volcano_ray.core.plugins import with_users_lines
from volcano_ray.core.spelling import spelling
from volcano_ray.methods.settings import MethodSettings

_MAY_BECOME_THE_ANSWER = ("answer", "revise", "format")  # stages
_AS_JSON = "Give that answer as JSON."


async def answer(
    model: Generator,
    chat: Conversation,
    settings: MethodSettings,
    *,
    priority: int = 0,
    on_token: Callable[[str, Token], None] | None = None,
    stop: Sequence[str] = (),
    logprobs: int | None = None,
    may_stop_early: bool = False,
) -> Answer[dict[str, Any]]:
    """Answers one conversation with any Generator.

    `settings` must have a mode. With `may_stop_early`, the model itself can end at `stop`.
    """
    mode = settings.mode
    assert mode
    if chat.system is None and settings.system is not None:
        chat = replace(chat, system=settings.system)
    early = tuple(stop) if may_stop_early and mode.streams else ()
    logprobs = 0 if settings.logprobs and logprobs is None else logprobs
    keeps_tokens = bool(stop) or logprobs is not None
    calls = _Calls(
        model, settings.max_new_tokens, priority, on_token, keeps_tokens, early, logprobs
    )
    calls.schema = settings.json_schema if mode.streams else None
    try:
        found = await mode(calls, chat, settings.sampling, settings.options)
        if settings.json_schema and not mode.streams:
            found = await _formatted(calls, chat, settings, found)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        while isinstance(error, ExceptionGroup):  # of a TaskGroup
            error = error.exceptions[0]
        task, is_ours = (
            asyncio.current_task(),
            isinstance(error, SampleError) or error in calls.faults,
        )
        is_cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        if mode.is_built_in or is_ours or is_cancelled:
            raise error
        raise MethodError(with_users_lines(error)) from error
    named = {"mode": mode.name}  # first in the trace, and not the method's to change
    trace = named | found.trace | named | {"truncated": calls.truncated, "usage": calls.usage}
    if calls.thinking:
        trace["thinking"] = calls.thinking
    completion = _cut(calls.completion_of(found.text), stop)
    if settings.logprobs:
        tokens = spelling(completion.text, completion.tokens)
        trace["logprobs"] = [[token.text, token.logprob] for token in tokens]
    return Answer(completion.text, trace, completion)


async def _formatted(
    calls: "_Calls", chat: Conversation, settings: MethodSettings, found: Answer[Any]
) -> Answer[Any]:
    """A method that reads its own drafts needs them as prose, so its answer is reshaped last."""
    calls.schema = settings.json_schema
    chat = chat.without_history()  # whose false claims the method may just have undone
    turns = (*chat.turns, Turn("assistant", found.text), Turn("user", _AS_JSON))
    request = Request((replace(chat, turns=turns),), settings.sampling, stage="format")
    return Answer((await calls.generate(request)).text, found.trace | {"unformatted": found.text})


@dataclass
class _Calls:
    """The Generator that a method gets. Its calls keep the question's place in line."""

    generator: Generator
    token_limit: int  # the user's. A call that the method itself keeps shorter is not truncated
    priority: int
    on_token: Callable[[str, Token], None] | None
    keeps_tokens: bool
    stop: tuple[str, ...]
    logprobs: int | None
    schema: str | None = None  # that an answer must keep to
    candidates: dict[str, Completion] = field(default_factory=dict)  # by their text
    faults: list[VolcanoError] = field(default_factory=list)  # the generator's, which end a run
    asked_at: float = field(default_factory=time.monotonic)
    thinking: str = ""  # before the first answer that had any
    truncated: list[str] = field(default_factory=list)
    usage: dict[str, int] = field(
        default_factory=lambda: {"calls": 0, "prompt_tokens": 0, "new_tokens": 0}
    )

    async def generate(self, request: Request) -> Completion:
        sampling, stage = request.sampling, request.stage
        is_candidate = stage in _MAY_BECOME_THE_ANSWER and not request.continuations
        if sampling.temperature or sampling.seed:  # greedy calls with no seed can be shared
            seed = derive_seed(sampling.seed, request.contexts[0]) if sampling.temperature else 0
            sampling = replace(sampling, seed=seed)
        if keeps_tokens := is_candidate and self.keeps_tokens:
            asked = [n for n in (sampling.logprobs, self.logprobs) if n is not None]
            stop = sampling.stop + self.stop
            sampling = replace(sampling, stop=stop, logprobs=max(asked, default=None))
        contexts = request.contexts
        if is_candidate and self.schema:
            sampling = replace(sampling, json_schema=self.schema)
            told = f"\nReply in JSON, with this schema: {self.schema}"
            contexts = tuple(each.asking(each.question + told) for each in contexts)
        placed = replace(
            request,
            contexts=contexts,
            sampling=sampling,
            priority=self.priority,
            asked_at=self.asked_at,
            on_token=partial(self._stream, request) if self.on_token else request.on_token,
            with_tokens=request.with_tokens or keeps_tokens,
        )
        try:
            completion = await self.generator.generate(placed)
        except SampleError as error:
            if stage == "answer":
                raise
            raise type(error)(f"in the {stage} stage, {error}") from error
        except VolcanoError as error:
            self.faults.append(error)
            raise
        if is_candidate:
            self.candidates.setdefault(completion.text, completion)
            self.thinking = self.thinking or completion.thinking
        self.usage["calls"] += 1
        self.usage["prompt_tokens"] += completion.prompt_tokens
        self.usage["new_tokens"] += completion.new_tokens
        if completion.finish == "length" and (
            is_candidate or sampling.max_new_tokens >= self.token_limit
        ):
            self.truncated.append(stage)
        return completion

    def completion_of(self, text: str) -> Completion:
        """The completion behind the method's answer.

        A text that the method wrote itself has no tokens, and ends as its last draft did.
        """
        last = next(reversed(self.candidates.values()), Completion("", "stop", 0, 0))
        return self.candidates.get(text) or replace(last, text=text, tokens=())

    def _stream(self, request: Request, token: Token) -> None:
        if request.on_token:
            request.on_token(token)
        if self.on_token:
            self.on_token(request.stage, token)


def _cut(completion: Completion, stop: Sequence[str]) -> Completion:
    """What the generator would have given, had it ended at the token that completes a `stop`."""
    if not any(each in completion.text for each in stop):
        return completion
    tokens = completion.tokens
    for count, so_far in enumerate(accumulate(token.text for token in tokens), 1):
        if any(each in so_far.lstrip() for each in stop):
            tokens = tokens[:count]
            break
    return replace(
        completion,
        text=before_stop(completion.text, stop).rstrip(),
        finish="stop",
        new_tokens=len(tokens) or completion.new_tokens,
        tokens=tokens,
    )
