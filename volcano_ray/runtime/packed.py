"""Python values as blocks of a Ray Dataset: one row each, so that Ray never splits one."""

import logging
import pickle
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from volcano_ray.errors import VolcanoError

if TYPE_CHECKING:
    from ray.data import Dataset

_PATIENCE_SECONDS = 12 * 3600  # a download or one block may outlast Ray's own half hour


def packed(value: object) -> pa.Table:
    return pa.table({"packed": pa.array([pickle.dumps(value)], pa.large_binary())})


def unpacked(table: pa.Table) -> list[Any]:
    return [pickle.loads(each) for each in table["packed"].to_pylist()]


def dataset_of(values: Iterable[object]) -> Dataset:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False  # they count blocks, and ours count rows
    context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = _PATIENCE_SECONDS
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    return ray.data.from_blocks([packed(value) for value in values])


def values_of(dataset: Dataset) -> Iterator[Any]:
    """Raises the errors that workers packed, which Ray would have wrapped in tracebacks."""
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for value in unpacked(table):
            if isinstance(value, VolcanoError):
                raise value
            yield value
