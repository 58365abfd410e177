"""The rows of a benchmark's or an annotation's file, from its start."""

from collections.abc import Collection, Iterator

from volcano_ray.core.errors import InputError
from volcano_ray.data.formats import Row, TableFile


def read_rows(location: str, known: Collection[str], skip: Collection[str] = ()) -> Iterator[Row]:
    """Columns in `known` are found whatever their case. Parquet columns in `skip` are not read."""
    return (row for _, row in TableFile(location, known, skip).rows())


def keyed_rows(location: str) -> Iterator[tuple[str, Row]]:
    """The entries of a JSON object of objects."""
    for place, entries in read_rows(location, ()):
        for key, cells in entries.items():
            if not isinstance(cells, dict):
                raise InputError(
                    f"{place}: {key!r} should hold an object: is this the task's file?"
                )
            yield key, Row(f"{location}, {key}", cells)
