"""What identifies a run, where it goes by default, and whether a folder holds the same one."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import decode_source
from pathlib import Path, PurePath
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.method import Method, Mode
from volcano_ray.core.settings import ModelSettings, flag, home_folder
from volcano_ray.core.trace import jsonable
from volcano_ray.data.chunks import Chunk, Source
from volcano_ray.methods.settings import UNRECORDED, MethodSettings
from volcano_ray.models.loading.repository import Repository
from volcano_ray.runs.folder import RunFolder

_SPEED_ONLY = ("device", "kv_memory", "threads", "concurrency", "trust_remote_code")
# Recorded only where they differ from these, so that a run's default folder keeps its name.
_IMPLIED = {"quantize": None, "backend": "engine", "max_pixels": None}
_MODELS = ("model", "model_base", "vision_tower")


def identify(task: str, model: ModelSettings | None, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest: all that can change a result, and no path that a job's upload would change."""
    settings = {k: v for k, v in asdict(model).items() if k not in _SPEED_ONLY} if model else {}
    settings = {
        k: v for k, v in settings.items() if k not in _IMPLIED or v not in (None, _IMPLIED[k])
    }
    used = [key for key in _MODELS if settings.get(key) and not settings["endpoint"]]
    revisions = {key: Repository(settings[key]).revision() for key in used if key != "model"}
    return {
        "task": task,
        "settings": settings | dict(chosen),
        "revisions": {"model": settings["revision"], **revisions} if used else {},
    }


def describe(
    task: str, model: ModelSettings, method: MethodSettings, source: Source, head: Chunk
) -> dict[str, Any]:
    """The manifest of a run of `source`.

    Local images are compared by their content, so they may move. Others go by their folder.
    """
    root = source.roots[0]
    is_distant = root and not os.path.isdir(root)
    is_used = is_distant and any(path.startswith(root) for _, path in head.paths(source.roots))
    assert method.mode
    # `eval` with several modes gives each row its own.
    own = (each.overrides for each in head.samples if isinstance(each.overrides.get("mode"), Mode))
    modes = {each["mode"]: each["options"] for each in own} or {method.mode: method.options}
    sources = {
        each.name: _source(each, options)
        for mode, options in modes.items()
        for each in mode.methods
        if not each.is_built_in
    }
    chosen = method.recorded(with_unused="mode" in head.samples[0].overrides)
    chosen |= jsonable(
        {k: v for mode, own in modes.items() for k, v in own.items() if k in mode.parameters}
    )
    return identify(task, model, chosen | {"mode": ",".join(map(str, modes))}) | {
        "images": root if is_used else None,
        "method_version": 1 + sum(mode.version - 1 for mode in modes),
        "method_sources": sources,
    }


def _source(method: Method, options: Mapping[str, Any]) -> dict[str, Any]:
    """What a run records of a user's method.

    Its own module is kept whole. Its imports and options' files may hold keys, so are only hashed.
    """
    own = next((file for file in method.sources if file.module == method.function.__module__), None)
    texts = sorted(decode_source(file.content) for file in method.sources)
    digest = hashlib.sha256(ascii(texts).encode())
    for path in map(options.get, method.parameters):
        if isinstance(path, Path) and path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return {
        "sha256": digest.hexdigest(),
        "source": own and decode_source(own.content),
    }


@contextmanager
def claimed(
    kind: str, out: str | None, manifest: Mapping[str, Any], is_begun: Callable[[RunFolder], object]
) -> Iterator[RunFolder]:
    """Locks the folder of a build or a training run, and refuses one that holds another's work.

    One in which nothing was finished, on a mistyped setting say, has nothing to protect.
    """
    folder = RunFolder(run_location(out, manifest), kind)
    with folder.locked():
        if (saved := folder.manifest()) and is_begun(folder):
            then, now = saved.get("image_content"), manifest.get("image_content")
            refuse(folder, differences(saved, manifest))
            if then and now and then != now:
                refuse(folder, ["the content of the images has changed"])
            manifest = {**manifest, "image_content": then} if then else manifest
        folder.write_manifest(manifest)
        yield folder


def refuse(folder: RunFolder, differences: Sequence[str]) -> None:
    """Raises an InputError that lists the differences, if there are any."""
    if listed := "".join(f"\n  {difference}" for difference in differences):
        raise InputError(
            f"{folder.location} holds a different run:{listed}\n"
            "Undo that to resume it, or choose another --out."
        )


def run_location(out: str | None, manifest: Mapping[str, Any], rows: str | None = None) -> str:
    """The full path of `out`, or a default named after the manifest and the `rows`."""
    runs = home_folder() / "runs"
    if out is None:
        settings = manifest["settings"]
        identity = json.dumps([_comparable(manifest), rows], sort_keys=True)
        parts = manifest["task"], PurePath(settings.get("model", "")).name, settings.get("mode")
        name = re.sub(r"[^A-Za-z0-9_.+-]", "_", "-".join(filter(None, parts)))
        return str(runs / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
    location = storage.absolute(out)
    # `ray job submit --working-dir` runs in a temporary copy, which Ray deletes.
    if copy := re.match(r".*/runtime_resources/working_dir_files(/[^/]+)?/?", location):
        return str(runs / location[copy.end() :])
    return location


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    then, now = (_IMPLIED | UNRECORDED | _comparable(each) for each in (saved, wanted))
    if (used := saved.get("dtypes")) and [now["dtype"]] in (["auto"], used):
        del now["dtype"]  # the run goes on in the one that it began in
    changed = (key for key in now if key in then and then[key] != now[key])
    return [f"{_called(key)} was {then[key]!r} and is now {now[key]!r}" for key in changed]


def _called(key: str) -> str:
    return "the task" if key == "task" else key if " " in key else flag(key)


def _comparable(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that must be equal for a run to resume.

    A model counts with its revision. A folder counts by that alone, so that it may move.
    """
    settings = {
        f"the option {key}" if key in ("task", "images") else key: value
        for key, value in manifest["settings"].items()
        if key != "revision"
    }
    for key, revision in manifest["revisions"].items():
        name = "a folder" if os.path.isabs(settings[key]) else settings[key]
        settings[key] = f"{name} at revision {revision[:12]}"
    if images := manifest.get("images"):
        settings["images"] = images
    for name, source in manifest.get("method_sources", {}).items():
        settings[f"the source of {name}"] = source["sha256"][:12]
    return settings | {"task": manifest["task"]}
