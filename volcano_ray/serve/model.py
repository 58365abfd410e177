"""The deployment that hosts a Replica, for online requests and for batch jobs."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, cast

from volcano_ray.core.chat import Answer, Conversation, Token
from volcano_ray.core.errors import InputError, MethodError, SampleError, TooLong, VolcanoError
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.replicas import load_replica
from volcano_ray.serve.errors import ApiError
from volcano_ray.serve.loopback import keep_port_local
from volcano_ray.serve.metrics import Metrics
from volcano_ray.serve.replies import Part, Replies, usage_of

if TYPE_CHECKING:
    from volcano_ray.engine.engine import Engine

_ONLINE = 1  # batch work has priority 0
_SECONDS_BETWEEN_METRICS = 2
# A message through Ray costs far more than a token in it, so busy replicas send fewer.
_PAUSE_FOR_EACH_STREAM = 0.05
_LONGEST_PAUSE = 3.0


@dataclass(frozen=True, kw_only=True)
class Asked:
    chat: Conversation
    method: MethodSettings
    choices: int = 1
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    with_usage: bool = False


class Model:
    """A Serve deployment that hosts one Replica.

    Errors are returned, since Ray would wrap a raised one in its traceback.
    """

    def __init__(self, model: ModelSettings, keys: Keys, paths: SharedPaths, blocks: int) -> None:
        keep_port_local()
        paths.check_here()
        self._replica = load_replica(model, keys)
        self._engine = cast("Engine", self._replica.generator)
        self._free_blocks, self._streams = blocks, 0
        self._fault: VolcanoError | None = None
        self._metrics = Metrics(self._replica.counters(), self._engine.core.load())
        self._reporting: asyncio.Task[None] | None = None

    async def check_health(self) -> None:
        """Serve replaces a replica whose engine keeps failing."""
        self._reporting = self._reporting or asyncio.create_task(self._report())
        if self._fault:
            raise self._fault

    async def complete(self, asked: Asked) -> Part | ApiError:
        answers = await self._answers(asked, None)
        if isinstance(answers, ApiError):
            return answers
        replies = zip(self._replies(asked), answers, strict=True)
        choices = [reply.whole(answer) for reply, answer in replies]
        if len(choices) > 1:
            choices = [
                c | {"trace": answer.trace} for c, answer in zip(choices, answers, strict=True)
            ]
        return {"choices": choices, "usage": usage_of(answers), "trace": answers[0].trace}

    async def stream(self, asked: Asked) -> AsyncIterator[list[Part] | ApiError]:
        replies, news = self._replies(asked), asyncio.Event()
        heard: list[list[tuple[str, Token]]] = [[] for _ in replies]

        def hear(choice: int, stage: str, token: Token) -> None:
            heard[choice].append((stage, token))
            news.set()

        def parts() -> list[Part]:
            made = []
            for reply, own in zip(replies, heard, strict=True):
                for stage, run in groupby(own, lambda each: each[0]):
                    made += reply.on_the_way(stage, [token for _, token in run])
                own.clear()
            news.clear()
            return made

        answering = asyncio.create_task(self._answers(asked, hear))
        answering.add_done_callback(lambda _: news.set())
        self._streams += 1
        try:
            while await news.wait() and not answering.done():
                yield parts()
                pause = min((self._streams - 1) * _PAUSE_FOR_EACH_STREAM, _LONGEST_PAUSE)
                await asyncio.wait([answering], timeout=pause)
                if answering.done():
                    break
            if isinstance(answers := answering.result(), ApiError):
                yield answers
                return
            last = parts()
            for reply, answer in zip(replies, answers, strict=True):
                last += reply.ending(answer)
            yield [*last, {"choices": [], "usage": usage_of(answers)}] if asked.with_usage else last
        finally:
            self._streams -= 1
            answering.cancel()

    async def answer_samples(
        self, samples: Sequence[Sample], method: MethodSettings, paths: SharedPaths
    ) -> tuple[str, ModelSettings, list[Outcome]] | VolcanoError | None:
        """Answers a batch job's block.

        None if it has enough batch work. The places that are left are for online requests.
        """
        if not self._free_blocks:
            return None
        self._free_blocks -= 1
        try:
            paths.check_here()
            outcomes = await self._replica.answer_samples(samples, method)
            return self._replica.name, self._replica.settings, outcomes
        except InputError as error:
            return error
        except VolcanoError as error:
            self._fault = error
            return error
        finally:
            self._free_blocks += 1

    async def _answers(
        self, asked: Asked, on_token: Callable[[int, str, Token], None] | None
    ) -> list[Answer] | ApiError:
        began, method = time.monotonic(), asked.method
        tasks = [
            asyncio.ensure_future(
                self._replica.answer(
                    asked.chat,
                    replace(method, seed=method.seed + choice) if choice else method,
                    priority=_ONLINE,
                    on_token=on_token and partial(on_token, choice),
                    stop=asked.stop,
                    logprobs=asked.logprobs,
                )
            )
            for choice in range(asked.choices)
        ]
        try:
            answers = await asyncio.gather(*tasks)
        except MethodError as error:  # its lines are for the server's log, not for a caller
            logging.getLogger("ray.serve").error("%s failed. %s", asked.method.mode, error)
            return ApiError(500, str(error).partition("\n")[0], "method_error")
        except (SampleError, InputError) as error:
            code = "context_length_exceeded" if isinstance(error, TooLong) else "invalid_value"
            return ApiError(400, str(error), code, "messages")
        except VolcanoError as error:
            self._fault = error
            return ApiError(503, str(error), "replica_failed")
        except Exception as error:
            return ApiError(500, f"{type(error).__name__}: {error}", "engine_error")
        finally:
            for task in tasks:  # the other choices, if one has failed
                task.cancel()
        self._metrics.answered(answers[0], time.monotonic() - began)
        return answers

    def _replies(self, asked: Asked) -> list[Replies]:
        family, mode = self._engine.family, asked.method.mode
        text_of = None if asked.logprobs is None else family.codec.piece
        stops = asked.stop if asked.method.json_schema else (*asked.stop, *family.stops)
        assert mode
        return [Replies(index, mode, stops, text_of) for index in range(asked.choices)]

    async def _report(self) -> None:
        while True:
            self._metrics.update(self._replica.counters(), self._engine.core.load())
            await asyncio.sleep(_SECONDS_BETWEEN_METRICS)
