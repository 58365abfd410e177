"""The engine's loop: takes orders, steps the model, and hands out the tokens.

Only `submit` and `cancel` may be called from other threads.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

from volcano_ray.core.chat import Finish
from volcano_ray.core.errors import SampleError, VolcanoError
from volcano_ray.engine.layers.sampler import ReadPicks
from volcano_ray.engine.model_runner import Runner
from volcano_ray.engine.scheduling.job import Job, Pick, Rank
from volcano_ray.engine.scheduling.scheduler import Limits, Scheduler, Step
from volcano_ray.engine.submissions import Ending, Order, Result, Work, deliver
from volcano_ray.models.families.base import Family

_REMEMBERED_RESULTS = 1024
_FOLLOW_UP_SECONDS = 0.25
_MOST_FAILURES_IN_A_ROW = 3


class Core:
    def __init__(self, family: Family, runner: Runner, limits: Limits, thread: Executor) -> None:
        self.runner, self.counters = runner, runner.counters
        self.scheduler = Scheduler(runner.capacity, limits, self.counters)
        self._family, self._thread = family, thread
        self._jobs: dict[Work, Job] = {}
        self._orders: dict[Job, list[Order]] = {}
        self._results: OrderedDict[Work, Result] = OrderedDict()
        self._answered: deque[tuple[int, threading.Event]] = deque()  # with the step of each
        self._ended: list[Ending] = []  # not yet delivered
        self._unread: deque[tuple[Step, ReadPicks]] = deque()  # launched steps: at most two
        self._failures_in_a_row = 0
        self._serials = itertools.count()
        self._lock = threading.Lock()  # guards the next two
        self._inbox: list[tuple[Callable[[Order], None], Order]] = []
        self._looping = False

    def submit(self, order: Order) -> None:
        self._post(self._start, order)

    def cancel(self, order: Order) -> None:
        self._post(self._withdraw, order)

    def forget(self) -> None:
        """Empties every cache of an idle engine."""
        self.scheduler.reset()
        self.runner.tiles.clear()
        self._results.clear()

    def _post(self, action: Callable[[Order], None], order: Order) -> None:
        with self._lock:
            self._inbox.append((action, order))
            if not self._looping:
                self._thread.submit(self._loop)
                self._looping = True

    def _loop(self) -> None:
        while True:
            self._await_follow_ups()
            with self._lock:
                inbox, self._inbox = self._inbox, []
                if not (inbox or self.scheduler.busy or self._unread):
                    self._looping = False
                    return
            for action, order in inbox:
                try:
                    action(order)
                except Exception as error:
                    self._ended.append((order, error))
            try:
                self._step()
            except Exception as error:  # out of memory, say: nobody may be left waiting
                self._fail_step(error)
            # Otherwise the callers' turn comes while the device is busy with the next step.
            if not self.scheduler.running or not self.scheduler.grace_steps:
                self._deliver(self.counters.steps)

    def _deliver(self, step: int) -> None:
        ended, self._ended = self._ended, []
        self._answered.extend((step, event) for event in deliver(ended))

    def _fail_step(self, error: Exception) -> None:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            # A lost GPU would otherwise fail row after row, faster than others answer them.
            error = VolcanoError(f"the engine keeps failing. {type(error).__name__}: {error}")
        picking = [job for step, _ in self._unread for job in step.picking if job in self._orders]
        self._unread.clear()
        for job in dict.fromkeys([*self.scheduler.reset(), *picking] or self._orders):
            self._end(job, error)

    def _await_follow_ups(self) -> None:
        """Running far ahead of the callers would evict the prefixes of their next stages."""
        due = self.counters.steps - self.scheduler.grace_steps
        deadline = time.monotonic() + _FOLLOW_UP_SECONDS
        while self._answered and self._answered[0][0] <= due:
            self._answered.popleft()[1].wait(deadline - time.monotonic())

    def _start(self, order: Order) -> None:
        work = order.work
        self.counters.requests += 1
        if known := self._results.get(work):
            self.counters.repeated_requests += 1
            order.hear(known.picks)
            self._ended.append((order, known))
        elif job := self._jobs.get(work):
            self.counters.repeated_requests += 1
            order.hear(job.picks)
            self._orders[job].append(order)
        else:
            rank = Rank(-work.priority, order.asked_at, next(self._serials))
            self._jobs[work] = job = Job(
                order.prompts, work.sampling, work.blend, rank, work.scored
            )
            self._orders[job] = [order]
            self.scheduler.add(job)

    def _withdraw(self, order: Order) -> None:
        job = self._jobs.get(order.work)
        if job and order in self._orders[job]:
            self._orders[job].remove(order)
            if not self._orders[job]:
                del self._orders[job], self._jobs[order.work]
                self.scheduler.remove(job)

    def _step(self) -> None:
        step = self.scheduler.schedule()
        for job in step.too_large:
            self._end(job, self._too_large(job))
        if step.chunks:
            deliver = partial(self._deliver, self.counters.steps)
            self._unread.append((step, self.runner.launch(step, deliver)))
        if self._unread and self._unread[0][0] is not step:
            self._read_oldest()
        if step.chunks and not self.scheduler.look_past(step):
            self._read_oldest()

    def _read_oldest(self) -> None:
        step, read = self._unread[0]
        picks = iter(read())
        self._failures_in_a_row = 0
        for job in step.picking:
            draft = job.contexts[0].draft
            its_picks = list(itertools.islice(picks, 1 + len(draft)))
            if job not in self._orders:  # it stopped or was cancelled after the step was launched
                continue
            outcome = self._take(job, its_picks, draft)
            if draft:
                self.scheduler.end_draft(job)
            if outcome:
                self._end(job, outcome)
        self._unread.popleft()

    def _take(
        self, job: Job, picks: list[Pick | Exception], draft: list[int]
    ) -> Result | Exception | None:
        """A pick that follows a guess holds only if the pick before it was that guess."""
        for pick, guess in itertools.zip_longest(picks, draft):
            if isinstance(pick, Exception):
                return pick
            job.append(pick)
            self.counters.generated_tokens += 1
            for order in self._orders[job]:
                if order.on_pick:
                    order.on_pick(pick)
            if finish := self._finish(job):
                return Result(job.picks, finish)
            if pick.id != guess:
                break
        return None

    def _finish(self, job: Job) -> Finish | None:
        if not job.sampling.ignore_eos:
            if job.picks[-1].id == self._family.end_id:
                return "stop"
            for stop in job.sampling.stop:
                last = job.picks[-len(stop.encode()) - 1 :]  # a token holds a byte at the least
                text = self._family.codec.decode([pick.id for pick in last])
                if stop in (text.lstrip() if len(last) == len(job.picks) else text):
                    return "stop"
        return None if job.remaining else "length"

    def _end(self, job: Job, outcome: Result | BaseException) -> None:
        self.scheduler.remove(job)
        orders = self._orders.pop(job)
        del self._jobs[orders[0].work]
        if isinstance(outcome, Result):
            self._results[orders[0].work] = outcome
            if len(self._results) > _REMEMBERED_RESULTS:
                self._results.popitem(last=False)
        self._ended.extend((order, outcome) for order in orders)

    def _too_large(self, job: Job) -> SampleError:
        return SampleError(
            f"the request needs {job.unfilled:,} tokens of KV memory and the pool holds "
            f"{self.runner.capacity:,}: raise --kv-memory"
        )
