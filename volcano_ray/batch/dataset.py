"""The Python interface to batch inference: a Ray Dataset in, a Ray Dataset out."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from volcano_ray.batch.worker import DatasetWorker
from volcano_ray.core import storage
from volcano_ray.core.sample import carried_name
from volcano_ray.core.settings import ModelSettings, take
from volcano_ray.data.columns import ColumnNames, DatasetColumnNames
from volcano_ray.methods.settings import Defaults, MethodSettings
from volcano_ray.runtime.cluster import connect
from volcano_ray.runtime.grouping import BlockSize, group
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.packed import packed
from volcano_ray.runtime.pool import plan_pool

if TYPE_CHECKING:
    from ray.data import Dataset

_ROWS_GROUPED = 2048  # by image, as they stream. Each may hold its image
_ROWS_IN_SMALLEST_BLOCKS = 256  # more get larger blocks, as each costs Ray some milliseconds


def answer(
    dataset: Dataset,
    model: str | os.PathLike[str] | None = None,
    *,
    images: str | os.PathLike[str] = ".",
    image_column: str | None = None,
    question_column: str | None = None,
    replicas: int | None = None,
    **settings: Any,
) -> Dataset:
    """Adds `answer`, `error` and `trace` (JSON text) to each row. Rows come back in any order.

    Rows are those of `volcano-ray run`, with paths relative to `images`. `image_column` and
    `question_column` are as its flags, but rename nothing. The other keywords are those of
    `ModelSettings` and `MethodSettings`.
    """
    settings["model"] = None if model is None else os.fspath(model)
    model_settings, method = take(ModelSettings, settings), MethodSettings(**settings)
    connect()
    pool = plan_pool(model_settings, replicas)
    method = Defaults.of(pool.model).fill(method)
    root = storage.absolute(images)
    columns = DatasetColumnNames(image=image_column, question=question_column)
    pack = partial(_pack, columns=columns, root=root, size=pool.block_size)
    blocks = dataset.map_batches(pack, batch_size=_ROWS_GROUPED, batch_format="pyarrow")
    blocks = blocks.repartition(target_num_rows_per_block=1, strict=True)
    return pool.map(blocks, DatasetWorker, method, SharedPaths.among(pool.model, ()))


def _pack(table: pa.Table, columns: ColumnNames, root: str, size: BlockSize) -> pa.Table:
    """Groups rows by image, and packs each group as one row."""
    names = table.column_names
    rows = table.to_pylist()
    columns.check("the dataset", rows[0])
    samples = [columns.sample("", columns.suiting(row).usual(row)).located(root) for row in rows]
    table = table.rename_columns([carried_name(name, names) for name in names])
    growth = max(len(samples) // _ROWS_IN_SMALLEST_BLOCKS, 1)
    blocks = group(dict(enumerate(samples)), size._replace(least=size.least * growth))
    return pa.concat_tables(packed(([samples[at] for at in b], table.take(b))) for b in blocks)
