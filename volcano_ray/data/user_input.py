"""The input of `run`: files of questions, or photos and one question."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Sample
from volcano_ray.data.chunks import Chunk, Position, row_digest, row_text
from volcano_ray.data.columns import (
    ColumnNames,
    TextColumnNames,
    used_columns,
)
from volcano_ray.data.conversations import as_question
from volcano_ray.data.embedded import name_of, set_aside
from volcano_ray.data.files import InputFile, find_files
from volcano_ray.data.formats import Mark, Row, TableFile
from volcano_ray.data.photos import is_photo


class _Limits(NamedTuple):
    rows: int
    size: int


# Part of the run folder's format. The first is smaller: the driver reads it before anything starts.
_FIRST_CHUNK, _LATER_CHUNKS = _Limits(20_000, 32 * 2**20), _Limits(50_000, 128 * 2**20)


class UserInput:
    """The user's files as a `Source`. It holds no rows, and can be sent to a worker."""

    def __init__(
        self,
        *inputs: str,
        images: str | None = None,
        question: str | None = None,
        limit: int | None = None,
        id_column: str | None = None,
        image_column: str | None = None,
        question_column: str | None = None,
        text_column: str | None = None,
        known: Sequence[str] = (),
    ) -> None:
        """The columns in `known` are found whatever their case, as the usual ones are."""
        kind = TextColumnNames if text_column else ColumnNames
        self._names = kind(id_column, image_column, text_column or question_column)
        self._known = (*known, *self._names.known())
        self._options = [question, limit, *self._names]
        self._name, self._question, self._limit = storage.absolute(inputs[0]), question, limit
        self._files = find_files(list(inputs), has_question=question is not None)
        self._offsets = [0, *accumulate(f.stamp.size if f.stamp else 0 for f in self._files)]
        # Photos take their paths as ids, so those of several folders need a root in common.
        folders = {file.folder for file in self._files if not file.is_table}
        steps = zip(*(folder.split("/") for folder in folders), strict=False)
        shared = "/".join(step[0] for step in takewhile(lambda s: len(set(s)) == 1, steps))
        given = images and storage.absolute(images)
        self.roots = [(given or f.folder) if f.is_table else shared or "/" for f in self._files]

    def chunks(self, start: Position = Position()) -> Iterator[Chunk]:  # noqa: B008
        builder = None
        for position, row, share_read in self._rows(start):
            if builder and builder.is_full:
                yield self._finish_chunk(builder, position, share_read())
                builder = None
            builder = builder or _ChunkBuilder(position, self._names, self._question)
            builder.add(position, row)
        if not builder:
            raise InputError(f"{self._name} holds no rows")
        yield self._finish_chunk(builder, None, 1.0)

    def extent(self) -> str:
        return f"{self._offsets[-1]} bytes, {self._limit} rows"

    def stamp(self) -> str | None:
        if any(file.is_folder for file in self._files):
            return None
        return hashlib.sha256(ascii([self._options, self._files]).encode()).hexdigest()

    def digest(self) -> str | None:
        """Hashes the files. Photos count by name here: their content is checked as any image's."""
        digest = hashlib.sha256(ascii(self._options).encode())
        for number, file in enumerate(self._files):
            if not file.is_table:
                for _, row in self._photos(number, ()):
                    digest.update(ascii(row.cells["id"]).encode())
                continue
            with storage.open_file(file.location) as stream:
                for piece in iter(partial(stream.read, 2**22), b""):
                    digest.update(piece)
            digest.update(str(self._offsets[number + 1]).encode())
        return None if any(map(_has_changed, self._files)) else digest.hexdigest()

    def _rows(self, start: Position) -> Iterator[tuple[Position, Row, Callable[[], float]]]:
        count = start.row
        for number, file in islice(enumerate(self._files), start.file, None):
            mark = start.mark if number == start.file else ()
            table = TableFile(file.location, self._known) if file.is_table else None
            share_read = partial(self._share_read, number, table)
            rows = table.rows(mark) if table else self._photos(number, mark)
            for passed, (at, row) in enumerate(rows):
                # A file's first row has no mark, by which a chunk knows to check its columns.
                yield Position(count, number, at if passed else mark), row, share_read
                if (count := count + 1) == self._limit:
                    return

    def _photos(self, number: int, start: Mark) -> Iterator[tuple[Mark, Row]]:
        file, root = self._files[number], self.roots[number]
        paths: Iterator[str] = iter([file.location])
        if file.is_folder:
            paths = (f"{file.location}/{n}" for n in storage.walk(file.location) if is_photo(n))
        for index, path in islice(enumerate(paths), start[0] if start else 0, None):
            name = path.removeprefix(f"{root}/")
            yield (index,), Row(path, {"id": name, "image": name})

    def _share_read(self, number: int, table: TableFile | None) -> float:
        before, after = self._offsets[number : number + 2]
        read = before + (after - before) * (table.share_read() if table else 0)
        return read / (self._offsets[-1] or 1)

    def _finish_chunk(
        self, builder: _ChunkBuilder, end: Position | None, share_read: float
    ) -> Chunk:
        chunk = builder.chunk
        for number, columns in builder.columns.items():
            if _has_changed(file := self._files[number]):
                raise InputError(f"{file.location} has changed while it was being read")
            if number != chunk.start.file or not chunk.start.mark:
                self._names.check(file.location, columns, has_question=self._question is not None)
        read = chunk.start.row + len(chunk.samples)
        estimate = min(max(round(read / (share_read or 1)), read + 1), self._limit or 2**62)
        return replace(chunk, end=end, total=estimate if end else read)


class _ChunkBuilder:
    """Turns rows into samples, until their chunk is full."""

    def __init__(self, start: Position, names: ColumnNames, question: str | None) -> None:
        self._names, self._question = names, question
        self._embedded: dict[str, bytes] = {}
        self.chunk = Chunk(start, embedded=self._embedded)
        self.columns: dict[int, dict[str, object]] = {}  # by file
        self._limits, self._size = _LATER_CHUNKS if start.row else _FIRST_CHUNK, 0

    @property
    def is_full(self) -> bool:
        return len(self.chunk.samples) >= self._limits.rows or self._size >= self._limits.size

    def add(self, position: Position, row: Row) -> None:
        chunk, (place, cells) = self.chunk, row
        if self._question is None and not self._names.question:
            cells = as_question(cells)
        self.columns.setdefault(position.file, {}).update(cells)
        names = self._names.suiting(cells) if self._question is None else self._names
        cells = names.usual(cells)
        if self._question is not None and not cells.get("question") and not cells.get("messages"):
            cells["question"] = self._question
        id = cells.get("id")
        if isinstance(id, str):
            id = id.strip()
        if id is None or id == "":
            id, place = position.row, f"{place} (which has no id, and so takes its number from 0)"
        if not isinstance(id, str | int | float):
            raise InputError(f"{place}: an id must be text or a number, not {id!r:.60}")
        if first := chunk.places.get(str(id)):
            raise InputError(f"{place}: the id {id!r} is already used at {first}")
        chunk.places[str(id)] = place
        sample = self._names.sample(str(id) if isinstance(id, float) else id, cells)
        sample = set_aside(_with_columns(sample, cells, self._names.asked_as()), self._keep)
        self._size += len(text := row_text(sample))
        chunk.samples.append(sample)
        chunk.digests.append(row_digest(text))
        chunk.files.append(position.file)

    def _keep(self, content: bytes) -> str:
        name = name_of(content)
        # A repeat takes no memory, but it takes time, and everything waits for the first chunk.
        if name not in self._embedded or not self.chunk.start.row:
            self._size += len(content)
        self._embedded.setdefault(name, content)
        self.chunk.embedded_bytes += len(content)
        return name


def _has_changed(file: InputFile) -> bool:
    now = storage.stamp(file.location)
    return file.stamp is not None and (now is None or now[:2] != file.stamp[:2])


def _with_columns(sample: Sample, cells: dict[str, object], asked_as: str) -> Sample:
    used = used_columns(cells)
    names = [i for i in sample.images if isinstance(i, str) and not i.startswith("data:")]
    carried = {
        **({"image": names[0] if len(names) == 1 else names} if names else {}),
        **({asked_as: sample.messages[-1].text} if sample.messages else {}),
        **{name: cell for name, cell in cells.items() if name not in used},
    }
    return Sample(sample.id, sample.messages, sample.system, carried, sample.error)


def check_images_found(chunk: Chunk, roots: list[str]) -> None:
    """Catches a forgotten --images. Other nodes may see a full path that this one does not."""
    missing = None
    for name, path in islice(chunk.paths(roots), 1000):
        if name == path or "://" in path or os.path.exists(path):
            return
        missing = missing or path
    if missing and not chunk.embedded:
        raise InputError(f"{missing} does not exist: give the folder of photos with --images")
