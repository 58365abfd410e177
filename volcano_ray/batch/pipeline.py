"""Sends a run's samples through Ray Data, and yields the reports as they finish."""

import logging
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from volcano_ray.batch import grouping
from volcano_ray.batch.pool import Pool
from volcano_ray.batch.shelf import Shelf
from volcano_ray.batch.worker import Report, RunWorker
from volcano_ray.errors import VolcanoError
from volcano_ray.inputs.questions import Questions
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.packed import dataset_of, values_of
from volcano_ray.sample import Sample

if TYPE_CHECKING:
    from ray.data import Dataset

_MOST_BYTES_IN_BLOCKS = 16 * 2**20  # of embedded images; fewer are not worth another process
_SECONDS_BETWEEN_YIELDS = 1.0  # so that a fast run does not write a part for every block


def stream_reports(
    samples: Mapping[int, Sample], questions: Questions, pool: Pool
) -> Iterator[list[Report]]:
    """Yields what has finished since the last time. What finished before a fault comes first."""
    paths = SharedPaths.among(pool.model, questions.paths())
    address, shelf = questions.locate, None
    if questions.spool and questions.spool.mentioned_bytes > _MOST_BYTES_IN_BLOCKS:
        address, shelf = questions.address, Shelf(questions.spool.folder)
    blocks = dataset_of(grouping.blocks(samples, address, pool.block_rows))
    answered = pool.sized_for(len(samples)).map(blocks, RunWorker, paths, shelf)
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
