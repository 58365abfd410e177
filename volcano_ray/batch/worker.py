"""The Ray Data actors. Each holds one replica, whose engine all its blocks share."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from logging.handlers import QueueHandler
from queue import SimpleQueue

import pyarrow as pa

from volcano_ray.batch.served import ServedReplica
from volcano_ray.batch.shelf import Shelf
from volcano_ray.errors import VolcanoError
from volcano_ray.replica import Replica, load_for_good
from volcano_ray.runs.folder import outcome_columns
from volcano_ray.runtime.crashes import CrashGuard
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.packed import packed, unpacked
from volcano_ray.sample import Outcome, Sample
from volcano_ray.settings import MethodSettings, ModelSettings


def physical_threads(threads: int) -> int:
    """Ray counts hyperthreads, and torch is slower with more threads than cores."""
    import psutil

    return min(threads, psutil.cpu_count(logical=False) or 1)


def load_replica(model: ModelSettings, keys: Keys) -> Replica:
    keys.install()
    threads = model.threads and physical_threads(model.threads)
    return load_for_good(replace(model, threads=threads))


@dataclass(frozen=True, kw_only=True)
class Orders:
    model: ModelSettings
    method: MethodSettings
    keys: Keys
    paths: SharedPaths
    shelf: Shelf | None
    served: str | None  # the name of the `serve` whose replicas answer
    job: str = field(default_factory=lambda: f"volcano-ray-{uuid.uuid4().hex}")


class _Guarded:
    """A replica, with the rows that kill it kept apart."""

    def __init__(self, orders: Orders) -> None:
        import ray

        self._guard, self._method = CrashGuard(orders.job), orders.method
        self._shelf = orders.shelf
        self.replica: Replica | ServedReplica
        if orders.served:
            self.replica = ServedReplica(orders.served, orders.model, orders.paths)
            return
        orders.paths.check_here()
        with self._guard.loading(str(ray.get_runtime_context().get_actor_id())):
            self.replica = load_replica(orders.model, orders.keys)

    async def answer(self, block: pa.Scalar, samples: Sequence[Sample]) -> list[Outcome]:
        if self._shelf:
            samples = await self._shelf.with_contents(samples)
        answering = partial(self.replica.answer_samples, settings=self._method)
        return await self._guard.answer(block.as_py(), samples, answering)


class DatasetWorker(_Guarded):
    """Takes packed (samples, their rows), and gives the rows with their answers."""

    async def __call__(self, block: pa.Table) -> AsyncIterator[pa.Table]:
        units = zip(block["packed"], unpacked(block), strict=True)
        for table in await asyncio.gather(*(self._answer(raw, *unit) for raw, unit in units)):
            yield table

    async def _answer(self, raw: pa.Scalar, samples: list[Sample], rows: pa.Table) -> pa.Table:
        for name, column in outcome_columns(await self.answer(raw, samples)).items():
            rows = rows.append_column(name, column)
        return rows


@dataclass(frozen=True, kw_only=True)
class Report:
    outcomes: dict[int, Outcome]  # by row of the input
    replica: str
    settings: ModelSettings  # with the dtype that this replica chose
    counters: dict[str, int]  # since it was loaded
    busy_seconds: float  # since its first block
    warnings: list[str]  # logged since its last report


class RunWorker:
    """Takes packed {row: sample}. Gives a packed Report, or the error that should stop the run."""

    def __init__(self, orders: Orders) -> None:
        self._name = uuid.uuid4().hex
        self._started: float | None = None
        self._log: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("volcano_ray").addHandler(QueueHandler(self._log))
        self._guarded: _Guarded | VolcanoError
        try:
            self._guarded = _Guarded(orders)
        except VolcanoError as error:
            self._guarded = error

    async def __call__(self, block: pa.Table) -> AsyncIterator[pa.Table]:
        for raw, samples in zip(block["packed"], unpacked(block), strict=True):
            try:
                yield packed(await self._report(raw, samples))
            except VolcanoError as error:
                yield packed(error)

    async def _report(self, raw: pa.Scalar, samples: dict[int, Sample]) -> Report:
        if isinstance(self._guarded, VolcanoError):
            raise self._guarded
        self._started = self._started or time.monotonic()
        outcomes = await self._guarded.answer(raw, list(samples.values()))
        return Report(
            outcomes=dict(zip(samples, outcomes, strict=True)),
            replica=self._name,
            settings=self._guarded.replica.settings,
            counters=self._guarded.replica.counters(),
            busy_seconds=time.monotonic() - self._started,
            warnings=[self._log.get().getMessage() for _ in range(self._log.qsize())],
        )
