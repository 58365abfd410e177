"""The run folder: what was asked, the answers so far, and the final files."""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pyarrow as pa
from filelock import lock_descriptor
from pyarrow import fs

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.core.sample import Outcome

FORMATS = {"run": 2, "build": 1, "training": 1}
SUMMARY_FORMAT = 1
MANIFEST = "run.json"
SCORES_FILE, CASES_FILE, REPORT_FILE = "scores.jsonl", "cases.jsonl", "report.html"
_encode = json.JSONEncoder(ensure_ascii=False).encode
_LEASE, _LEASE_SECONDS = ".lock", 60


class RunFolder:
    def __init__(self, location: str, kind: str = "run") -> None:
        """`kind` is "run", "build" or "training". One kind is never written over another."""
        self.location, self._kind = location, kind
        self._filesystem, self._path = storage.resolve(location)
        self.is_local = isinstance(self._filesystem, fs.LocalFileSystem)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        try:
            self._filesystem.create_dir(self._path)
        except OSError as error:
            raise InputError(f"cannot create the run folder {self.location}: {error}") from error
        with ExitStack() as held:
            if not self._lock_natively(held):
                held.enter_context(self._leased())
            yield

    def _lock_natively(self, held: ExitStack) -> bool:
        """Locks the folder itself, which leaves no file. False where the storage has no locks."""
        if self.is_local:
            held.callback(os.close, handle := os.open(self._path, os.O_RDONLY))
            with suppress(OSError):  # some network filesystems have none
                if not lock_descriptor(handle, blocking=False):
                    raise InputError(f"another run is writing to {self.location}")
                return True
        return False

    @contextmanager
    def _leased(self) -> Iterator[None]:
        """Holds a lease: a file that is renewed while the run lives, and lapses if it is killed."""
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
        """The content of run.json, or None for an empty folder. Anyone else's is refused."""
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
        if manifest["format"] > FORMATS[self._kind]:
            raise InputError(
                f"{self.location} was written by a newer volcano-ray: upgrade to open it"
            )
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        marks = {"tool": "volcano-ray", "format": FORMATS[self._kind], "kind": self._kind}
        self.write(MANIFEST, [_json({**marks, **manifest})], durable=True)

    def summary(self) -> dict[str, Any]:
        if saved := self.read("summary.json"):
            try:
                return json.loads(saved) | {"out": self.location}
            except (ValueError, TypeError) as error:
                raise InputError(f"{self.location}/summary.json is damaged: {error}") from error
        raise InputError(f"{self.location} is not a finished run: it has no summary.json")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write("summary.json", [_json(summary)])

    def read(self, name: str) -> bytes | None:
        return storage.read_file(f"{self.location}/{name}")

    def write(
        self, name: str, chunks: Iterable[bytes | pa.Buffer], *, durable: bool = False
    ) -> None:
        storage.write_file(f"{self.location}/{name}", chunks, durable=durable)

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
            [each.error and utf8(each.error).decode() for each in outcomes], pa.string()
        ),
        "trace": pa.array(traces, pa.string()),
    }


def json_line(value: object) -> bytes:
    return utf8(_encode(value) + "\n")


def _json(value: object) -> bytes:
    return utf8(json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def utf8(text: str) -> bytes:
    """Encodes text. A lone surrogate takes its backslash form, which is also its JSON escape."""
    return text.encode(errors="backslashreplace")
