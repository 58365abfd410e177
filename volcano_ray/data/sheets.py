"""Rows under a header, from delimited text or an Excel workbook, as people save them."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from volcano_ray.data.photos import is_photo

_MOST_TITLE_ROWS = 10

type Lines = Iterable[tuple[int, list[str]]]  # each one's number and cells
type Rows = Iterator[tuple[tuple[int], str, list[tuple[str, str]]]]
type IsKnown = Callable[[str], bool]  # of a column's name


def delimited_rows(text: TextIO, usual: str, is_known: IsKnown, start: tuple[int, ...]) -> Rows:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a data URL
    top = list(islice(text, 2 * _MOST_TITLE_ROWS))
    if stated := re.fullmatch(r'"?sep=(.)"?[\r\n]+', "".join(top[:1])):  # Excel's own hint
        top[0] = "\n"
    titles = _titles([re.findall(r'(?<=")[^"]*\w[^"]*(?=")|[^,\t;|"]+', t) for t in top], is_known)
    header = "".join(top[titles : titles + 1])
    delimiter = stated[1] if stated else max(f"{usual},\t;|", key=header.count)
    source = chain(top[titles:], text)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)

    def lines() -> Lines:
        line, passed, width = titles + 1, titles, 0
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
                    deque(islice(source, start[0] - line), 0)
                    passed, line = passed + start[0] - line, start[0]
        except csv.Error as error:
            raise ValueError(f"line {line}: {error}") from error

    return _headed(lines(), "line", start, f", and a cell that holds {delimiter!r} needs quotes")


def workbook_rows(content: bytes, is_known: IsKnown, start: tuple[int, ...]) -> Rows:
    lines = _first_sheet(content)
    top = list(islice(lines, 2 * _MOST_TITLE_ROWS))
    titles = _titles([cells for _, cells in top], is_known)
    return _headed(chain(top[titles:], lines), "row", start)


def _titles(top: Sequence[Sequence[str]], is_known: IsKnown) -> int:
    """How many rows stand above the header.

    A later row is the header if it names more known columns than the first, and is fuller than
    all above it or has nothing but known names.
    """
    filled = ([cell for cell in cells if re.search(r"\w", cell)] for cells in top)
    rows = [(at, cells) for at, cells in enumerate(filled) if cells]
    header, most_known, widest = 0, -1, 0
    for at, cells in rows[: _MOST_TITLE_ROWS + 1]:
        known = sum(map(is_known, cells))
        if known > most_known and (len(cells) > widest or known == len(cells) >= widest):
            header, most_known = at, known
        widest = max(widest, len(cells))
    return header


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


def _first_sheet(content: bytes) -> Iterator[tuple[int, list[str]]]:
    from openpyxl import load_workbook

    try:
        book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        book.worksheets[0].reset_dimensions()  # some exporters record too few rows
        for number, cells in enumerate(book.worksheets[0].rows, 1):
            yield number, list(map(_shown, cells))
    except (KeyError, IndexError, SyntaxError) as error:
        raise ValueError(f"it is no whole Excel workbook ({error})") from error


def _shown(cell: Any) -> str:
    if type(cell.value) is int and not cell.number_format.strip("0"):  # an id such as 007
        return f"{cell.value:0{len(cell.number_format)}}"
    # Excel writes a carriage return in a cell as this code.
    return "" if cell.value is None else str(cell.value).replace("_x000D_", "")


def _headed(lines: Lines, unit: str, start: tuple[int, ...], advice: str = "") -> Rows:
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
