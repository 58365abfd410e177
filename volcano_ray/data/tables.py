"""The rows of a benchmark's or an annotation's file, from its start."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from volcano_ray.core.errors import InputError
from volcano_ray.data.formats import Row, TableFile


class Renaming(NamedTuple):
    """A column that a flag names."""

    flag: str
    theirs: str
    ours: str


def read_rows(
    location: str,
    known: Collection[str],
    skip: Collection[str] = (),
    renamed: Sequence[Renaming] = (),
) -> Iterator[Row]:
    """Columns in `known` are found whatever their case. Parquet columns in `skip` are not read."""
    table = TableFile(location, (*known, *(each.theirs for each in renamed)), skip)
    spelt = {each.theirs: each.ours for each in renamed}
    for number, (_, row) in enumerate(table.rows()):
        if not number and (lacking := [each for each in renamed if each.theirs not in row.cells]):
            flag, name, _ = lacking[0]
            raise InputError(f"{location} has no `{name}` for {flag}. {its_columns(row)}")
        if spelt:
            others = {k: v for k, v in row.cells.items() if k not in spelt}
            own = {spelt[k]: v for k, v in row.cells.items() if k in spelt}
            row = Row(row.place, others | own)
        yield row


def its_columns(row: Row) -> str:
    return f"Its columns are {', '.join(row.cells):.400}."


def keyed_rows(location: str) -> Iterator[tuple[str, Row]]:
    """The entries of a JSON object of objects."""
    for place, entries in read_rows(location, ()):
        for key, cells in entries.items():
            if not isinstance(cells, dict):
                raise InputError(
                    f"{place}: {key!r} should hold an object: is this the task's file?"
                )
            yield key, Row(f"{location}, {key}", cells)
