"""Sends a run's samples through Ray Data, and yields the reports as they finish."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from volcano_ray.batch.nodes import SharedPaths
from volcano_ray.batch.packed import dataset_of, values_of
from volcano_ray.batch.pool import Pool
from volcano_ray.batch.worker import Report, RunWorker
from volcano_ray.errors import VolcanoError
from volcano_ray.sample import Sample

if TYPE_CHECKING:
    from ray.data import Dataset

_SECONDS_BETWEEN_YIELDS = 1.0  # so that a fast run does not write a part for every block


def stream_reports(
    blocks: Iterable[dict[int, Sample]], pool: Pool, paths: SharedPaths
) -> Iterator[list[Report]]:
    """Yields what has finished since the last time. What finished before a fault comes first."""
    answered = pool.map(dataset_of(blocks), RunWorker, paths)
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
        for arrival in values_of(answered):
            arrivals.put(arrival)
    except VolcanoError as error:
        arrivals.put(error)
    except BaseException as error:
        arrivals.put(VolcanoError(f"Ray stopped the run. {type(error).__name__}: {error}"))
    arrivals.put(None)
