"""Python values as blocks of a Ray Dataset: one row each, so that Ray never splits one."""

import logging
import pickle
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from volcano_ray.core.errors import VolcanoError
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import this_node
from volcano_ray.runtime.ray_internals import block_statistics_limiter, executor_pacer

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


def stream_of(make: Callable[[], Iterable[object]]) -> Dataset:
    """A Dataset of the values that `make` yields.

    `make` runs in a worker on this node, with the driver's keys, and yields as it goes.
    If that worker is lost, Ray calls it again and skips as many values as it had taken.
    """
    from ray.data import ActorPoolStrategy

    stream = dataset_of([None]).map_batches(
        _Stream,
        batch_size=None,
        batch_format="pyarrow",
        fn_constructor_args=(make, Keys()),
        compute=ActorPoolStrategy(size=1),  # a task would be fused with the next stage
        num_cpus=0,
        label_selector=this_node(),
    )
    stream.context.target_max_block_size = 1  # or Ray would gather 128 MB of values first
    return stream


class _Stream:
    def __init__(self, make: Callable[[], Iterable[object]], keys: Keys) -> None:
        keys.install()
        self._make = make

    def __call__(self, _: pa.Table) -> Iterator[pa.Table]:
        yield from map(packed, self._make())


class PackedWorker(ABC):
    """A Ray Data actor that maps packed values. A VolcanoError is packed in place of a result."""

    def __init__(self, *arguments: Any) -> None:
        self._fault: VolcanoError | None = None
        try:
            self.start(*arguments)
        except VolcanoError as error:
            self._fault = error

    start: Callable[..., None]  # takes the actor's arguments

    @abstractmethod
    async def handle(self, value: Any, pickled: bytes) -> object: ...

    async def __call__(self, table: pa.Table) -> AsyncIterator[pa.Table]:
        for pickled in table["packed"].to_pylist():
            try:
                yield packed(self._fault or await self.handle(pickle.loads(pickled), pickled))
            except VolcanoError as error:
                yield packed(error)


def forget_old_blocks(dataset: Dataset) -> None:
    _add_callback(dataset, block_statistics_limiter())


def rest_while_ahead(dataset: Dataset) -> None:
    """For a slow reader, whose process would otherwise lose a core and the GIL to Ray's thread."""
    _add_callback(dataset, executor_pacer())


def _add_callback(dataset: Dataset, callback: type[Any]) -> None:
    known = dataset.context.custom_execution_callback_classes
    dataset.context.custom_execution_callback_classes = [*known, callback]


def values_of(dataset: Dataset) -> Iterator[Any]:
    """Yields a Dataset's packed values.

    Raises the errors that workers packed, which Ray would have wrapped in tracebacks.
    """
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for value in unpacked(table):
            if isinstance(value, VolcanoError):
                raise value
            yield value
