"""Finds an id that an earlier chunk has used, with eight bytes of memory for each row."""

import numpy as np

from volcano_ray.core.errors import InputError
from volcano_ray.data.chunks import Chunk
from volcano_ray.runs.index import Index, id_text


class UsedIds:
    def __init__(self, index: Index) -> None:
        self._index = index
        earlier = [_hashes(index.column(span, "id").to_pylist()) for span in index.spans]
        self._hashes = np.sort(np.concatenate(earlier))

    def add(self, chunk: Chunk) -> None:
        """Raises if the chunk repeats an id, and otherwise remembers its ids.

        Before it is recorded, so that the run resumes however the repeat is mended.
        """
        ids = list(map(id_text, chunk.samples))
        order = np.argsort(hashes := _hashes(ids))
        slots = np.searchsorted(self._hashes, hashes[order])
        for at in np.sort(order[self._hashes.take(slots, mode="clip") == hashes[order]]):
            if row := self._row_with(ids[at]):  # or else only the hashes are equal
                id = chunk.samples[at].id
                raise InputError(
                    f"{chunk.places[str(id)]}: the id {id!r} is already used at row {row} of the "
                    "input"
                )
        self._hashes = np.insert(self._hashes, slots, hashes[order])

    def _row_with(self, id: str) -> int | None:
        for span in self._index.spans:
            if (at := self._index.column(span, "id").index(id).as_py()) >= 0:
                return span.start.row + at + 1
        return None


def _hashes(ids: list[str]) -> np.ndarray:
    return np.fromiter(map(hash, ids), np.int64, len(ids))
