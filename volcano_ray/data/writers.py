"""Writes flat tables as CSV, Excel, JSON Lines or Parquet, a batch of rows at a time."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from volcano_ray.core.errors import InputError

SHEET_ROWS, SHEET_COLUMNS, CELL_LENGTH = 2**20, 2**14, 32_767  # Excel's limits
_CUT = " [cut]"
_MOST_DIGITS = 15  # that Excel keeps of a number
_LIKE_A_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_A_NUMBER = r"^[+-]\d+(\.\d+)?$"

type Batches = Iterable[pa.RecordBatch]


def write_csv(file: BinaryIO, schema: pa.Schema, batches: Batches) -> None:
    from pyarrow import csv

    file.write("\ufeff".encode())  # or Excel reads it in the machine's old code page
    header = pa.schema(zip(_inert(pa.array(schema.names)).to_pylist(), schema.types, strict=True))
    rows = too_long = 0
    with csv.CSVWriter(file, header) as writer:
        for batch in batches:
            texts = {at: c for at, c in enumerate(batch.columns) if pa.types.is_string(c.type)}
            columns = [_inert(c) if at in texts else c for at, c in enumerate(batch.columns)]
            writer.write_batch(pa.record_batch(columns, header))
            lengths = map(pc.utf8_length, texts.values())
            too_long += sum(pc.greater(each, CELL_LENGTH).true_count for each in lengths)
            rows += len(batch)
    if rows >= SHEET_ROWS or too_long:
        _tell(
            f"The file is whole, but Excel shows only {SHEET_ROWS:,} rows, and {CELL_LENGTH:,} "
            "characters of a cell."
        )


def _inert(texts: pa.Array) -> pa.Array:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    is_formula, is_number = (
        pc.match_substring_regex(texts, p) for p in (_LIKE_A_FORMULA, _A_NUMBER)
    )
    marked = pc.binary_join_element_wise("'", texts, "")
    return pc.if_else(pc.and_not(is_formula, is_number), marked, texts)


def write_xlsx(file: BinaryIO, schema: pa.Schema, batches: Batches) -> None:
    from xlsxwriter import Workbook

    if len(schema) > SHEET_COLUMNS:
        raise InputError(f"a sheet holds {SHEET_COLUMNS:,} columns, not {len(schema):,}")
    cut, sheet, at, numbers = 0, None, SHEET_ROWS, count(1)
    with (
        TemporaryDirectory() as scratch,
        Workbook(file, {"constant_memory": True, "use_zip64": True, "tmpdir": scratch}) as book,
    ):
        for batch in batches:
            for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                if at == SHEET_ROWS:
                    sheet, at = _new_sheet(book, f"Sheet{next(numbers)}", schema), 1
                for column, cell in enumerate(cells):
                    if cell is not None:
                        cut += _write_cell(sheet, at, column, cell)
                at += 1
        for each in book.worksheets():
            each.autofilter(0, 0, each.dim_rowmax, len(schema) - 1)
    if (sheets := next(numbers) - 1) > 1:
        _tell(f"A sheet holds {SHEET_ROWS:,} rows, so these are on {sheets} sheets.")
    if cut:
        _tell(
            f"{cut:,} cells were over Excel's {CELL_LENGTH:,} characters, and end in{_CUT}. "
            "Any other format has them whole."
        )


def _new_sheet(book: Any, name: str, schema: pa.Schema) -> Any:
    sheet, bold = book.add_worksheet(name), book.add_format({"bold": True})
    sheet.freeze_panes(1, 0)
    for at, field in enumerate(schema):
        sheet.set_column(at, at, 30 if pa.types.is_string(field.type) and at else 14)
        sheet.write_string(0, at, field.name, bold)
    return sheet


def _write_cell(sheet: Any, row: int, column: int, cell: str | float) -> bool:
    """Says whether the cell was cut."""
    if isinstance(cell, bool):
        sheet.write_boolean(row, column, cell)
    elif not isinstance(cell, str) and abs(cell) < 10**_MOST_DIGITS:
        sheet.write_number(row, column, cell)
    else:
        text = str(cell)
        # Excel counts UTF-16's units, two of which make an emoji.
        units = text.encode("utf-16-le") if 2 * len(text) > CELL_LENGTH else b""
        if is_cut := len(units) > 2 * CELL_LENGTH:
            text = units[: 2 * (CELL_LENGTH - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
        # The library takes <r>...</r> for its own markup, and would not escape it.
        sheet.write_string(row, column, f"{text} " if re.match("(?s)<r>.*</r>$", text) else text)
        return is_cut
    return False


def write_jsonl(file: BinaryIO, schema: pa.Schema, batches: Batches) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for batch in batches:
        file.write("".join(f"{encode(row)}\n" for row in batch.to_pylist()).encode())


def write_parquet(file: BinaryIO, schema: pa.Schema, batches: Batches) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)


def _tell(limit: str) -> None:
    logging.getLogger(__name__).warning("%s", limit)


WRITERS: dict[str, Callable[[BinaryIO, pa.Schema, Batches], None]] = {
    ".csv": write_csv,
    ".xlsx": write_xlsx,
    ".jsonl": write_jsonl,
    ".parquet": write_parquet,
}
