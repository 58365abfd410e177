"""One model, answering questions. Ray Data and Ray Serve host one in each actor."""

from __future__ import annotations

import asyncio
import atexit
import gc
import os
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from volcano_ray.core.chat import (
    Answer,
    Conversation,
    Generator,
    Token,
)
from volcano_ray.core.errors import InputError, SampleError, VolcanoError
from volcano_ray.core.images import ImageLike, load_image
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.core.settings import ModelSettings, take
from volcano_ray.methods import running
from volcano_ray.methods.settings import Defaults, MethodSettings


class Replica:
    """Loads a model once. Concurrent calls, from any thread or event loop, share its batches.

    The keywords are the fields of `ModelSettings`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        settings["model"] = None if model is None else os.fspath(model)
        chosen = take(ModelSettings, settings)
        if settings:
            raise InputError(f"unknown settings: {', '.join(sorted(settings))}")
        self.generator: Generator
        # Imported here so that a remote model needs no torch, and a local one no openai.
        if chosen.endpoint:
            from volcano_ray.backends.endpoint import Endpoint

            self.generator, self.settings = Endpoint(chosen), chosen
        else:
            from volcano_ray.engine.hardware import settled

            self.settings = settled(chosen)
            self.generator = _local_generator(self.settings)
        self.defaults, self.name = Defaults.of(self.settings), uuid.uuid4().hex

    def ask(
        self,
        image: ImageLike | Sequence[ImageLike] | None,
        question: str,
        *,
        history: Sequence[Mapping[str, Any]] = (),
        **settings: Any,
    ) -> Answer:
        """Answers one question. The keywords are those of `MethodSettings`."""
        sample = Sample.from_row("", {"image": image, "question": question, "history": history})
        answering = self.answer(sample.conversation(load_image), MethodSettings(**settings))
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
        """Answers one conversation.

        `on_token` gets each stage's name and tokens as they are made.
        `stop` cuts the answer and has no say in what it is. `logprobs` needs a local model.
        """
        return await running.answer(
            self.generator,
            conversation,
            self.defaults.fill(settings or MethodSettings()),
            priority=priority,
            on_token=on_token,
            stop=stop,
            logprobs=logprobs,
            may_stop_early=not self.settings.endpoint,
        )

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
                own = replace(settings, **sample.overrides) if sample.overrides else settings
                answer = await self.answer(chat, own)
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


def _local_generator(settings: ModelSettings) -> Generator:
    if settings.backend == "transformers":
        from volcano_ray.backends.transformers.loading import load_transformers

        return load_transformers(settings)
    from volcano_ray.engine.loading import load_engine

    return load_engine(settings)


def load_long_lived(settings: ModelSettings) -> Replica:
    """Loads a replica, with less garbage collection, for a process that keeps it to the end.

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
    """Silences standard error for the libraries' last words.

    Triton's C++ lists frozen objects as leaks once Python has ended, and has no switch for it.
    Python's own messages still get out, through a copy of the descriptor.
    """
    if "triton" in sys.modules and sys.stderr is sys.__stderr__ and sys.stderr:
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, closefd=False)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
