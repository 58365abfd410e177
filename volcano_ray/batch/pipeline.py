"""Sends a run's samples through Ray Data, and yields the reports as they finish."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from volcano_ray.batch.pool import Pool
from volcano_ray.batch.worker import Report, RunWorker, packed, unpacked
from volcano_ray.errors import VolcanoError
from volcano_ray.sample import Sample

if TYPE_CHECKING:
    from ray.data import Dataset

_HELD_BYTES = 64 * 2**20  # of blocks in the driver's own memory, before they go to Ray's store
_SECONDS_BETWEEN_YIELDS = 1.0  # so that a fast run does not write a part for every block


def stream_reports(blocks: Iterable[dict[int, Sample]], pool: Pool) -> Iterator[list[Report]]:
    """Yields what has finished since the last time. What finished before a fault comes first."""
    _configure()
    answered = pool.map(_dataset(blocks), RunWorker)
    arrivals: queue.SimpleQueue[Report | BaseException | None] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(answered, arrivals), daemon=True).start()
    not_before = 0.0
    while True:
        reports, arrival = [], arrivals.get()
        while isinstance(arrival, Report):
            reports.append(arrival)
            for warning in arrival.warnings:
                logging.getLogger(__name__).warning(warning)
            try:
                arrival = arrivals.get(timeout=max(0.0, not_before - time.monotonic()))
            except queue.Empty:
                break
        if reports:
            yield reports
        not_before = time.monotonic() + _SECONDS_BETWEEN_YIELDS
        if isinstance(arrival, BaseException):
            raise arrival
        if arrival is None:
            return


def _receive(answered: Dataset, arrivals: queue.SimpleQueue[Report | BaseException | None]) -> None:
    try:
        for table in answered.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for arrival in unpacked(table):
                arrivals.put(arrival)
    except BaseException as error:
        arrivals.put(VolcanoError(f"Ray stopped the run. {type(error).__name__}: {error}"))
    arrivals.put(None)


def _dataset(blocks: Iterable[dict[int, Sample]]) -> Dataset:
    import ray.data

    parts: list[Dataset] = []
    tables: list[pa.Table] = []
    held = 0
    for block in blocks:
        if held > _HELD_BYTES:
            parts.append(ray.data.from_arrow(tables))
            tables, held = [], 0
        tables.append(packed(block))
        held += tables[-1].nbytes
    first, *rest = *parts, ray.data.from_arrow(tables)
    return first.union(*rest) if rest else first


def _configure() -> None:
    from ray.data import DataContext

    context = DataContext.get_current()
    context.enable_progress_bars = False  # they count blocks; ours counts questions
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
