"""Rows from JSON, JSON Lines, CSV, TSV, Excel and Parquet files, local or in object storage."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple
from zipfile import BadZipFile

import pyarrow as pa

from volcano_ray import storage
from volcano_ray.data.json_stream import JsonStream
from volcano_ray.errors import InputError

_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = (".csv", ".tsv")
TABLE_SUFFIXES = (*_JSON, *_DELIMITED, ".parquet", ".xlsx")
_PARQUET_BATCH_ROWS = 64  # few, since each may hold an image


class Row(NamedTuple):
    place: str  # the file and line, for messages
    cells: dict[str, Any]


def suffix(location: str) -> str:
    return PurePath(location).suffix.lower()


def read_rows(location: str, known: Collection[str], skip: Collection[str] = ()) -> Iterator[Row]:
    """Columns in `known` are found whatever their case. Parquet columns in `skip` are not read."""
    kind = suffix(location)
    if kind not in TABLE_SUFFIXES:
        raise InputError(f"{location} is not a file of type {', '.join(TABLE_SUFFIXES)}")
    spellings = {name.lower(): name for name in known}
    with _reading(location) as file:
        if kind == ".parquet":
            rows = _parquet(file, skip)
        elif kind == ".xlsx":
            rows = _headed(_sheet(file))
        else:
            rows = (
                _json(file) if kind in _JSON else _delimited(file, "\t" if kind == ".tsv" else ",")
            )
        for where, cells in rows:
            place = f"{location}, {where}"
            yield Row(place, _named(cells, spellings, place))


def keyed_rows(location: str) -> Iterator[tuple[str, Row]]:
    """The entries of a JSON object of objects."""
    for place, entries in read_rows(location, ()):
        for key, cells in entries.items():
            if not isinstance(cells, dict):
                raise InputError(
                    f"{place}: {key!r} should hold an object: is this the task's file?"
                )
            yield key, Row(f"{location}, {key}", cells)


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
            lines = io.TextIOWrapper(io.BufferedReader(file), "utf-8", "surrogateescape")
            line = next(n for n, text in enumerate(lines, 1) if re.search("[\udc80-\udcff]", text))
        raise InputError(f"{location}, line {line} is not UTF-8: save the file as UTF-8") from error
    except (OSError, ValueError, RecursionError, BadZipFile, pa.ArrowException) as error:
        raise InputError(f"cannot read {location}: {error}") from error


_Rows = Iterator[tuple[str, Iterable[tuple[str, Any]]]]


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


def _text(file: pa.NativeFile) -> io.TextIOWrapper:
    """Read as it is needed: with embedded images, a file may be larger than memory."""
    return io.TextIOWrapper(io.BufferedReader(file, 2**16), "utf-8-sig", newline="")


def _json(file: pa.NativeFile) -> _Rows:
    """An array, or objects one after another. Published files use both under either suffix."""
    for where, value in JsonStream(_text(file)).items():
        if not isinstance(value, dict):
            raise ValueError(f"{where} is not a JSON object")
        yield where, value.items()


def _delimited(file: pa.NativeFile, usual: str) -> _Rows:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a data URL
    text, start = _text(file), []
    for each in text:
        start.append(each)
        if re.search(r"\w", each):
            break
    delimiter = max(f"{usual},\t;|", key="".join(start[-1:]).count)
    reader = csv.reader(chain(start, text), delimiter=delimiter, skipinitialspace=True, strict=True)

    def lines() -> Iterator[tuple[str, list[str]]]:
        line = 1
        try:
            for cells in reader:
                yield f"line {line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line}: {error}") from error

    return _headed(lines(), f", and a cell that holds {delimiter!r} needs quotes")


def _sheet(file: pa.NativeFile) -> Iterator[tuple[str, list[str]]]:
    from openpyxl import load_workbook

    try:
        book = load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
        book.worksheets[0].reset_dimensions()  # some exporters record too few rows
        for number, cells in enumerate(book.worksheets[0].values, 1):
            # Excel writes a carriage return in a cell as this code.
            texts = ["" if cell is None else str(cell).replace("_x000D_", "") for cell in cells]
            yield f"row {number}", texts
    except (KeyError, IndexError, SyntaxError) as error:
        raise ValueError(f"it is no whole Excel workbook ({error})") from error


def _headed(lines: Iterable[tuple[str, list[str]]], advice: str = "") -> _Rows:
    header: list[str] = []
    for where, cells in lines:
        if not "".join(cells).strip():
            continue
        if not header:
            header = [name.strip() for name in cells]
            continue
        if "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"{where} has {len(cells)} cells and the header has {len(header)}. "
                f"The header must come first{advice}."
            )
        filled = [cell if cell.strip() else "" for cell in cells] + [""] * len(header)
        padded = enumerate(zip(header, filled, strict=False), 1)
        yield where, [(h or f"column_{n}", cell) for n, (h, cell) in padded if h or cell]


def _parquet(file: pa.NativeFile, skip: Collection[str]) -> _Rows:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = [name for name in table.schema_arrow.names if name not in skip]
    batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns)
    for number, cells in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield f"row {number}", cells.items()
