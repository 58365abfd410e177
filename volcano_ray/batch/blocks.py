"""Reads what a run has left to do, a chunk at a time, and cuts it into blocks for the replicas."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

from volcano_ray.core.sample import Sample
from volcano_ray.data.chunks import Chunk, Position, Source
from volcano_ray.runs.repeats import UsedIds
from volcano_ray.runs.resume import Backlog, Offsets
from volcano_ray.runtime.grouping import BlockSize, group


class Label(NamedTuple):
    """Identifies a block and its chunk. It comes back in the block's report."""

    number: int
    chunk: int  # the number of its first row
    siblings: int  # the blocks that were cut from the chunk together
    is_retry: bool  # its rows failed in an earlier invocation
    total: int  # the input's rows, as far as is known


class Block(NamedTuple):
    label: Label
    samples: dict[int, Sample]  # by row of the input, with only what a replica needs


@dataclass(frozen=True)
class Reader:
    source: Source
    backlog: Backlog
    whole: Chunk | None  # the input, if it is of one chunk

    def blocks(self, size: BlockSize) -> Iterator[Block]:
        """Yields the blocks that are left to answer.

        The same each time: Ray begins again if the process that reads is lost.
        """
        numbers = count()
        for chunk, offsets, is_retry in self._work():
            first = chunk.start.row
            groups = list(group({at: chunk.samples[at] for at in offsets}, size))
            for rows in groups:
                label = Label(next(numbers), first, len(groups), is_retry, chunk.total)
                yield Block(label, {first + at: self._to_ask(chunk, at) for at in rows})

    def _work(self) -> Iterator[tuple[Chunk, Iterable[int], bool]]:
        """Yields each chunk with the rows to do, and whether they are retries.

        Rows that have failed come last, so that they hold up no others.
        """
        index, cursor = deepcopy(self.backlog.index), _Cursor(self.source, self.whole)

        def again(offsets: Offsets, is_retry: bool) -> Iterator[tuple[Chunk, list[int], bool]]:
            for number, some in offsets.items():
                chunk = cursor.chunk_at(index.spans[number].start)
                total = chunk.total if index.end else index.rows
                yield replace(chunk, total=total), some.tolist(), is_retry

        yield from again(self.backlog.untried, False)
        if index.end:
            used = UsedIds(index)
            while index.end:
                used.add(chunk := cursor.chunk_at(index.end))
                index.record(chunk)
                yield chunk, range(len(chunk.samples)), False
        yield from again(self.backlog.failed, True)

    def _to_ask(self, chunk: Chunk, at: int) -> Sample:
        locate = partial(chunk.locate, root=self.source.roots[chunk.files[at]])
        return replace(chunk.samples[at].with_images(locate), columns={})


class _Cursor:
    """Reads chunks by position, without opening the file again for consecutive ones."""

    def __init__(self, source: Source, whole: Chunk | None) -> None:
        self._source, self._whole = source, whole
        self._chunks: Iterator[Chunk] = iter(())
        self._next: Position | None = None

    def chunk_at(self, start: Position) -> Chunk:
        if self._whole:
            return self._whole
        if start != self._next:
            self._chunks = self._source.chunks(start)
        chunk = next(self._chunks)
        self._next = chunk.end
        return chunk
