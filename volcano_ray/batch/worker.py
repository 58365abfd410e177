"""The Ray Data actors. Each holds one replica, whose engine all its blocks share."""

import asyncio
import pickle
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from volcano_ray.batch.blocks import Block
from volcano_ray.batch.saving import Destination, Saver
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.replica import Replica
from volcano_ray.runs.folder import outcome_columns
from volcano_ray.runtime.crashes import CrashGuard
from volcano_ray.runtime.packed import PackedWorker
from volcano_ray.runtime.replicas import WorkerConfig, load_replica
from volcano_ray.runtime.served import ServedReplica

_SECONDS_FOR_OTHERS_TO_BEGIN = 3
_LEAST_SECONDS_FOR_OTHERS_TO_LOAD = 30


class _Guarded:
    """Loads a replica, and answers through a CrashGuard."""

    def __init__(self, config: WorkerConfig) -> None:
        import ray

        self._guard, self._method = CrashGuard(config.ledger), config.method
        self.replica: Replica | ServedReplica
        if config.served:
            self.replica = ServedReplica(config.served, config.model, config.paths)
            return
        config.paths.check_here()
        actor = str(ray.get_runtime_context().get_actor_id())
        with _starting_together(config, actor), self._guard.loading(actor):
            self.replica = load_replica(config.model, config.keys, config.ledger)
        self.replica.name = actor  # the same after a restart

    async def answer(self, block: bytes, samples: Sequence[Sample]) -> list[Outcome]:
        answering = partial(self.replica.answer_samples, settings=self._method)
        return await self._guard.answer(block, samples, answering)


@contextmanager
def _starting_together(config: WorkerConfig, actor: str) -> Iterator[None]:
    """Waits, after loading, for the pool's other replicas.

    The first to load would take a small job whole, so it waits for those that are loading.
    It does not wait for a node to start, nor for longer than its own load took.
    """
    ledger, began = config.ledger, time.monotonic()
    ledger[f"begun/{actor}"] = 1
    try:
        yield
    finally:
        ledger[f"loaded/{actor}"] = 1
    loaded = time.monotonic()
    while (ready := ledger.count("loaded/")) < config.starting:
        patience = max(loaded - began, _LEAST_SECONDS_FOR_OTHERS_TO_LOAD)
        if ledger.count("begun/") == ready:
            patience = _SECONDS_FOR_OTHERS_TO_BEGIN
        if time.monotonic() > loaded + patience:
            return
        time.sleep(0.02)


class DatasetWorker(_Guarded):
    """For `batch.answer`. Takes packed samples with their rows, and adds the answers' columns."""

    async def __call__(self, table: pa.Table) -> AsyncIterator[pa.Table]:
        for rows in await asyncio.gather(*map(self._with_answers, table["packed"].to_pylist())):
            yield rows

    async def _with_answers(self, pickled: bytes) -> pa.Table:
        samples, rows = pickle.loads(pickled)
        for name, column in outcome_columns(await self.answer(pickled, samples)).items():
            rows = rows.append_column(name, column)
        return rows


class RunWorker(PackedWorker):
    """For a run. Answers a Block, saves its part, and gives a Report."""

    def start(self, config: WorkerConfig, destination: Destination) -> None:
        config.keys.install()
        self._saver, self._guarded = Saver(destination), _Guarded(config)

    async def handle(self, value: Any, pickled: bytes) -> object:
        if not isinstance(value, Block):  # the reader's word to the driver
            return value
        outcomes = self._guarded.answer(pickled, list(value.samples.values()))
        return await self._saver.report(value, self._guarded.replica, outcomes)
