"""The answers so far: Parquet files, each of rows from one chunk of the input."""

import hashlib
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow as pa

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import ImageSource, Outcome, Sample
from volcano_ray.runs.folder import RunFolder, outcome_columns
from volcano_ray.runs.index import id_text
from volcano_ray.runs.parquet_files import from_parquet, to_parquet

PARTS = "parts"
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        **dict.fromkeys(("id", "answer", "error"), pa.string()),
        "trace": pa.large_string(),  # a chunk's may pass 2 GB
        "image_digests": pa.list_(pa.string()),
        "image_stamps": pa.list_(pa.uint64()),
        "run_seconds": pa.float64(),
    }
)


def part_name(chunk: int, label: str) -> str:
    """The path of a part in the run folder. `chunk` is the number of its first row."""
    return f"{PARTS}/{chunk:012}-{label}.parquet"


def image_stamp(image: ImageSource) -> int:
    """A hash of an image file's size and times, which spares reading it. 0 if there is none."""
    stamp = None
    if isinstance(image, str) and (os.path.isabs(image) or storage.is_in_bucket(image)):
        with suppress(OSError, ValueError, InputError):  # whoever reads it names the cause
            stamp = storage.stamp(image)
    text = stamp and ascii((image, *stamp)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) if text else 0


def image_stamps[T: ImageSource](images: Collection[T]) -> dict[T, int]:
    """Stamps many images. Those in a bucket take a request each, and so go in threads."""
    distant = list(filter(storage.is_in_bucket, images))
    with ThreadPoolExecutor(32) as threads:
        stamps = dict(zip(distant, threads.map(image_stamp, distant), strict=True))
    return stamps | {image: image_stamp(image) for image in images if image not in stamps}


def encode_part(
    samples: Mapping[int, Sample],
    outcomes: Sequence[Outcome],
    stamps: Mapping[ImageSource, int],
    seconds: float,
) -> bytes:
    columns = {
        "row": list(samples),
        "id": list(map(id_text, samples.values())),
        **outcome_columns(outcomes),
        "image_digests": [outcome.image_digests for outcome in outcomes],
        "image_stamps": [[stamps[image] for image in each.images] for each in samples.values()],
        "run_seconds": [seconds] * len(outcomes),
    }
    return to_parquet(pa.table(columns, SCHEMA))


def parts_by_chunk(folder: RunFolder) -> dict[int, list[str]]:
    parts = defaultdict(list)
    for name in storage.list_files(f"{folder.location}/{PARTS}"):
        if named := re.fullmatch(r"(\d{12})-.*\.parquet", name):
            parts[int(named[1])].append(f"{PARTS}/{name}")
    return parts


def read_parts(folder: RunFolder, names: Iterable[str], *columns: str) -> pa.Table:
    """Each row once, in order. Damaged parts are left out, so their rows are done again."""
    wanted = ["row", "error", "run_seconds", *columns]
    schema = pa.schema([field for field in SCHEMA if field.name in wanted])
    with ThreadPoolExecutor(1 if folder.is_local else 32) as threads:
        tables = threads.map(lambda name: from_parquet(folder.read(name), schema.names), names)
        table = pa.concat_tables([schema.empty_table(), *(t.cast(schema) for t in tables if t)])
    rows, failed = table["row"].to_numpy(), table["error"].is_valid().to_numpy()
    # An answer stands before a failure, and a later try before an earlier one.
    order = np.lexsort((-table["run_seconds"].to_numpy(), failed, rows))
    return table.take(order[np.unique(rows[order], return_index=True)[1]])


def write_merged(folder: RunFolder, chunk: int, table: pa.Table) -> None:
    name = part_name(chunk, f"merged-{uuid.uuid4().hex[:8]}")
    folder.write(name, [to_parquet(table)], durable=True)


def merge_parts(location: str, chunk: int) -> None:
    """Joins a chunk's parts into one file.

    So that a large run has few files. A kill midway leaves rows twice, which does no harm.
    """
    folder = RunFolder(location)
    if len(names := parts_by_chunk(folder)[chunk]) > 1:
        write_merged(folder, chunk, read_parts(folder, names, *SCHEMA.names))
        with ThreadPoolExecutor(1 if folder.is_local else 32) as threads:
            list(threads.map(folder.remove, names))
