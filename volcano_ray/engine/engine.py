"""The engine as its callers see it: conversations in, completions out."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from volcano_ray.core.chat import (
    Completion,
    Conversation,
    Image,
    Request,
    Sampling,
    Token,
    before_stop,
)
from volcano_ray.core.errors import InputError, TooLong
from volcano_ray.engine.loop import Core
from volcano_ray.engine.model_runner import Runner
from volcano_ray.engine.scheduling.continuations import Ids, Scored, branches, total
from volcano_ray.engine.scheduling.job import Pick
from volcano_ray.engine.scheduling.scheduler import Limits
from volcano_ray.engine.submissions import Order, Result, Work
from volcano_ray.models.families.base import Family
from volcano_ray.models.prompt import Piece, Prompt

_RECENT_IMAGES = 4  # kept decoded after their last question, for follow-ups
_MOST_CHARACTERS_PER_TOKEN = 128
_ONE_STEP = Sampling(max_new_tokens=1, ignore_eos=True, logprobs=0)


class Engine:
    """A Generator that may be shared between threads and event loops."""

    def __init__(self, family: Family, runner: Runner, limits: Limits, thread: Executor) -> None:
        self.family = family
        self.core = Core(family, runner, limits, thread)
        self.counters = runner.counters
        self._thread = thread
        self._decoders = ThreadPoolExecutor(min(8, max(1, (os.cpu_count() or 1) // 2)), "images")
        self._lock = threading.Lock()  # guards the next two
        self._layouts: WeakKeyDictionary[Image, Future[Sequence[Piece] | None]]
        self._layouts = WeakKeyDictionary()
        self._recent: deque[Image] = deque(maxlen=_RECENT_IMAGES)

    async def generate(self, request: Request) -> Completion:
        if not request.contexts or (len(request.contexts) > 1 and request.blend is None):
            raise InputError("a request needs one context, or several and a blend")
        if request.sampling.max_new_tokens < 1:
            raise InputError("max_new_tokens must be at least 1")
        asked_at = time.monotonic() if request.asked_at is None else request.asked_at
        prompts = [await self.prompt(context) for context in request.contexts]
        room = self.family.shape.context - max(len(prompt.keys) for prompt in prompts)
        if request.continuations:
            return await self._score(request, prompts, asked_at, room)
        sampling = replace(
            request.sampling,
            max_new_tokens=min(request.sampling.max_new_tokens, room),
            stop=(*request.sampling.stop, *self.family.stops),
        )
        work = Work(tuple(p.keys for p in prompts), sampling, request.blend, request.priority)
        on_pick = request.on_token and self._streamer(request.on_token)
        picks, finish = await self._result(Order(work, prompts, asked_at, on_pick))
        with_tokens = request.with_tokens or sampling.logprobs is not None
        text = self.family.codec.decode([pick.id for pick in picks])
        if finish == "stop":
            text = before_stop(text.lstrip(), sampling.stop)
        return Completion(
            text=text.strip(),
            finish=finish,
            prompt_tokens=sum(len(prompt.keys) for prompt in prompts),
            new_tokens=len(picks),
            tokens=tuple(map(self._token_reader(), picks)) if with_tokens else (),
        )

    async def _score(
        self, request: Request, prompts: list[Prompt], asked_at: float, room: int
    ) -> Completion:
        if not all(request.continuations):
            raise InputError("a continuation to score cannot be empty")
        continuations = [tuple(self.family.answer_ids(text)) for text in request.continuations]
        if (excess := max(map(len, continuations)) - room) > 0:
            context = self.family.shape.context
            raise _too_long(f"{context + excess:,} tokens with its continuation", context)

        async def after(prefix: Ids, scored: Ids) -> dict[int, float]:
            longer = [replace(prompt, keys=prompt.keys + prefix) for prompt in prompts]
            keys = tuple(prompt.keys for prompt in longer)
            work = Work(
                keys, _ONE_STEP, request.blend, request.priority, Scored(scored, len(prefix))
            )
            (pick,), _ = await self._result(Order(work, longer, asked_at, None))
            return dict(pick.alternatives)

        asked = branches(continuations)
        found = await asyncio.gather(*map(after, asked, asked.values()))
        logprobs = dict(zip(asked, found, strict=True))
        return Completion(
            text="",
            finish="stop",
            prompt_tokens=sum(len(prompt.keys) + len(asked) - 1 for prompt in prompts),
            new_tokens=0,
            scores=tuple(total(ids, logprobs) for ids in continuations),
        )

    async def _result(self, order: Order) -> Result:
        self.core.submit(order)
        try:
            return await order.result
        except asyncio.CancelledError:
            self.core.cancel(order)
            raise

    async def prompt(self, chat: Conversation) -> Prompt:
        """The positions that the model is given. A prompt is refused, and never cut, to fit."""
        context = self.family.shape.context
        characters = len(chat.system or "") + sum(len(turn.text) for turn in chat.turns)
        if characters > context * _MOST_CHARACTERS_PER_TOKEN:  # too long even to tokenise
            raise _too_long(f"{characters:,} characters", context)
        layouts = {image: await self.layout(image) for image in chat.images}
        prompt = self.family.prompt(chat, layouts)
        if len(prompt.keys) >= context:
            raise _too_long(f"{len(prompt.keys):,} tokens", context)
        return prompt

    def clear_caches(self) -> None:
        """Waits until the engine is idle, then forgets every image, prefix and result."""
        self._thread.submit(self.core.forget).result()
        with self._lock:
            self._layouts.clear()

    async def when_idle(self, work: Callable[[Runner], None]) -> None:
        """Runs other work on the model, on the engine's thread."""
        await asyncio.wrap_future(self._thread.submit(work, self.core.runner))

    def load(self) -> dict[str, int]:
        """Does not wait for the engine, so the figures may be a step apart."""
        scheduler = self.core.scheduler
        return {
            "waiting_requests": len(scheduler.waiting),
            "running_requests": len(scheduler.running),
            "kv_tokens_in_use": scheduler.tree.capacity - scheduler.tree.available,
            "kv_tokens": scheduler.tree.capacity,
        }

    def slots_in_use(self) -> int:
        """Waits until the engine is idle, checks the pool's integrity, and counts held slots."""

        def count() -> int:
            self.core.scheduler.check()
            return self.core.scheduler.tree.capacity - self.core.scheduler.tree.available

        return self._thread.submit(count).result()

    async def layout(self, image: Image) -> Sequence[Piece]:
        with self._lock:
            if (pending := self._layouts.get(image)) is None:
                pending = self._layouts[image] = self._decoders.submit(self._try_layout, image)
                self._recent.append(image)
        if not pending.done():
            await asyncio.shield(asyncio.wrap_future(pending))  # others may be waiting for it too
        # A failure is repeated rather than stored: its traceback would keep the image for ever.
        return pending.result() or await asyncio.to_thread(self.family.lay_out, image)

    def _try_layout(self, image: Image) -> Sequence[Piece] | None:
        with suppress(Exception):
            return self.family.lay_out(image)
        return None

    def _token_reader(self) -> Callable[[Pick], Token]:
        text_of = self.family.codec.stream()
        return lambda pick: Token(pick.id, text_of(pick.id), *pick[1:])

    def _streamer(self, on_token: Callable[[Token], None]) -> Callable[[Pick], None]:
        loop, read = asyncio.get_running_loop(), self._token_reader()

        def send(pick: Pick) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(lambda: on_token(read(pick)))

        return send


def _too_long(length: str, context: int) -> TooLong:
    return TooLong(
        f"the prompt is too long: {length}, where the model's context holds {context:,} tokens "
        "with the answer"
    )
