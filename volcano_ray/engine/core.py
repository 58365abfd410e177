"""The engine core: each step is scheduled, launched and read, two at a time on a GPU."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

from volcano_ray.core.errors import SampleError
from volcano_ray.engine.callers import Core
from volcano_ray.engine.model_runner import ModelRunner
from volcano_ray.engine.scheduling.scheduler import Limits, Scheduler
from volcano_ray.models.families.base import Family


class EngineCore(Core):
    def __init__(
        self, family: Family, runner: ModelRunner, limits: Limits, thread: Executor
    ) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner.capacity, limits, runner.counters)
        super().__init__(family, self.scheduler, runner.counters, thread)

    async def when_idle(self, work: Callable[[ModelRunner], None]) -> None:
        """Runs other work on the model, on the engine's thread."""
        await asyncio.wrap_future(self._thread.submit(work, self.runner))

    def load(self) -> dict[str, int]:
        tree = self.scheduler.tree
        in_use = tree.capacity - tree.available
        return super().load() | {"kv_tokens_in_use": in_use, "kv_tokens": tree.capacity}

    def _forget(self) -> None:
        super()._forget()
        self.scheduler.reset()
        self.runner.tiles.clear()

    def _step(self) -> None:
        step = self.scheduler.schedule()
        for group in step.too_large:
            said = f"the request needs {group.uncomputed:,} tokens of KV memory and the pool holds"
            self._end(group, SampleError(f"{said} {self.runner.capacity:,}: raise --kv-memory"))
        if step.chunks:
            deliver = partial(self._deliver, self.counters.steps)
            self._in_flight.append((step, self.runner.launch(step, deliver)))
        if self._in_flight and self._in_flight[0][0] is not step:
            self._read_oldest_step()
        if step.chunks and not self.scheduler.plan_ahead(step):
            self._read_oldest_step()

    def _read_oldest_step(self) -> None:
        step, read = self._in_flight[0]
        sampled = iter(read())
        self._failures_in_a_row = 0
        for group in step.to_sample:
            draft = group.sequences[0].draft
            tokens = list(itertools.islice(sampled, 1 + len(draft)))
            if group not in self._callers:  # it ended or was cancelled after the step was launched
                continue
            outcome = self._accept(group, tokens, draft)
            if draft:
                self.scheduler.end_draft(group)
            if outcome is not None:
                self._end(group, outcome)
        self._in_flight.popleft()
