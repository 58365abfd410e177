"""Tables to Parquet and back."""

from collections.abc import Sequence

import pyarrow as pa
from pyarrow import parquet


def to_parquet(table: pa.Table) -> bytes:
    buffer = pa.BufferOutputStream()
    # With no Arrow schema in it, every file reads back with the same types.
    parquet.write_table(table, buffer, compression="zstd", store_schema=False)
    return buffer.getvalue().to_pybytes()


def from_parquet(content: bytes | None, columns: Sequence[str] | None = None) -> pa.Table | None:
    """Reads a table. Gives None for a file that is missing or damaged."""
    try:
        return parquet.ParquetFile(pa.BufferReader(content or b"")).read(columns, use_threads=False)
    except OSError, pa.ArrowException:
        return None
