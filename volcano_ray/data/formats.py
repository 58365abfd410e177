"""Rows from JSON, CSV, TSV, Excel, Parquet and WebDataset files, local or in object storage."""

import csv
import io
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from tarfile import TarError
from typing import Any, NamedTuple
from zipfile import BadZipFile

import pyarrow as pa

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.data.json_stream import JsonStream
from volcano_ray.data.photos import is_photo
from volcano_ray.data.webdataset import webdataset_rows

_JSON = (".json", ".jsonl", ".ndjson")
_STREAMED = (*_JSON, ".csv", ".tsv", ".tar")  # these may also end in .gz
TABLE_SUFFIXES = (*_STREAMED, ".parquet", ".xlsx")
_PARQUET_BATCH_ROWS = 64  # few, since each may hold an image

type Mark = tuple[int, ...]  # where a row begins, in its format's own terms. Empty for the first
type _Rows = Iterator[tuple[Mark, str, Iterable[tuple[str, Any]]]]


class Row(NamedTuple):
    place: str  # the file and line, for messages
    cells: dict[str, Any]


def suffix(location: str) -> str:
    """A file's suffix or, if it is compressed, that of what it holds."""
    stem, last = os.path.splitext(re.sub(r"\.tgz$", ".tar.gz", location.lower()))
    inner = os.path.splitext(stem)[1]
    return inner if last == ".gz" and inner in _STREAMED else last


class TableFile:
    def __init__(self, location: str, known: Collection[str], skip: Collection[str] = ()) -> None:
        """Columns in `known` are found whatever their case. Parquet's in `skip` are not read."""
        self._location, self._skip = location, skip
        self._spellings = {_plain(name): name for name in known}
        self.share_read = lambda: 0.0  # roughly, while `rows` is under way

    def rows(self, start: Mark = ()) -> Iterator[tuple[Mark, Row]]:
        """Each row with its mark. What comes before `start` is skipped without being parsed."""
        location, kind = self._location, suffix(self._location)
        if kind not in TABLE_SUFFIXES:
            raise InputError(f"{location} is not a file of type {', '.join(TABLE_SUFFIXES)}")
        with _reading(location) as file:
            self.share_read = lambda: file.tell() / file.size()
            if kind == ".parquet":
                rows = self._parquet(file, start)
            elif kind == ".xlsx":
                rows = _headed(_sheet(file), "row", start)
            elif kind == ".tar":
                rows = _tar(_bytes(file, location), start)
            elif kind in _JSON:
                rows = _json(_text(file, location), start)
            else:
                rows = _delimited(_text(file, location), "\t" if kind == ".tsv" else ",", start)
            for mark, where, cells in rows:
                place = f"{location}, {where}"
                yield mark, Row(place, _named(cells, self._spellings, place))

    def _parquet(self, file: pa.NativeFile, start: Mark) -> _Rows:
        from pyarrow import parquet

        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = [name for name in table.schema_arrow.names if name not in self._skip]
        (first,), passed = start or (0,), 0
        self.share_read = lambda: passed / table.metadata.num_rows
        for group in range(table.num_row_groups):
            if passed + (size := table.metadata.row_group(group).num_rows) <= first:
                passed += size
                continue
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, [group], columns):
                unwanted = min(max(first - passed, 0), len(batch))
                for index, cells in enumerate(batch[unwanted:].to_pylist(), passed + unwanted):
                    yield (index,), f"row {index + 1}", cells.items()
                passed += len(batch)


def read_text(location: str) -> str:
    with _reading(location) as file:
        return file.read().decode("utf-8-sig")


@contextmanager
def _reading(location: str) -> Iterator[pa.NativeFile]:
    try:
        with storage.open_file(location) as file:
            yield file
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{location} does not exist") from error
    except UnicodeDecodeError as error:
        with storage.open_file(location) as file:
            lines = io.TextIOWrapper(_bytes(file, location), "utf-8", "surrogateescape")
            line = next(n for n, text in enumerate(lines, 1) if re.search("[\udc80-\udcff]", text))
        raise InputError(f"{location}, line {line} is not UTF-8: save the file as UTF-8") from error
    except (OSError, ValueError, RecursionError, BadZipFile, TarError, pa.ArrowException) as error:
        raise InputError(f"cannot read {location}: {error}") from error


def _named(cells: Iterable[tuple[str, Any]], known: dict[str, str], place: str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for written, value in cells:
        name = known.get(written) or known.get(_plain(written), written.strip())
        if name in named:
            raise InputError(f"{place}: the column {name!r} appears twice")
        named[name] = value
    return named


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _bytes(file: pa.NativeFile, location: str) -> io.BufferedReader:
    """The file as a stream, decompressed if need be. It may be larger than memory."""
    is_packed = location.lower().endswith("gz")
    return io.BufferedReader(pa.CompressedInputStream(file, "gzip") if is_packed else file, 2**16)


def _text(file: pa.NativeFile, location: str) -> io.TextIOWrapper:
    """Always UTF-8. With few accents to go by, a detected encoding is often wrong, in silence."""
    return io.TextIOWrapper(_bytes(file, location), "utf-8-sig", newline="")


def _tar(stream: io.BufferedReader, start: Mark) -> _Rows:
    (passed,) = start or (0,)
    if stream.seekable():
        stream.seek(passed)
    else:
        for at in range(0, passed, 2**20):
            stream.read(min(2**20, passed - at))
    for offset, name, cells in webdataset_rows(stream):
        yield (passed + offset,), name, cells.items()


def _json(text: io.TextIOWrapper, start: Mark) -> _Rows:
    """An array, or objects one after another. Published files use both under either suffix."""
    for mark, where, value in JsonStream(text, start).items():
        if not isinstance(value, dict):
            raise ValueError(f"{where} is not a JSON object")
        yield mark, where, value.items()


def _delimited(text: io.TextIOWrapper, usual: str, start: Mark) -> _Rows:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a data URL
    top = []
    for each in text:
        top.append(each)
        if re.search(r"\w", each):
            break
    delimiter, source = max(f"{usual},\t;|", key="".join(top[-1:]).count), chain(top, text)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)

    def lines() -> Iterator[tuple[int, list[str]]]:
        line, passed, width = 1, 0, 0
        try:
            for cells in reader:
                width = width or len(cells) * bool("".join(cells).strip())
                if (last := passed + reader.line_num) > line and _are_rows(cells, delimiter, width):
                    raise ValueError(
                        f"line {line}: a quotation mark opens a cell there, and takes in all the "
                        f"rows to line {last}. Put that cell in quotes, with its own marks doubled."
                    )
                yield line, cells
                line = passed + reader.line_num + 1
                if start and line < start[0] and "".join(cells).strip():  # that was the header
                    passed, line = start[0] - line, start[0]
                    deque(islice(source, passed), 0)
        except csv.Error as error:
            raise ValueError(f"line {line}: {error}") from error

    return _headed(lines(), "line", start, f", and a cell that holds {delimiter!r} needs quotes")


def _are_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one record look like rows. Either way, the file is well formed."""
    lines = list(filter(str.strip, delimiter.join(cells).splitlines()))
    if len(lines) < 2:
        return False
    gap = re.compile(re.escape(delimiter) + ("" if delimiter == "\t" else "(?! )"))  # not prose's
    if width > 1 and all(len(gap.findall(line)) + 1 >= width for line in lines):
        return True
    quoted = max(cells, key=lambda cell: len(cell.splitlines()))
    first, *later = (_landmark(line.split(delimiter)) for line in lines)
    if first:
        return (width == 1 or delimiter in quoted) and 2 * later.count(first) >= len(later)
    # Question after question, up to an inch mark.
    return len(later) > 1 and all("?" in line for line in lines[:-1]) and quoted[-1].isdigit()


def _landmark(cells: list[str]) -> tuple[int, str] | None:
    """What a file's rows share: the place of the image, or else the form of a leading id."""
    for at, cell in enumerate(map(str.strip, cells)):
        if (is_url := re.fullmatch(r"\w+://\S+", cell)) or is_photo(cell):
            return at, "a URL" if is_url else "a file"
    form, numbers = re.subn(r"\d+", "0", cells[0].strip())
    return (0, form) if numbers and len(cells) > 1 and " " not in form else None


def _sheet(file: pa.NativeFile) -> Iterator[tuple[int, list[str]]]:
    from openpyxl import load_workbook

    try:
        book = load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
        book.worksheets[0].reset_dimensions()  # some exporters record too few rows
        for number, cells in enumerate(book.worksheets[0].values, 1):
            # Excel writes a carriage return in a cell as this code.
            texts = ["" if cell is None else str(cell).replace("_x000D_", "") for cell in cells]
            yield number, texts
    except (KeyError, IndexError, SyntaxError) as error:
        raise ValueError(f"it is no whole Excel workbook ({error})") from error


def _headed(
    lines: Iterable[tuple[int, list[str]]], unit: str, start: Mark, advice: str = ""
) -> _Rows:
    header: list[str] = []
    for number, cells in lines:
        if not "".join(cells).strip() or (header and (number,) < start):
            continue
        if not header:
            header = [name.strip() for name in cells]
            continue
        where = f"{unit} {number}"
        if "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"{where} has {len(cells)} cells and the header has {len(header)}. "
                f"The header must come first{advice}."
            )
        filled = [cell if cell.strip() else "" for cell in cells] + [""] * len(header)
        padded = enumerate(zip(header, filled, strict=False), 1)
        yield (number,), where, [(h or f"column_{n}", cell) for n, (h, cell) in padded if h or cell]
