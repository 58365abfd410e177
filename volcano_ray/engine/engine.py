"""The engine as its callers see it: conversations in, completions out."""

import asyncio
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from volcano_ray.core import thinking
from volcano_ray.core.chat import (
    Completion,
    Conversation,
    Image,
    Request,
    Sampling,
    Token,
    before_stop,
)
from volcano_ray.core.errors import TooLong
from volcano_ray.engine.callers import Core
from volcano_ray.engine.scheduling.sequence import Rank, SampledToken, SequenceGroup
from volcano_ray.models.prompt import Piece, Prompt
from volcano_ray.models.prompter import Prompter

_RECENT_IMAGES = 4  # kept decoded after their last question, for follow-ups
_MOST_CHARACTERS_PER_TOKEN = 128
_ONE_STEP = Sampling(max_new_tokens=1, ignore_eos=True, logprobs=0)


class Engine[Kind: Prompter, Stepper: Core]:
    """A Generator that may be shared between threads and event loops."""

    def __init__(self, family: Kind, core: Stepper) -> None:
        self.family, self.core, self.counters = family, core, core.counters
        self._serials = itertools.count()
        self._decoders = ThreadPoolExecutor(min(8, max(1, (os.cpu_count() or 1) // 2)), "images")
        self._lock = threading.Lock()  # guards the next two
        self._layouts = WeakKeyDictionary[Image, Future[Sequence[Piece] | None]]()
        self._recent: deque[Image] = deque(maxlen=_RECENT_IMAGES)

    async def generate(self, request: Request) -> Completion:
        asked_at = time.monotonic() if request.asked_at is None else request.asked_at
        self.core.preparing.add(mark := object())
        try:
            prompts = [await self.prompt(context) for context in request.contexts]
        finally:
            self.core.preparing.remove(mark)
        # Other stages have a few tokens for a verdict, or none, which thinking would use up.
        schema = request.sampling.json_schema
        may_think = request.stage == "answer" and not request.continuations and not schema
        opening = thinking.OPEN if may_think and self.family.opens_thinking else ""
        prompts = prompts if may_think else list(map(self.family.without_thinking, prompts))
        rank = Rank(-request.priority, asked_at, next(self._serials))
        room = max(1, self.family.context - max(len(prompt.keys) for prompt in prompts))
        if request.continuations:
            return await self._score(request, prompts, rank, room)
        sampling = replace(
            request.sampling,
            max_new_tokens=min(request.sampling.max_new_tokens, room),
            stop=(*request.sampling.stop, *(() if schema else self.family.stops)),
        )
        grammar = await asyncio.to_thread(self.family.grammar, schema) if schema else None
        sampled, finish = await self.core.generate(
            SequenceGroup(prompts, sampling, request.blend, rank, opening=opening, grammar=grammar),
            request.on_token and self._streamer(request.on_token, opening),
        )
        whole = opening + self.family.codec.decode([token.id for token in sampled])
        thought, text = thinking.split(whole)
        with_tokens = request.with_tokens or sampling.logprobs is not None
        tokens = list(map(self._detokenizer(), sampled)) if with_tokens else []
        if whole.lstrip().startswith(thinking.OPEN):
            tokens = list(itertools.chain(*map(thinking.AnswerFilter(opening), tokens)))
        return Completion(
            text=(before_stop(text, sampling.stop) if finish == "stop" else text).strip(),
            finish=finish,
            prompt_tokens=sum(len(prompt.keys) for prompt in prompts),
            new_tokens=len(sampled),
            tokens=tuple(tokens),
            thinking=thought,
        )

    async def _score(
        self, request: Request, prompts: list[Prompt], rank: Rank, room: int
    ) -> Completion:
        """Runs one step after each distinct prefix of the continuations, all together."""
        continuations = [tuple(self.family.answer_ids(text)) for text in request.continuations]
        if (excess := max(map(len, continuations)) - room) > 0:
            context = self.family.context
            raise _too_long(f"{context + excess:,} tokens with its continuation", context)
        next_ids: dict[tuple[int, ...], dict[int, None]] = {}  # by prefix
        for ids in continuations:
            for at, token in enumerate(ids):
                next_ids.setdefault(ids[:at], {})[token] = None

        async def logprobs_after(prefix: tuple[int, ...]) -> dict[int, float]:
            longer = [replace(prompt, keys=prompt.keys + prefix) for prompt in prompts]
            own_rank, ids = rank._replace(serial=next(self._serials)), tuple(next_ids[prefix])
            group = SequenceGroup(longer, _ONE_STEP, request.blend, own_rank, ids, len(prefix))
            return dict((await self.core.generate(group)).tokens[0].alternatives)

        found = await asyncio.gather(*map(logprobs_after, next_ids))
        logprobs = dict(zip(next_ids, found, strict=True))
        return Completion(
            text="",
            finish="stop",
            prompt_tokens=sum(len(prompt.keys) + len(next_ids) - 1 for prompt in prompts),
            new_tokens=0,
            scores=tuple(
                sum(logprobs[ids[:at]][token] for at, token in enumerate(ids))
                for ids in continuations
            ),
        )

    async def prompt(self, chat: Conversation) -> Prompt:
        """Tokenises a conversation. One that is too long is refused, and never cut."""
        context = self.family.context
        characters = len(chat.system or "") + sum(len(turn.text) for turn in chat.turns)
        if characters > context * _MOST_CHARACTERS_PER_TOKEN:  # too long even to tokenise
            raise _too_long(f"{characters:,} characters", context)
        layouts = {image: await self.layout(image) for image in chat.images}
        if self.family.is_slow:
            made = self._decoders.submit(self.family.prompt, chat, layouts)
            prompt = await asyncio.wrap_future(made)
        else:
            prompt = self.family.prompt(chat, layouts)
        if len(prompt.keys) >= context:
            raise _too_long(f"{len(prompt.keys):,} tokens", context)
        return prompt

    def clear_caches(self) -> None:
        """Waits until the engine is idle, then forgets every image, prefix and result."""
        self.core.clear_caches()
        with self._lock:
            self._layouts.clear()

    async def layout(self, image: Image) -> Sequence[Piece]:
        """An image's tiles and the tokens around them. Each image is decoded once, in a thread."""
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

    def _detokenizer(self) -> Callable[[SampledToken], Token]:
        """Adds the text to each token of one completion, in order."""
        text_of = self.family.codec.stream()
        return lambda token: Token(token.id, text_of(token.id), *token[1:])

    def _streamer(
        self, on_token: Callable[[Token], None], opening: str
    ) -> Callable[[SampledToken], None]:
        """Passes the answer's tokens from the engine's thread to the caller's event loop."""
        loop, with_text = asyncio.get_running_loop(), self._detokenizer()
        of_answer = thinking.AnswerFilter(opening)

        def hear(token: SampledToken) -> None:
            for each in of_answer(with_text(token)):
                on_token(each)

        def send(token: SampledToken) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(hear, token)

        return send


def _too_long(length: str, context: int) -> TooLong:
    return TooLong(
        f"the prompt is too long: {length}, where the model's context holds {context:,} tokens "
        "with the answer"
    )
