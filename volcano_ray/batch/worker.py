"""The Ray Data actors. Each holds one replica, whose engine all its blocks share."""

from __future__ import annotations

import asyncio
import logging
import pickle
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, replace
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

import pyarrow as pa

from volcano_ray.batch.keys import Keys
from volcano_ray.errors import VolcanoError
from volcano_ray.replica import Replica
from volcano_ray.run_folder import outcome_columns
from volcano_ray.sample import Outcome, Sample
from volcano_ray.settings import MethodSettings, ModelSettings


def packed(value: object) -> pa.Table:
    """One row, so that Ray never splits an image's questions between blocks."""
    return pa.table({"packed": pa.array([pickle.dumps(value)], pa.large_binary())})


def unpacked(table: pa.Table) -> list[Any]:
    return [pickle.loads(each) for each in table["packed"].to_pylist()]


def _load(model: ModelSettings, keys: Keys) -> Replica:
    keys.install()
    if model.threads:
        import psutil

        # Ray counts hyperthreads, and torch is slower with more threads than cores.
        model = replace(model, threads=min(model.threads, psutil.cpu_count(logical=False) or 1))
    return Replica(**asdict(model))


class DatasetWorker:
    """Takes packed (samples, their rows), and gives the rows with their answers."""

    def __init__(self, model: ModelSettings, method: MethodSettings, keys: Keys) -> None:
        self._replica, self._method = _load(model, keys), method

    async def __call__(self, block: pa.Table) -> AsyncIterator[pa.Table]:
        for table in await asyncio.gather(*(self._answer(*each) for each in unpacked(block))):
            yield table

    async def _answer(self, samples: list[Sample], rows: pa.Table) -> pa.Table:
        outcomes = await self._replica.answer_samples(samples, self._method)
        for name, column in outcome_columns(outcomes).items():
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
    """Takes packed {row: sample}. Gives a packed Report, or the error that should stop the run.

    Raised here, that error would reach the user inside pages of Ray's tracebacks.
    """

    def __init__(self, model: ModelSettings, method: MethodSettings, keys: Keys) -> None:
        self._method, self._name = method, uuid.uuid4().hex
        self._started: float | None = None
        self._log: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("volcano_ray").addHandler(QueueHandler(self._log))
        self._replica: Replica | VolcanoError
        try:
            self._replica = _load(model, keys)
        except VolcanoError as error:
            self._replica = error

    async def __call__(self, block: pa.Table) -> AsyncIterator[pa.Table]:
        for samples in unpacked(block):
            try:
                yield packed(await self._report(samples))
            except VolcanoError as error:
                yield packed(error)

    async def _report(self, samples: dict[int, Sample]) -> Report:
        if isinstance(self._replica, VolcanoError):
            raise self._replica
        self._started = self._started or time.monotonic()
        outcomes = await self._replica.answer_samples(list(samples.values()), self._method)
        return Report(
            outcomes=dict(zip(samples, outcomes, strict=True)),
            replica=self._name,
            settings=self._replica.settings,
            counters=self._replica.counters(),
            busy_seconds=time.monotonic() - self._started,
            warnings=[self._log.get().getMessage() for _ in range(self._log.qsize())],
        )
