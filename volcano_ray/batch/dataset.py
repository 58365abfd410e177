"""The Python interface to batch inference: a Ray Dataset in, a Ray Dataset out."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from volcano_ray import storage
from volcano_ray.batch.grouping import image_key, pieces
from volcano_ray.batch.pool import plan_pool
from volcano_ray.batch.worker import DatasetWorker
from volcano_ray.inputs.user_files import COLUMNS, check_columns
from volcano_ray.runtime.cluster import connect
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.packed import packed
from volcano_ray.sample import Sample, carried_name, locate
from volcano_ray.settings import MethodSettings, ModelSettings, split_settings

if TYPE_CHECKING:
    from ray.data import Dataset

_KEY = "_volcano_ray_image"


def answer(
    dataset: Dataset,
    model: str | os.PathLike[str] | None = None,
    *,
    images: str | os.PathLike[str] = ".",
    replicas: int | None = None,
    **settings: Any,
) -> Dataset:
    """Adds `answer`, `error` and `trace` (JSON text) to each row. Rows come back in any order.

    Rows are those of `volcano-ray run`, with paths relative to `images`. The other keywords are
    the fields of `ModelSettings` and `MethodSettings`.
    """
    settings["model"] = None if model is None else os.fspath(model)
    model_settings, method = split_settings(settings, ModelSettings, MethodSettings)
    connect()
    pool = plan_pool(model_settings, method, replicas)
    root = storage.absolute(images)
    blocks = (
        dataset.map_batches(partial(_add_key, root=root), batch_size=None, batch_format="pyarrow")
        .sort(_KEY)  # equal keys land in one block. Unlike groupby, it needs no CPUs of its own
        .map_batches(partial(_pack, root=root), batch_size=None, batch_format="pyarrow")
        .repartition(target_num_rows_per_block=pool.block_rows, strict=True)
    )
    return pool.map(blocks, DatasetWorker, SharedPaths.among(pool.model, ()))


def _samples(table: pa.Table, root: str) -> list[Sample]:
    check_columns("the dataset", table.column_names)
    rows = table.select([name for name in table.column_names if name in COLUMNS]).to_pylist()
    return [Sample.from_row("", row).with_images(partial(locate, root=root)) for row in rows]


def _add_key(table: pa.Table, root: str) -> pa.Table:
    keys = [image_key(sample) for sample in _samples(table, root)]
    return table.append_column(_KEY, pa.array(keys, pa.string()))


def _pack(table: pa.Table, root: str) -> pa.Table:
    """One row for each image."""
    groups: dict[str, list[int]] = {}
    for index, key in enumerate(table[_KEY].to_pylist()):
        groups.setdefault(key, []).append(index)
    table = table.drop_columns(_KEY)
    table = table.rename_columns([carried_name(n, table.column_names) for n in table.column_names])
    parts = (table.take(part) for indices in groups.values() for part in pieces(indices))
    return pa.concat_tables(packed((_samples(rows, root), rows)) for rows in parts)
