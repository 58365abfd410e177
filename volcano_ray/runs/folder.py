"""The run folder: what was asked, the answers so far, and the final files."""

import base64
import fcntl
import json
import math
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import pyarrow as pa
from pyarrow import fs

from volcano_ray import storage
from volcano_ray.errors import InputError, VolcanoError
from volcano_ray.sample import Outcome, Sample, carried_name

FORMAT = 1
MANIFEST = "run.json"
_LEASE, _LEASE_SECONDS = ".lock", 60


class RunFolder:
    def __init__(self, location: str, kind: str = "run") -> None:
        """`kind` is "run", "build" or "training". One kind is never written over another."""
        self.location, self._kind = location, kind
        self._filesystem, self._path = storage.resolve(location)
        self._is_local = isinstance(self._filesystem, fs.LocalFileSystem)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        try:
            self._filesystem.create_dir(self._path)
        except OSError as error:
            raise InputError(f"cannot create the run folder {self.location}: {error}") from error
        if not self._is_local:
            with self._leased():
                yield
            return
        lease: AbstractContextManager[None] = nullcontext()
        handle = os.open(self._path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(f"another run is writing to {self.location}") from error
            except OSError:
                lease = self._leased()  # some network filesystems have no locks
            with lease:
                yield
        finally:
            os.close(handle)

    @contextmanager
    def _leased(self) -> Iterator[None]:
        """A file that its holder renews. That of a killed run lapses."""
        self.manifest()  # a folder that is not ours gets no file of ours
        held = self._filesystem.get_file_info(f"{self._path}/{_LEASE}")
        is_held = held.is_file and time.time() - held.mtime.timestamp() < _LEASE_SECONDS
        mine, released = uuid.uuid4().hex.encode(), threading.Event()
        if not is_held:
            self.write(_LEASE, [mine])
            time.sleep(1)  # of two that start together, the later write stands
        if is_held or self.read(_LEASE) != mine:
            raise InputError(
                f"another run is writing to {self.location}, or was killed in the last "
                f"{_LEASE_SECONDS} seconds"
            )

        def renew() -> None:
            while not released.wait(_LEASE_SECONDS / 4):
                with suppress(VolcanoError):
                    self.write(_LEASE, [mine])

        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            released.set()
            renewing.join()
            with suppress(OSError, VolcanoError):
                self.remove(_LEASE)

    def manifest(self) -> dict[str, Any] | None:
        """None for an empty folder."""
        if all(info.base_name.startswith(".") for info in storage.entries(self.location)):
            return None
        try:
            manifest = json.loads(self.read(MANIFEST) or "")
        except ValueError:
            manifest = {}
        is_ours = isinstance(manifest, dict) and manifest.get("tool") == "volcano-ray"
        if not is_ours or manifest.get("kind", "run") != self._kind:
            raise InputError(
                f"{self.location} holds files and is not a {self._kind} folder: "
                "choose another --out"
            )
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{self.location} was written by a newer volcano-ray: upgrade to open it"
            )
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        marks = {"tool": "volcano-ray", "format": FORMAT, "kind": self._kind}
        self.write(MANIFEST, [_json({**marks, **manifest})])

    def progress(self) -> tuple[dict[int, Outcome], float]:
        """The answered rows, and the seconds spent. Failed rows and damaged parts are left out."""
        from pyarrow import parquet

        outcomes, seconds = {}, 0.0
        for name in storage.list_files(f"{self.location}/parts"):
            content = self.read(f"parts/{name}")
            try:
                rows = parquet.ParquetFile(pa.BufferReader(content)).read().to_pylist()
            except OSError, pa.ArrowException:
                continue
            for row in rows:
                seconds = max(seconds, row["run_seconds"])
                if row["error"] is None:
                    trace, digests = json.loads(row["trace"]), tuple(row["image_digests"])
                    outcomes[row["row"]] = Outcome(row["answer"], None, trace, digests)
        return outcomes, seconds

    def write_part(
        self, samples: Sequence[Sample], outcomes: Mapping[int, Outcome], seconds: float
    ) -> None:
        from pyarrow import parquet

        digests = [each.image_digests for each in outcomes.values()]
        table = pa.table(
            {
                "row": pa.array(outcomes, pa.int64()),
                "id": [_utf8(str(samples[row].id)).decode() for row in outcomes],
                **outcome_columns(list(outcomes.values())),
                "image_digests": pa.array(digests, pa.list_(pa.string())),
                "run_seconds": [seconds] * len(outcomes),
            }
        )
        buffer = pa.BufferOutputStream()
        parquet.write_table(table, buffer)
        self.write(f"parts/{uuid.uuid4().hex}.parquet", [buffer.getvalue()])

    def write_answers(self, samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> None:
        def line(sample: Sample, outcome: Outcome) -> bytes:
            carried = {carried_name(n, sample.columns): v for n, v in sample.columns.items()}
            result = {"answer": outcome.answer, "error": outcome.error, "trace": outcome.trace}
            return json_line({"id": sample.id, **_plain(carried), **result})

        self.write("answers.jsonl", map(line, samples, outcomes, strict=True))

    def summary(self) -> dict[str, Any]:
        if saved := self.read("summary.json"):
            return json.loads(saved) | {"out": self.location}
        raise InputError(f"{self.location} is not a finished run: it has no summary.json")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write("summary.json", [_json(summary)])

    def read(self, name: str) -> bytes | None:
        return storage.read_file(f"{self.location}/{name}")

    def write(self, name: str, chunks: Iterable[bytes | pa.Buffer]) -> None:
        storage.write_file(f"{self.location}/{name}", chunks)

    def remove(self, name: str) -> None:
        if storage.is_folder(f"{self.location}/{name}"):
            self._filesystem.delete_dir(f"{self._path}/{name}")
        elif storage.exists(f"{self.location}/{name}"):
            self._filesystem.delete_file(f"{self._path}/{name}")


def outcome_columns(outcomes: Sequence[Outcome]) -> dict[str, pa.Array]:
    traces = [each.trace and json.dumps(each.trace) for each in outcomes]
    return {
        "answer": pa.array([each.answer for each in outcomes], pa.string()),
        "error": pa.array(
            [each.error and _utf8(each.error).decode() for each in outcomes], pa.string()
        ),
        "trace": pa.array(traces, pa.string()),
    }


def json_line(value: object) -> bytes:
    return _json(value, indent=None)


def _json(value: object, indent: int | None = 2) -> bytes:
    return _utf8(json.dumps(value, ensure_ascii=False, indent=indent) + "\n")


def _utf8(text: str) -> bytes:
    """A lone surrogate cannot be UTF-8, and its backslash form is also its JSON escape."""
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
