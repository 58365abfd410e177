"""Sends a run's blocks through Ray Data, and yields the replicas' reports."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from volcano_ray.batch.blocks import Block, Reader
from volcano_ray.batch.saving import Destination, Report
from volcano_ray.batch.worker import RunWorker
from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.runtime.grouping import evenly_mixed
from volcano_ray.runtime.ledger import Ledger
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.packed import dataset_of, stream_of, values_of
from volcano_ray.runtime.pool import Pool

if TYPE_CHECKING:
    from ray.data import Dataset

_MOST_BYTES_FROM_THE_DRIVER = 32 * 2**20  # of embedded images; fewer are not worth a process
_ROWS_AHEAD = 4096  # for each replica: enough to last while the next chunk is read
_ALLOWANCE = "rows allowed"


class BadInput(InputError):
    """A fault in a later chunk of the input. The chunks before it have been answered."""


class _Unreadable(NamedTuple):
    error: VolcanoError


def stream_reports(
    reader: Reader, pool: Pool, method: MethodSettings, paths: SharedPaths, destination: Destination
) -> Iterator[Report]:
    ledger, allowed, finished = Ledger(), _ROWS_AHEAD, 0
    if reader.whole and reader.whole.embedded_bytes <= _MOST_BYTES_FROM_THE_DRIVER:
        blocks, pool = _at_once(reader, pool)
    else:
        ledger[_ALLOWANCE] = allowed
        blocks = stream_of(partial(_paced, reader, pool, ledger))
    replicas: set[str] = set()
    fault = None
    for arrival in _arrivals(
        pool.map(blocks, RunWorker, method, paths, destination, ledger=ledger)
    ):
        if isinstance(arrival, _Unreadable):
            fault = arrival.error
            continue
        yield arrival
        finished += arrival.rows
        replicas.add(arrival.replica)
        ahead = max(_ROWS_AHEAD, 2 * pool.rows_at_once) * (len(replicas) + 1)
        if finished + ahead > allowed + _ROWS_AHEAD // 8:
            ledger[_ALLOWANCE] = allowed = finished + ahead
    if fault:
        raise BadInput(str(fault)) if isinstance(fault, InputError) else fault


def _at_once(reader: Reader, pool: Pool) -> tuple[Dataset, Pool]:
    """Makes a Dataset of all of a small input's blocks, and a pool that shares them evenly.

    No replica may have room for more than its share of them, or the first to be up takes all.
    """
    blocks = list(reader.blocks(pool.block_size))
    if len(blocks) <= pool.least * pool.blocks_at_once and pool.least > 1:
        blocks = evenly_mixed(blocks, lambda block: len(block.samples))
        pool = replace(pool, blocks_at_once=ceil(len(blocks) / pool.least))
    return dataset_of(blocks), pool


def _paced(reader: Reader, pool: Pool, ledger: Ledger) -> Iterator[Block | _Unreadable]:
    """Yields blocks no faster than the driver allows.

    Ray would let it read gigabytes ahead, and small blocks wait in the driver's memory.
    """
    sent = allowed = 0
    try:
        for block in reader.blocks(pool.block_size):
            while sent >= allowed and sent >= (allowed := ledger[_ALLOWANCE]):
                time.sleep(0.1)
            yield block
            sent += len(block.samples)
    except VolcanoError as error:
        yield _Unreadable(error)


def _arrivals(answered: Dataset) -> Iterator[Report | _Unreadable]:
    try:
        yield from values_of(answered)
    except VolcanoError:
        raise
    except Exception as error:
        raise VolcanoError(f"Ray stopped the run. {type(error).__name__}: {error}") from error
