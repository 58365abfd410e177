"""What identifies a run, where it goes by default, and whether a folder holds the same one."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from volcano_ray import storage
from volcano_ray.batch.pool import Pool
from volcano_ray.errors import InputError, SampleError
from volcano_ray.images import load_image
from volcano_ray.inputs.questions import Questions
from volcano_ray.models.repository import Repository
from volcano_ray.runs.folder import RunFolder
from volcano_ray.sample import ImageSource, Outcome, Sample
from volcano_ray.settings import ModelSettings, flag, home_folder

_SPEED_ONLY = ("device", "kv_memory", "threads", "concurrency")
_MODELS = ("model", "model_base", "vision_tower")
_ROW_DIGEST = 12  # hex digits


def identify(task: str, model: ModelSettings | None, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest: all that can change a result, and no path that a job's upload would change."""
    settings = {k: v for k, v in asdict(model).items() if k not in _SPEED_ONLY} if model else {}
    used = [key for key in _MODELS if settings.get(key) and not settings["endpoint"]]
    revisions = {key: Repository(settings[key]).revision() for key in used if key != "model"}
    return {
        "task": task,
        "settings": settings | dict(chosen),
        "revisions": {"model": settings["revision"], **revisions} if used else {},
    }


def describe(task: str, pool: Pool, questions: Questions) -> dict[str, Any]:
    rows = "".join(map(_row_digest, questions.samples))
    # Local images are compared by their content, so they may move. Others go by their folder.
    inputs = {"rows": rows, "images": questions.distant_root()}
    return identify(task, pool.model, asdict(pool.method)) | inputs


def claim(
    folder: RunFolder,
    manifest: Mapping[str, Any],
    *,
    is_begun: bool,
    changed_input: Callable[[Mapping[str, Any]], list[str]] = lambda _: [],
) -> None:
    """A folder in which nothing was finished, on a mistyped setting say, has nothing to protect."""
    saved = folder.manifest()
    if saved and is_begun and (differences := _differences(saved, manifest) + changed_input(saved)):
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(
            f"{folder.location} holds a different run:{listed}\n"
            "Undo that to resume it, or choose another --out."
        )
    folder.write_manifest(manifest)


def reopen(
    folder: RunFolder, manifest: dict[str, Any], questions: Questions
) -> tuple[dict[int, Outcome], float]:
    """Claims the folder of a run. Gives its answered rows, and the seconds spent on them."""
    saved = folder.manifest()
    done, seconds = folder.progress() if saved else ({}, 0.0)
    manifest["dtypes"] = saved["dtypes"] if saved and done else []

    def changed_input(saved: Mapping[str, Any]) -> list[str]:
        rows = _changed_rows(saved["rows"], manifest["rows"], questions)
        return rows or _changed_images(questions, done)

    claim(folder, manifest, is_begun=bool(done), changed_input=changed_input)
    return done, seconds


def run_location(out: str | None, manifest: Mapping[str, Any]) -> str:
    runs = home_folder() / "runs"
    if out is None:
        settings = manifest["settings"]
        identity = json.dumps([_comparable(manifest), manifest.get("rows")], sort_keys=True)
        parts = manifest["task"], PurePath(settings.get("model", "")).name, settings.get("mode")
        name = re.sub(r"[^A-Za-z0-9_.+-]", "_", "-".join(filter(None, parts)))
        return str(runs / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
    location = storage.absolute(out)
    # `ray job submit --working-dir` runs in a temporary copy, which Ray deletes.
    if copy := re.match(r".*/runtime_resources/working_dir_files(/[^/]+)?/?", location):
        return str(runs / location[copy.end() :])
    return location


def _changed_rows(before: str, after: str, questions: Questions) -> list[str]:
    if len(before) != len(after):
        counts = len(before) // _ROW_DIGEST, len(after) // _ROW_DIGEST
        return ["the input had {} rows and now has {} (--limit, or the data)".format(*counts)]
    if before == after:
        return []
    row = next(at for at, digit in enumerate(before) if digit != after[at]) // _ROW_DIGEST
    return [f"the input differs at row {row + 1} (id {questions.samples[row].id})"]


def _changed_images(questions: Questions, done: Mapping[int, Outcome]) -> list[str]:
    """Answers are kept only if the local files behind them have not changed."""
    answered: dict[ImageSource, str] = {}
    for row, outcome in done.items():
        answered.update(zip(questions.samples[row].images, outcome.image_digests, strict=True))

    def change(source: ImageSource) -> str | None:
        path = questions.address(source)
        if not isinstance(path, str) or not os.path.isabs(path) or not os.path.exists(path):
            return None  # embedded, remote, or on a disk that only the workers see
        try:
            same = load_image(path).digest == answered[source]
        except SampleError as error:
            return str(error)
        return None if same else f"the input image {path} has changed"

    with ThreadPoolExecutor() as threads:
        return [each for each in threads.map(change, answered) if each][:3]


def _differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    then, now = _comparable(saved), _comparable(wanted)
    return [
        f"{'the task' if key == 'task' else flag(key)} was {then[key]!r} and is now {now[key]!r}"
        for key in now
        if key in then and then[key] != now[key]
    ]


def _comparable(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A model counts with its revision. A folder counts by that alone, so that it may move."""
    settings = {key: value for key, value in manifest["settings"].items() if key != "revision"}
    for key, revision in manifest["revisions"].items():
        name = "a folder" if os.path.isabs(settings[key]) else settings[key]
        settings[key] = f"{name} at revision {revision[:12]}"
    if images := manifest.get("images"):
        settings["images"] = images
    return {"task": manifest["task"], **settings}


def _row_digest(sample: Sample) -> str:
    messages = [(m.role, m.text, m.images) for m in sample.messages]
    row = [sample.id, messages, sample.system, sample.columns, sample.overrides]
    text = json.dumps(row, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:_ROW_DIGEST]
