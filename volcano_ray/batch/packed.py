"""Python values as blocks of a Ray Dataset: one row each, so that Ray never splits one."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from volcano_ray.errors import VolcanoError

if TYPE_CHECKING:
    from ray.data import Dataset

_HELD_BYTES = 64 * 2**20  # of blocks in the caller's own memory, before they go to Ray's store


def packed(value: object) -> pa.Table:
    return pa.table({"packed": pa.array([pickle.dumps(value)], pa.large_binary())})


def unpacked(table: pa.Table) -> list[Any]:
    return [pickle.loads(each) for each in table["packed"].to_pylist()]


def dataset_of(values: Iterable[object]) -> Dataset:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False  # they count blocks, and ours count rows
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    parts: list[Dataset] = []
    tables: list[pa.Table] = []
    held = 0
    for value in values:
        if held > _HELD_BYTES:
            parts.append(ray.data.from_blocks(tables))
            tables, held = [], 0
        tables.append(packed(value))
        held += tables[-1].nbytes
    first, *rest = *parts, ray.data.from_blocks(tables)
    return first.union(*rest) if rest else first


def values_of(dataset: Dataset) -> Iterator[Any]:
    """Raises the errors that workers packed, which Ray would have wrapped in tracebacks."""
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for value in unpacked(table):
            if isinstance(value, VolcanoError):
                raise value
            yield value
