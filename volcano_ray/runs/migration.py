"""Brings a run folder of format 1 to format 2.

Format 1 has every row's digest in `run.json`, and parts that hold rows from all over the input.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from volcano_ray.core import storage
from volcano_ray.core.extraction import read_letter
from volcano_ray.data.chunks import DIGEST_LENGTH, Chunk, Source, row_digest
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.runs.changes import InputChanged, same_chunks
from volcano_ray.runs.folder import MANIFEST, RunFolder
from volcano_ray.runs.identity import differences
from volcano_ray.runs.index import Index
from volcano_ray.runs.parquet_files import from_parquet
from volcano_ray.runs.parts import PARTS, SCHEMA, write_merged


class OldRun:
    def __init__(self, folder: RunFolder, saved: Mapping[str, Any]) -> None:
        self._folder, self._saved = folder, saved
        self._names = storage.list_files(f"{folder.location}/{PARTS}")
        tables = (from_parquet(folder.read(f"{PARTS}/{name}")) for name in self._names)
        self._results = pa.concat_tables([SCHEMA.empty_table(), *(_part(t) for t in tables if t)])

    @property
    def is_begun(self) -> bool:
        return self._results["error"].null_count > 0

    @property
    def is_finished(self) -> bool:
        """Every row has been tried."""
        return len(self._results["row"].unique()) * DIGEST_LENGTH >= len(self._saved["rows"])

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """Its manifest, with a method version: 2 if that would give the same answers."""
        mode = self._saved["settings"]["mode"]
        traces = (json.loads(trace.as_py()) for trace in self._results["trace"].drop_null())
        is_as_2 = "volcano" in mode and all(map(_is_as_in_version_2, traces))
        return {**self._saved, "method_version": 2 if is_as_2 else 1}

    def upgrade(self, source: Source, head: Chunk, *, only_compare: bool) -> None:
        """Rewrites the folder in format 2. It stays whole in format 1 until the last step."""
        folder, index = self._folder, Index(self._folder.location)
        for chunk in _same_chunks(self._saved["rows"], source, head):
            if not only_compare:
                index.write_rows(chunk)
                index.add(chunk)
        if only_compare:
            return
        index.save()
        for (first, _, _), rows, _ in index.spans:
            is_inside = (pc.field("row") >= first) & (pc.field("row") < first + rows)
            if results := self._results.filter(is_inside):
                write_merged(folder, first, results)
        kept = {key: value for key, value in self.manifest.items() if key not in ("format", "rows")}
        folder.write_manifest(
            kept | {"input": {"stamp": source.stamp()}, "upgraded": _mark(source, head)}
        )
        for name in self._names:
            folder.remove(f"{PARTS}/{name}")


def _is_as_in_version_2(trace: Mapping[str, Any]) -> bool:
    """Whether version 2 of the loop would have given this trace too.

    Version 2 reads decisions better, and shows a composed loop what the user said earlier.
    """
    if trace.get("tokens") and trace.get("rounds"):  # RVD ran, so there was a history
        return False
    best = trace.get("initial", "")
    for each in trace.get("rounds", ()):
        for vote in each["votes"]:
            options = dict.fromkeys("AB", best) | {vote["revision_is"]: each["revision"]}
            wins = read_letter(vote["reply"], options) == vote["revision_is"]
            if wins != (vote["choice"] == vote["revision_is"]):
                return False
        best = each["revision"]
    return True


def with_earlier_defaults(method: MethodSettings, folder: RunFolder) -> MethodSettings:
    """A run of format 1 keeps the defaults that it began with."""
    saved = folder.manifest() or {}
    if not (OldRun(folder, saved).is_begun if saved.get("format") == 1 else "upgraded" in saved):
        return method
    mode = saved["settings"]["mode"]
    if method.mode and not method.mode.is_built_in:
        return method
    mode = method.mode or (mode if mode in ("rvd", "volcano+rvd") else None)
    return replace(method, mode=mode, options={"decide": "random-order", **method.options})


def _part(table: pa.Table) -> pa.Table:
    if "image_stamps" not in table.column_names:  # an upgrade that was cut short has left some
        unknown = [[0] * len(each) for each in table["image_digests"].to_pylist()]
        table = table.append_column("image_stamps", pa.array(unknown, pa.list_(pa.uint64())))
    return table.select(SCHEMA.names).cast(SCHEMA)


def _same_chunks(rows: str, source: Source, head: Chunk) -> Iterator[Chunk]:
    digests = (rows[at : at + DIGEST_LENGTH] for at in range(0, len(rows), DIGEST_LENGTH))
    return same_chunks(source, head, digests, len(rows) // DIGEST_LENGTH, was_all=True)


def _mark(source: Source, head: Chunk) -> str:
    return row_digest(f"{''.join(head.digests)} {source.extent()}")


def earlier_location(
    location: str, manifest: Mapping[str, Any], source: Source, head: Chunk
) -> str:
    """The default folder of the same run in format 1, or else `location`.

    Format 1 gave a default folder another name, after every row and every method's options.
    """
    path = Path(location)
    for folder in () if path.exists() else path.parent.glob(f"{path.name.rpartition('-')[0]}-*"):
        with suppress(OSError, ValueError, KeyError, InputChanged):
            saved = json.loads((folder / MANIFEST).read_bytes())
            if not differences(saved, manifest) and saved.get("images") == manifest["images"]:
                if saved.get("upgraded") != _mark(source, head):
                    deque(_same_chunks(saved["rows"], source, head), maxlen=0)
                return str(folder)
    return location
