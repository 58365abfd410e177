"""A backend's one thread: it takes callers' requests, merges equal ones, and returns outputs."""

import asyncio
import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from volcano_ray.core import thinking
from volcano_ray.core.chat import Finish
from volcano_ray.core.errors import VolcanoError
from volcano_ray.engine.layers.sampler import ReadTokens
from volcano_ray.engine.scheduling.scheduler import Counters, Step
from volcano_ray.engine.scheduling.sequence import SampledToken, SequenceGroup
from volcano_ray.models.prompter import Prompter

_CACHED_OUTPUTS = 1024
_FOLLOW_UP_SECONDS = 0.25
_MOST_FAILURES_IN_A_ROW = 3


class Output(NamedTuple):
    tokens: list[SampledToken]
    finish: Finish


@dataclass(eq=False)
class _Caller:
    """One call of `generate`. Callers with equal groups all wait for the first one's."""

    group: SequenceGroup
    on_token: Callable[[SampledToken], None] | None
    future: asyncio.Future[Output] = field(default_factory=asyncio.Future)


type _Reply = tuple[asyncio.Future[Output], Output | BaseException]


class Queue(Protocol):
    """The groups that a core has taken and not ended."""

    @property
    def running(self) -> Collection[SequenceGroup]: ...

    @property
    def waiting(self) -> Collection[SequenceGroup]: ...

    @property
    def grace_steps(self) -> int:
        """For how many steps an answered caller may take to follow up, at no loss."""

    def add(self, group: SequenceGroup) -> None: ...

    def remove(self, group: SequenceGroup) -> None: ...

    def reset(self) -> list[SequenceGroup]:
        """Drops and returns the running groups."""


class Core(ABC):
    """Runs sequence groups in shared steps, on its own thread. A backend supplies the step."""

    def __init__(
        self, family: Prompter, queue: Queue, counters: Counters, thread: Executor
    ) -> None:
        self.counters, self._queue = counters, queue
        self._family, self._thread = family, thread
        self._groups: dict[Hashable, SequenceGroup] = {}  # waiting or running, by key
        self._callers: dict[SequenceGroup, list[_Caller]] = {}
        self._outputs: OrderedDict[Hashable, Output] = OrderedDict()  # of recent groups, by key
        self._replies: list[_Reply] = []  # not yet delivered
        self._delivered: deque[tuple[int, threading.Event]] = deque()  # with the step of each
        self._in_flight: deque[tuple[Step, ReadTokens]] = deque()  # launched steps: at most two
        self._failures_in_a_row = 0
        self.preparing: set[object] = set()  # callers add and remove a mark for each coming request
        self._lock = threading.Lock()  # guards the next two
        self._inbox: list[tuple[Callable[[_Caller], None], _Caller]] = []
        self._looping = False

    async def generate(
        self, group: SequenceGroup, on_token: Callable[[SampledToken], None] | None = None
    ) -> Output:
        """Runs a group to its end. `on_token` is called on the engine's thread."""
        self._post(self._add, caller := _Caller(group, on_token))
        try:
            return await caller.future
        except asyncio.CancelledError:
            self._post(self._abort, caller)
            raise

    def clear_caches(self) -> None:
        """Waits until the core is idle, then forgets every prefix, tile and output."""
        self._thread.submit(self._forget).result()

    def load(self) -> dict[str, int]:
        """Does not wait for the core, so the figures may be a step apart."""
        queue = self._queue
        return {"waiting_requests": len(queue.waiting), "running_requests": len(queue.running)}

    @abstractmethod
    def _step(self) -> None:
        """Advances some groups, with `_accept` and `_end`."""

    def _forget(self) -> None:
        self._outputs.clear()

    def _post(self, action: Callable[[_Caller], None], caller: _Caller) -> None:
        with self._lock:
            self._inbox.append((action, caller))
            if not self._looping:
                self._thread.submit(self._loop)
                self._looping = True

    def _loop(self) -> None:
        while True:
            self._await_follow_ups()
            with self._lock:
                if not (self._inbox or self._callers or self._in_flight):
                    self._looping = False
                    return
            self._read_inbox()
            try:
                self._step()
            except Exception as error:  # out of memory, say: nobody may be left waiting
                self._fail_step(error)
            # Otherwise the callers' turn comes while the device is busy with the next step.
            if not self._queue.running or not self._queue.grace_steps:
                self._deliver(self.counters.steps)

    def _read_inbox(self) -> None:
        with self._lock:
            inbox, self._inbox = self._inbox, []
        for action, caller in inbox:
            try:
                action(caller)
            except Exception as error:
                self._replies.append((caller.future, error))

    def _add(self, caller: _Caller) -> None:
        key = caller.group.key
        self.counters.requests += 1
        if earlier := self._outputs.get(key) or self._groups.get(key):
            self.counters.repeated_requests += 1
            if caller.on_token:
                for token in earlier.tokens:
                    caller.on_token(token)
        if isinstance(earlier, Output):
            self._replies.append((caller.future, earlier))
        elif earlier:
            self._callers[earlier].append(caller)
        else:
            self._groups[key], self._callers[caller.group] = caller.group, [caller]
            self._queue.add(caller.group)

    def _abort(self, caller: _Caller) -> None:
        group = self._groups.get(caller.group.key)
        if group and caller in self._callers[group]:
            self._callers[group].remove(caller)
            if not self._callers[group]:
                del self._callers[group], self._groups[group.key]
                self._queue.remove(group)

    def _accept(
        self, group: SequenceGroup, tokens: list[SampledToken | BaseException], draft: list[int]
    ) -> Output | BaseException | None:
        """Appends tokens for as long as the draft guessed them. Gives the outcome if it ends."""
        for token, guess in itertools.zip_longest(tokens, draft):
            if isinstance(token, BaseException):
                return token
            if group.grammar and (fault := group.grammar.fault):
                return fault
            group.append(token)
            self.counters.generated_tokens += 1
            for caller in self._callers[group]:
                if caller.on_token:
                    caller.on_token(token)
            if finish := self._finish_reason(group):
                return Output(group.tokens, finish)
            if token.id != guess:
                break
        return None

    def _finish_reason(self, group: SequenceGroup) -> Finish | None:
        if not group.sampling.ignore_eos:
            if group.tokens[-1].id in self._family.end_ids:
                return "stop"
            for stop in group.sampling.stop:
                last = group.tokens[-len(stop.encode()) - 1 :]  # a token holds a byte at the least
                text = self._family.codec.decode([token.id for token in last])
                if stop in text and stop in self._answer_so_far(group):
                    return "stop"
        return None if group.remaining else "length"

    def _answer_so_far(self, group: SequenceGroup) -> str:
        text = self._family.codec.decode([token.id for token in group.tokens])
        return thinking.split(group.opening + text)[1]

    def _end(self, group: SequenceGroup, outcome: Output | BaseException) -> None:
        self._queue.remove(group)
        del self._groups[group.key]
        if isinstance(outcome, Output) and not group.has_state:
            self._outputs[group.key] = outcome
            if len(self._outputs) > _CACHED_OUTPUTS:
                self._outputs.popitem(last=False)
        self._replies.extend((caller.future, outcome) for caller in self._callers.pop(group))

    def _fail_step(self, error: Exception) -> None:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            # A lost GPU would otherwise fail row after row, faster than others answer them.
            error = VolcanoError(f"the engine keeps failing. {type(error).__name__}: {error}")
        launched = [g for step, _ in self._in_flight for g in step.to_sample if g in self._callers]
        self._in_flight.clear()
        for group in dict.fromkeys([*self._queue.reset(), *launched] or self._callers):
            self._end(group, error)

    def _deliver(self, step: int) -> None:
        """Wakes each event loop once, since every waking takes the GIL from the engine."""
        by_loop: dict[asyncio.AbstractEventLoop, list[_Reply]] = defaultdict(list)
        for reply in self._replies:
            by_loop[reply[0].get_loop()].append(reply)
        self._replies.clear()
        for loop, replies in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, replies, followed_up := threading.Event())
                self._delivered.append((step, followed_up))

    def _await_follow_ups(self) -> None:
        """Lets answered callers make their next requests, before those prefixes are evicted."""
        due = self.counters.steps - self._queue.grace_steps
        deadline = time.monotonic() + _FOLLOW_UP_SECONDS
        while self._delivered and self._delivered[0][0] <= due:
            self._delivered.popleft()[1].wait(deadline - time.monotonic())


def _resolve(replies: list[_Reply], followed_up: threading.Event) -> None:
    """Runs in the callers' event loop. Sets `followed_up` once they have had their turn."""
    for future, outcome in replies:
        if future.cancelled():
            continue
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
    # After the callers' turn, and the first of any tasks that they start.
    soon = asyncio.get_running_loop().call_soon
    soon(soon, soon, followed_up.set)
