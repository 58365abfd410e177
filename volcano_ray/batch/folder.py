"""The run folder: what was asked, the answers so far, and the final files."""

from __future__ import annotations

import base64
import fcntl
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyarrow import fs, parquet

from volcano_ray import storage
from volcano_ray.batch.worker import outcome_columns
from volcano_ray.errors import InputError, VolcanoError
from volcano_ray.sample import Outcome, Sample, carried_name

FORMAT = 1
_MANIFEST = "run.json"


class RunFolder:
    def __init__(self, location: str) -> None:
        self.location = location
        self._filesystem, self._path = storage.resolve(location)
        self._is_local = isinstance(self._filesystem, fs.LocalFileSystem)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it where the filesystem can."""
        try:
            self._filesystem.create_dir(self._path)
        except OSError as error:
            raise InputError(f"cannot create the run folder {self.location}: {error}") from error
        if not self._is_local:
            yield
            return
        handle = os.open(self._path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(f"another run is writing to {self.location}") from error
            except OSError:
                pass  # some network filesystems have no locks
            yield
        finally:
            os.close(handle)

    def manifest(self) -> dict[str, Any] | None:
        """None for an empty folder."""
        found = self._filesystem.get_file_info(fs.FileSelector(self._path))
        if all(info.base_name.startswith(".") for info in found):
            return None
        try:
            with storage.open_file(f"{self.location}/{_MANIFEST}") as file:
                manifest = json.loads(file.read())
        except (OSError, ValueError):
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("tool") != "volcano-ray":
            raise InputError(
                f"{self.location} holds files and is not a run folder: choose another --out"
            )
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{self.location} was written by a newer volcano-ray: upgrade to open it"
            )
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        self._write(_MANIFEST, [_json({"tool": "volcano-ray", "format": FORMAT, **manifest})])

    def outcomes(self) -> dict[int, Outcome]:
        """The answered rows. Failed rows and damaged parts are left to be done again."""
        outcomes = {}
        parts = f"{self.location}/parts"
        for name in storage.list_files(parts) if storage.is_folder(parts) else ():
            try:
                with storage.open_file(f"{parts}/{name}") as file:
                    content = file.read_buffer()
            except OSError as error:
                raise VolcanoError(f"cannot read {parts}/{name}: {error}") from error
            try:
                rows = parquet.ParquetFile(pa.BufferReader(content)).read().to_pylist()
            except (OSError, pa.ArrowException):
                continue
            for row in rows:
                if row["error"] is None:
                    trace, digests = json.loads(row["trace"]), tuple(row["image_digests"])
                    outcomes[row["row"]] = Outcome(row["answer"], None, trace, digests)
        return outcomes

    def write_part(self, samples: Sequence[Sample], outcomes: Mapping[int, Outcome]) -> None:
        digests = [each.image_digests for each in outcomes.values()]
        table = pa.table(
            {
                "row": pa.array(outcomes, pa.int64()),
                "id": [str(samples[row].id).encode(errors="replace").decode() for row in outcomes],
                **outcome_columns(list(outcomes.values())),
                "image_digests": pa.array(digests, pa.list_(pa.string())),
            }
        )
        buffer = pa.BufferOutputStream()
        parquet.write_table(table, buffer)
        self._write(f"parts/{uuid.uuid4().hex}.parquet", [buffer.getvalue()])

    def write_answers(self, samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> None:
        def line(sample: Sample, outcome: Outcome) -> bytes:
            carried = {carried_name(n, sample.columns): v for n, v in sample.columns.items()}
            result = {"answer": outcome.answer, "error": outcome.error, "trace": outcome.trace}
            return _json({"id": sample.id, **_plain(carried), **result}, indent=None)

        self._write("answers.jsonl", map(line, samples, outcomes))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write("summary.json", [_json(summary)])

    def _write(self, name: str, chunks: Iterable[bytes | pa.Buffer]) -> None:
        """Whole or not at all. Object stores are so already; a local file is renamed into place."""
        path = f"{self._path}/{name}"
        draft = f"{self._path}/.draft" if self._is_local else path
        try:
            self._filesystem.create_dir(os.path.dirname(path))
            with self._filesystem.open_output_stream(draft, buffer_size=2**20) as file:
                for chunk in chunks:
                    file.write(chunk)
            if self._is_local:
                os.replace(draft, path)
        except OSError as error:
            raise VolcanoError(f"cannot write {self.location}/{name}: {error}") from error


def _json(value: object, indent: int | None = 2) -> bytes:
    # A lone surrogate cannot be UTF-8, and its backslash form is also its JSON escape.
    text = json.dumps(value, ensure_ascii=False, indent=indent) + "\n"
    return text.encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    """A carried cell as JSON can hold it."""
    match value:
        case float() if not math.isfinite(value):
            return None
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
    return str(value)
