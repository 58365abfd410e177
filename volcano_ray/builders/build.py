"""What the builders share: a folder, resumable stages on Ray Data, and an account of drops."""

import asyncio
import hashlib
import json
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from volcano_ray.builders.teacher import Ask, Dropped, Teacher
from volcano_ray.core import storage
from volcano_ray.core.errors import InputError, SampleError, VolcanoError
from volcano_ray.runs import identity
from volcano_ray.runs.folder import SUMMARY_FORMAT, RunFolder, json_line
from volcano_ray.runtime.cluster import connect
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import this_node
from volcano_ray.runtime.packed import PackedWorker, dataset_of, values_of
from volcano_ray.runtime.watcher import Watcher

# Takes a unit of work, and the teacher if there is one. Gives what JSON can hold.
Maker = Callable[[Any, Any], Awaitable[Any]]

_UNITS_IN_A_BLOCK = {"with a teacher": 16, "alone": 1024}
_BLOCKS_AT_ONCE = 16


class Build:
    def __init__(
        self, folder: RunFolder, task: str, teacher: Teacher | None, watcher: Watcher
    ) -> None:
        self.folder = folder
        self._task, self._teacher, self._watcher = task, teacher, watcher
        self._began = time.monotonic()
        self._drops: list[dict[str, Any]] = []
        self._resumed = 0

    def drop(self, id: object, reason: str, error: str | None = None) -> None:
        """Records that an item is left out. With an `error` it counts as failed."""
        self._drops.append({"id": id, "reason": reason, "error": error})

    def make(self, stage: str, maker: Maker, units: Mapping[str, Any]) -> dict[str, Any]:
        """What each unit gave, in order. Results and drops are saved; failures are tried again."""
        done = self._saved(stage)
        # By content, so that a unit that has changed since is made again.
        keys = {id: digest([id, unit], 32) for id, unit in units.items()}
        pending = [(keys[id], unit) for id, unit in units.items() if keys[id] not in done]
        finished = len(units) - len(pending)
        self._resumed += finished
        self._watcher.begin(stage, finished, len(units))
        for results in self._run(maker, pending) if pending else ():
            final = {key: each for key, each in results.items() if "error" not in each}
            self.folder.write(f"parts/{stage}/{uuid.uuid4().hex}.json", [json_line(final)])
            done |= results
            finished += len(results)
            self._watcher.advance(finished)
        for id, key in keys.items():
            if "made" not in done[key]:
                self.drop(id, **done[key])
        return {id: done[key]["made"] for id, key in keys.items() if "made" in done[key]}

    def finish(
        self, samples: int, files: Mapping[str, bytes], images: str | None = None, **counts: Any
    ) -> dict[str, Any]:
        """Writes the built files and the summary.

        With no `files`, nothing could be built. `images` is the folder that they refer to.
        """
        self.folder.write("dropped.jsonl", map(json_line, self._drops))
        summary = {
            "format": SUMMARY_FORMAT,
            "task": self._task,
            "out": self.folder.location,
            "samples": samples,
            "failed": sum(bool(drop["error"]) for drop in self._drops),
            "dropped": dict(Counter(drop["reason"] for drop in self._drops)),
            "metrics": {},
            "groups": {},
            "official": None,
            "built": counts,
            "files": list(files),
            "images": images,
            "resumed": self._resumed,
            "timings": {"total_seconds": time.monotonic() - self._began},
        }
        self._watcher.account(summary)
        if not files:
            fault = VolcanoError if summary["failed"] else InputError
            raise fault(f"nothing could be built: see {self.folder.location}/dropped.jsonl")
        for name, content in files.items():
            self.folder.write(name, [content])
        self.folder.write_summary(summary)
        return summary

    def _saved(self, stage: str) -> dict[str, Any]:
        done: dict[str, Any] = {}
        for name in storage.list_files(f"{self.folder.location}/parts/{stage}"):
            try:
                done |= json.loads(self.folder.read(f"parts/{stage}/{name}") or "")
            except ValueError:  # cut short by a power failure; its units are made again
                continue
        return done

    def _run(self, maker: Maker, pending: list[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
        connect()
        from ray.data import ActorPoolStrategy

        teacher = self._teacher
        size = _UNITS_IN_A_BLOCK["with a teacher" if teacher else "alone"]
        blocks = (dict(pending[at : at + size]) for at in range(0, len(pending), size))
        keys = Keys(*teacher.credentials.variables()) if teacher else Keys()
        made = dataset_of(blocks).map_batches(
            _Worker,
            batch_size=None,
            batch_format="pyarrow",
            fn_constructor_args=(maker, teacher, self.folder.location, keys),
            # One actor bounds the calls to the teacher. On this node, it can save their replies.
            compute=ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE),
            num_cpus=0,
            label_selector=this_node(),
        )
        return values_of(made)


@contextmanager
def building(
    task: str,
    chosen: Mapping[str, Any],
    drops: Iterable[tuple[str, str]],
    out: str | None,
    teacher: Teacher | None,
    watcher: Watcher,
) -> Iterator[Build]:
    """Opens a build's folder.

    `chosen` is all that decides the result, by flag. `drops` were left out on reading.
    """
    manifest = identity.identify(task, None, {**chosen, "teacher": teacher and teacher.name})
    with identity.claimed(
        "build", out, manifest, lambda it: storage.is_folder(f"{it.location}/parts")
    ) as folder:
        watcher.announce(folder.location, None)
        if teacher and not folder.read("summary.json"):
            teacher.replies.check_endpoint()
        build = Build(folder, task, teacher, watcher)
        for id, reason in drops:
            build.drop(id, reason)
        yield build


def digest(value: object, length: int = 12) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:length]


class _Worker(PackedWorker):
    def start(self, maker: Maker, teacher: Teacher | None, folder: str, keys: Keys) -> None:
        keys.install()
        self._maker, self._ask = maker, teacher and Ask(teacher.replies, folder)

    async def handle(self, value: Any, pickled: bytes) -> object:
        results = await asyncio.gather(*map(self._result, value.values()))
        return dict(zip(value, results, strict=True))

    async def _result(self, unit: Any) -> dict[str, Any]:
        try:
            return {"made": await self._maker(unit, self._ask)}
        except Dropped as reason:
            return {"reason": str(reason)}
        except SampleError as error:
            return {"reason": "the teacher's endpoint failed", "error": str(error)}
