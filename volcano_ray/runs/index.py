"""A run's record of the input that it has read: where each chunk lies, and each row's digest."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from volcano_ray.core import storage
from volcano_ray.core.errors import VolcanoError
from volcano_ray.core.sample import Sample, carried_name
from volcano_ray.core.trace import jsonable
from volcano_ray.data.chunks import Chunk, Position
from volcano_ray.runs.folder import RunFolder, json_line, utf8
from volcano_ray.runs.parquet_files import from_parquet, to_parquet

_LIST, _ROWS = "chunks.json", "chunks"


class Span(NamedTuple):
    """Where a chunk lies in the input."""

    start: Position
    rows: int
    files: Sequence[tuple[int, int]]  # each one's number, and how many of the rows it has


class Index:
    """The chunks that have been read, and where reading goes on.

    Only one process may add to it: the driver, and then the reader.
    """

    def __init__(self, location: str) -> None:
        """An empty one."""
        self.location = location
        self.spans: list[Span] = []
        self.end: Position | None = Position()  # None once all of the input has been read

    @classmethod
    def saved_in(cls, folder: RunFolder) -> Index:
        index = cls(folder.location)
        if content := folder.read(_LIST):
            listed = json.loads(content)
            index.spans = [Span(_position(start), *rest) for start, *rest in listed["spans"]]
            index.end = listed["end"] and _position(listed["end"])
        return index

    @staticmethod
    def clear(folder: RunFolder) -> None:
        folder.remove(_LIST)
        folder.remove(_ROWS)

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def add(self, chunk: Chunk) -> None:
        files = [(file, sum(1 for _ in rows)) for file, rows in groupby(chunk.files)]
        self.spans.append(Span(chunk.start, len(chunk.samples), files))
        self.end = chunk.end

    def write_rows(self, chunk: Chunk) -> None:
        def path(image: object) -> str | None:
            if not isinstance(image, str) or image in chunk.embedded:
                return None
            is_url = "://" in image or image.startswith("data:")
            return None if is_url and not storage.is_in_bucket(image) else utf8(image).decode()

        samples = chunk.samples
        columns = {
            "id": pa.array(map(id_text, samples), pa.string()),
            "digest": pa.array(chunk.digests, pa.string()),
            "paths": pa.array([list(map(path, s.images)) for s in samples], pa.list_(pa.string())),
            "carried": pa.array([_carried(s) for s in samples], pa.string()),
        }
        name = _name(chunk.start.row)
        RunFolder(self.location).write(name, [to_parquet(pa.table(columns))], durable=True)

    def save(self) -> None:
        listed: Mapping[str, Any] = {"spans": self.spans, "end": self.end}
        RunFolder(self.location).write(_LIST, [json_line(listed)], durable=True)

    def record(self, chunk: Chunk) -> None:
        """Adds a chunk and saves the index. Call it before any of its rows is answered."""
        self.write_rows(chunk)
        self.add(chunk)
        self.save()

    def column(self, span: Span, column: str) -> pa.ChunkedArray:
        name = _name(span.start.row)
        table = from_parquet(RunFolder(self.location).read(name), [column])
        if table is None:
            raise VolcanoError(f"{self.location}/{name} is missing or damaged")
        return table[column]

    def digests(self) -> Iterator[str]:
        for span in self.spans:
            yield from self.column(span, "digest").to_pylist()


def id_text(sample: Sample) -> str:
    return utf8(str(sample.id)).decode()


def _name(first_row: int) -> str:
    return f"{_ROWS}/{first_row:012}.parquet"


def _position(saved: Sequence[Any]) -> Position:
    row, file, mark = saved
    return Position(row, file, tuple(mark))


def _carried(sample: Sample) -> bytes:
    """The start of its line in answers.jsonl."""
    columns = {carried_name(name, sample.columns): cell for name, cell in sample.columns.items()}
    return json_line({"id": sample.id, **jsonable(columns)})
