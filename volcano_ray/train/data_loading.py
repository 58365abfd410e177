"""Ray Data's two passes over the records: to measure them, and to pack each step's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from volcano_ray.core.errors import SampleError, VolcanoError, untrainable
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import ModelSettings
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import SharedPaths, this_node
from volcano_ray.runtime.packed import dataset_of, packed, rest_while_ahead, unpacked, values_of

if TYPE_CHECKING:
    from volcano_ray.models.families.base import Family
    from volcano_ray.train.packing import Pack, Tokeniser

_BLOCKS_WORTH_AN_ACTOR = 16
_MOST_MEASURING = 64
_PACKERS = {"cpu": 1, "cuda": 2}  # for each worker
_BYTES_AHEAD = 2**30


class RecordStats(NamedTuple):
    tokens: int = 0
    image_tokens: int = 0
    is_shortened: bool = False
    dropped: str | None = None  # why it cannot be trained on
    error: str | None = None
    answer_tokens: int = 0


@dataclass(frozen=True)
class DataLoader:
    """Tokenises records and reads their images, on a pool of actors."""

    model: ModelSettings
    keys: Keys
    paths: SharedPaths
    max_length: int

    def measure(self, blocks: Sequence[dict[int, Sample]]) -> Iterator[dict[int, RecordStats]]:
        most = max(1, min(len(blocks) // _BLOCKS_WORTH_AN_ACTOR, _MOST_MEASURING))
        return self._map(blocks, self._measure, most, num_cpus=1)

    def packs(self, batches: Sequence[list[Sample]], limit: int) -> Iterator[list[Pack]]:
        """Each batch's packs, in order. Made on this node, with no CPU booked: none may be free."""
        from ray.data import DataContext, ExecutionResources

        options = DataContext.get_current().execution_options
        options.preserve_order = True
        options.resource_limits = ExecutionResources.for_limits(object_store_memory=_BYTES_AHEAD)
        pack, most = partial(self._pack, limit=limit), _PACKERS[self.model.device]
        return self._map(batches, pack, most, num_cpus=0, label_selector=this_node())

    def _map(self, values: Sequence[Any], work: Any, most: int, **placing: Any) -> Iterator[Any]:
        """Maps on actors: Ray ends idle task workers, and each new one would import torch."""
        from ray.data import ActorPoolStrategy

        if values:
            mapped = dataset_of(values).map_batches(
                _Actor,
                batch_size=None,
                batch_format="pyarrow",
                fn_constructor_args=(self, work),
                compute=ActorPoolStrategy(min_size=1, max_size=most),
                **placing,
            )
            rest_while_ahead(mapped)
            yield from values_of(mapped)

    def _measure(self, records: dict[int, Sample]) -> dict[int, RecordStats]:
        tokenise = self._tokeniser()

        def measure(record: Sample) -> RecordStats:
            try:
                examples, is_shortened = tokenise(record)
            except SampleError as error:
                return RecordStats(dropped="unreadable image", error=str(error))
            if not examples:
                return RecordStats(dropped="too long" if is_shortened else "no answer")
            prompt, answer, _ = examples[-1]
            image_tokens = sum(tile.length for _, tile in prompt.tiles)
            answer_tokens = sum(len(example.answer) for example in examples)
            tokens = len(prompt.keys) + len(answer)
            return RecordStats(tokens, image_tokens, is_shortened, answer_tokens=answer_tokens)

        return {index: measure(record) for index, record in records.items()}

    def _pack(self, batch: list[Sample], limit: int) -> list[Pack]:
        """Not a closure: pickling one evaluates its annotations, and `Pack` is not imported."""
        from volcano_ray.train.packing import pack_records

        return list(pack_records(batch, self._tokeniser(), limit))

    def _tokeniser(self) -> Tokeniser:
        from volcano_ray.train.packing import Tokeniser

        return Tokeniser(family_for(self.model), self.max_length)


class _Actor:
    def __init__(self, loader: DataLoader, work: Any) -> None:
        loader.keys.install()
        self._paths, self._work = loader.paths, work

    def __call__(self, block: pa.Table) -> pa.Table:
        try:
            self._paths.check_here()
            return pa.concat_tables(packed(self._work(each)) for each in unpacked(block))
        except VolcanoError as error:
            return packed(error)


@lru_cache(maxsize=1)
def family_for(model: ModelSettings) -> Family:
    from volcano_ray.models.families import family_of, why_unknown
    from volcano_ray.models.loading.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(model)
    if unknown := why_unknown(checkpoint.config):
        raise untrainable(unknown)
    return family_of(checkpoint, model)
