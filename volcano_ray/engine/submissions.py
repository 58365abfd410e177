"""What passes between the callers' event loops and the engine's thread."""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from volcano_ray.core.chat import Blend, Finish, Sampling
from volcano_ray.engine.scheduling.continuations import UNSCORED, Scored
from volcano_ray.engine.scheduling.job import Pick
from volcano_ray.models.prompt import Prompt


@dataclass(frozen=True)
class Work:
    """All that decides a result. Equal work is done once."""

    keys: tuple[tuple[int, ...], ...]
    sampling: Sampling
    blend: Blend | None
    priority: int
    scored: Scored = UNSCORED

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.keys, self.sampling, self.blend, self.priority, self.scored))


class Result(NamedTuple):
    picks: list[Pick]
    finish: Finish


@dataclass(eq=False)
class Order:
    """To be made in the caller's event loop."""

    work: Work
    prompts: list[Prompt]
    asked_at: float
    on_pick: Callable[[Pick], None] | None
    result: asyncio.Future[Result] = field(default_factory=asyncio.Future)

    def hear(self, picks: list[Pick]) -> None:
        if self.on_pick:
            for pick in picks:
                self.on_pick(pick)


type Ending = tuple[Order, Result | BaseException]


def deliver(endings: Iterable[Ending]) -> list[threading.Event]:
    """Wakes each event loop once, since every waking takes the GIL from the engine.

    Each event is set once its loop's callers have had their turn to make their next requests.
    """
    by_loop: dict[asyncio.AbstractEventLoop, list[Ending]] = defaultdict(list)
    for ending in endings:
        by_loop[ending[0].result.get_loop()].append(ending)
    events = []
    for loop, its_endings in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_settle, its_endings, followed_up := threading.Event())
            events.append(followed_up)
    return events


def _settle(endings: list[Ending], followed_up: threading.Event) -> None:
    for order, outcome in endings:
        if order.result.cancelled():
            continue
        if isinstance(outcome, BaseException):
            order.result.set_exception(outcome)
        else:
            order.result.set_result(outcome)
    # After the callers' turn, and the first of any tasks that they start.
    soon = asyncio.get_running_loop().call_soon
    soon(soon, soon, followed_up.set)
