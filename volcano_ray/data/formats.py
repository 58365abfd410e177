"""Rows from JSON, CSV, TSV, Excel, Parquet and WebDataset files, local or in object storage."""

import io
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse, islice
from tarfile import TarError
from typing import Any, NamedTuple
from zipfile import BadZipFile

import pyarrow as pa

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.data.json_stream import JsonStream
from volcano_ray.data.sheets import delimited_rows, workbook_rows
from volcano_ray.data.webdataset import webdataset_rows

_JSON = (".json", ".jsonl", ".ndjson")
_STREAMED = (*_JSON, ".csv", ".tsv", ".tar")  # these may also end in .gz
TABLE_SUFFIXES = (*_STREAMED, ".parquet", ".xlsx")
_UNICODE_TEXT = ".txt"  # Excel's, with tabs. It is read only if named, as most are no tables
_BLOCK, _BLOCKS_SEARCHED = 2**16, 256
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
        if kind not in (*TABLE_SUFFIXES, _UNICODE_TEXT):
            raise InputError(f"{location} is not a file of type {', '.join(TABLE_SUFFIXES)}")
        with _reading(location) as file:
            self.share_read = lambda: file.tell() / file.size()
            if kind == ".parquet":
                rows = self._parquet(file, start)
            elif kind == ".xlsx":
                rows = workbook_rows(file.read(), self._is_known, start)
            elif kind == ".tar":
                rows = _tar(_bytes(file, location), start)
            elif kind in _JSON:
                rows = _json(_text(file, location), start)
            else:
                usual = "," if kind == ".csv" else "\t"
                rows = delimited_rows(_text(file, location), usual, self._is_known, start)
            for mark, where, cells in rows:
                place = f"{location}, {where}"
                yield mark, Row(place, _named(cells, self._spellings, place))

    def _is_known(self, name: str) -> bool:
        return _plain(name) in self._spellings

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
        return _text(file, location).read()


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
            (lines := _text(file, location)).reconfigure(errors="replace")
            line = next(n for n, text in enumerate(lines, 1) if "\ufffd" in text)
        said = f"{location}, line {line} is not {error.encoding}, as the lines before it are"
        raise InputError(f"{said}: save the file as UTF-8") from error
    except RecursionError as error:
        raise InputError(f"cannot read {location}: it is nested too deeply") from error
    except (OSError, ValueError, BadZipFile, TarError, pa.ArrowException) as error:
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
    return io.TextIOWrapper(_bytes(file, location), _encoding(location), newline="")


def _encoding(location: str) -> str:
    """As detected in the file's first lines that are not plain ASCII."""
    with storage.open_file(location) as file:
        stream = _bytes(file, location)
        blocks = iter(lambda: stream.read(_BLOCK), b"")
        block = next(filterfalse(bytes.isascii, islice(blocks, _BLOCKS_SEARCHED)), b"")
        block += stream.readline(_BLOCK)  # so that its first accent is whole
    sample = b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
    if sample.decode(errors="replace").count("\ufffd") * 4 <= sum(byte > 127 for byte in sample):
        return "utf-8-sig"  # perhaps with a stray byte, for which all of it would be misread
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(sample, encoding_era=era, prefer_superset=True)["encoding"] or "utf-8"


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
