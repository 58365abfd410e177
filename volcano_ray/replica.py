"""One model, answering questions. Ray Data and Ray Serve host one in each actor."""

from __future__ import annotations

import asyncio
import atexit
import gc
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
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
    before_stop,
)
from volcano_ray.core.errors import SampleError, VolcanoError
from volcano_ray.core.images import ImageLike, load_image
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.core.settings import MethodSettings, ModelSettings, split_settings
from volcano_ray.methods import METHODS, SINGLE_PASS, check_runs_remotely
from volcano_ray.models.loading.identity import Defaults


class Replica:
    """Loads a model once. Concurrent calls, from any thread or event loop, share its batches.

    The keywords are the fields of `ModelSettings`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        settings["model"] = None if model is None else os.fspath(model)
        (chosen,) = split_settings(settings, ModelSettings)
        self.generator: Generator
        # Imported here so that a remote model needs no torch, and a local one no openai.
        if chosen.endpoint:
            from volcano_ray.backends.endpoint import Endpoint

            self.generator, self.settings = Endpoint(chosen), chosen
        else:
            from volcano_ray.engine.loading import load_engine

            self.generator, self.settings = load_engine(chosen)
        self.defaults = Defaults.of(self.settings)

    def ask(
        self,
        image: ImageLike | Sequence[ImageLike] | None,
        question: str,
        *,
        history: Sequence[Mapping[str, Any]] = (),
        **settings: Any,
    ) -> Answer:
        """Answers one question. The keywords are the fields of `MethodSettings`."""
        sample = Sample.from_row("", {"image": image, "question": question, "history": history})
        (method,) = split_settings(settings, MethodSettings)
        answering = self.answer(sample.conversation(load_image), method)
        if not _in_event_loop():
            return asyncio.run(answering)
        with ThreadPoolExecutor(1) as thread:  # a notebook's loop cannot be re-entered
            return thread.submit(asyncio.run, answering).result()

    async def answer(
        self,
        conversation: Conversation,
        settings: MethodSettings | None = None,
        *,
        priority: int = 0,
        on_token: Callable[[str, Token], None] | None = None,
        stop: Sequence[str] = (),
        logprobs: int | None = None,
    ) -> Answer:
        """`on_token` gets each stage's name and tokens as they are made.

        `stop` cuts the answer and has no say in what it is. `logprobs` needs a local model.
        """
        settings = self.defaults.fill(settings or MethodSettings())
        mode = settings.mode or self.defaults.mode
        if self.settings.endpoint:
            check_runs_remotely(mode)
        if conversation.system is None:
            conversation = replace(conversation, system=settings.system)
        ends_early = mode in SINGLE_PASS and not self.settings.endpoint
        calls = _Calls(self.generator, priority, on_token, tuple(stop), ends_early, logprobs)
        answer = await METHODS[mode](calls, conversation, settings)
        trace = {"mode": mode, **answer.trace, "truncated": calls.truncated, "usage": calls.usage}
        completion = _cut(calls.candidates[answer.text], stop)
        return Answer(completion.text, trace, completion)

    async def answer_samples(
        self, samples: Sequence[Sample], settings: MethodSettings
    ) -> list[Outcome]:
        """Answers them together, reading each image once. A bad sample fails alone."""
        sources = {source for sample in samples for source in sample.images}
        reads = {s: asyncio.ensure_future(asyncio.to_thread(load_image, s)) for s in sources}
        await asyncio.gather(*reads.values(), return_exceptions=True)

        async def outcome(sample: Sample) -> Outcome:
            try:
                chat = sample.conversation(lambda source: reads[source].result())
                answer = await self.answer(chat, replace(settings, **sample.overrides))
            except SampleError as error:
                return Outcome(error=str(error))
            except VolcanoError:
                raise
            except Exception as error:
                return Outcome(error=f"{type(error).__name__}: {error}")
            return Outcome(answer.text, None, answer.trace, tuple(i.digest for i in chat.images))

        return await asyncio.gather(*map(outcome, samples))

    def counters(self) -> dict[str, int]:
        """What the engine has done so far. Empty for a remote model."""
        counters = getattr(self.generator, "counters", None)
        return asdict(counters) if counters else {}


def load_long_lived(settings: ModelSettings) -> Replica:
    """For a process that keeps one model until it ends.

    Python's collector would walk all of torch and transformers again and again: two seconds of
    the start and the exit, and pauses in between.
    """
    atexit.register(_mute_leak_reports)  # before the libraries' handlers, so it runs after them
    gc.disable()
    try:
        return Replica(**asdict(settings))
    finally:
        gc.freeze()
        gc.enable()


def _mute_leak_reports() -> None:
    """Triton's C++ lists frozen objects as leaks once Python has ended, and has no switch for it.

    Python's own messages still get out, through a copy of the descriptor.
    """
    if "triton" in sys.modules and sys.stderr is sys.__stderr__ and sys.stderr:
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, closefd=False)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@dataclass
class _Calls:
    """The calls behind one answer: they keep the question's place in line, and are counted."""

    generator: Generator
    priority: int
    on_token: Callable[[str, Token], None] | None
    stop: tuple[str, ...]
    ends_early: bool  # whether the generator may end at `stop`, since nothing reads on
    logprobs: int | None
    candidates: dict[str, Completion] = field(default_factory=dict)  # by their text
    asked_at: float = field(default_factory=time.monotonic)
    truncated: list[str] = field(default_factory=list)
    usage: dict[str, int] = field(
        default_factory=lambda: {"calls": 0, "prompt_tokens": 0, "new_tokens": 0}
    )

    async def generate(self, request: Request) -> Completion:
        on_token = partial(self.on_token, request.stage) if self.on_token else None
        placed = replace(request, priority=self.priority, asked_at=self.asked_at, on_token=on_token)
        is_candidate = request.stage in ("answer", "revise")
        if is_candidate and (self.stop or self.logprobs is not None):
            stop = (*request.sampling.stop, *(self.stop if self.ends_early else ()))
            sampling = replace(request.sampling, stop=stop, logprobs=self.logprobs)
            placed = replace(placed, sampling=sampling, with_tokens=True)
        try:
            completion = await self.generator.generate(placed)
        except SampleError as error:
            if request.stage == "answer":
                raise
            raise type(error)(f"in the {request.stage} stage, {error}") from error
        if is_candidate:
            self.candidates.setdefault(completion.text, completion)
        self.usage["calls"] += 1
        self.usage["prompt_tokens"] += completion.prompt_tokens
        self.usage["new_tokens"] += completion.new_tokens
        if completion.finish == "length":
            self.truncated.append(request.stage)
        return completion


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


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
