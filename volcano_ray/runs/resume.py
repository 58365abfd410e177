"""Opens a run's folder, and finds from it what is left to do."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.data.chunks import Chunk, Source
from volcano_ray.runs import identity
from volcano_ray.runs.changes import ImageCheck, InputChanged, same_chunks
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runs.index import Index
from volcano_ray.runs.migration import OldRun
from volcano_ray.runs.parts import PARTS, parts_by_chunk, read_parts

type Offsets = dict[int, np.ndarray]  # of rows within their chunk, by the chunk's number


@dataclass
class Backlog:
    """Rows that were read and have no answer, and through `index` those not yet read."""

    index: Index
    untried: Offsets = field(default_factory=dict)
    failed: Offsets = field(default_factory=dict)
    answered: int = 0
    seconds: float = 0.0  # spent on answering so far

    def __bool__(self) -> bool:
        return bool(self.untried or self.failed or self.index.end)


def reopen(folder: RunFolder, manifest: dict[str, Any], source: Source, head: Chunk) -> Backlog:
    """Refuses the folder if it holds answers of another run. Completes `manifest`, and saves it."""
    saved = folder.manifest() or {}
    old = OldRun(folder, saved) if saved.get("format") == 1 else None
    manifest |= {"dtypes": [], "input": {"stamp": source.stamp()}}
    if not (old.is_begun if old else saved and _is_begun(folder)):
        return _begin(folder, manifest, head)
    differences = identity.differences(saved, manifest)
    try:
        if old:
            mixing = _mixing(saved := old.manifest, manifest)
            is_stuck = bool(mixing) and not old.is_finished
            old.upgrade(source, head, only_compare=bool(differences) or is_stuck)
            identity.refuse(folder, differences)
            if is_stuck:
                raise _cannot_resume(folder, mixing)
            saved = folder.manifest() or {}
        index = _same_index(folder, saved, manifest, source, head)
    except InputChanged as change:
        differences.append(str(change))
    identity.refuse(folder, differences)
    backlog = _survey(folder, index, source)
    if mixing := _mixing(saved, manifest):
        if backlog.untried or index.end:
            raise _cannot_resume(folder, mixing)
        if backlog.failed:
            logging.getLogger(__name__).warning("Failed rows are not tried again: %s.", mixing)
            backlog.failed.clear()
    manifest["settings"]["dtype"] = saved["settings"]["dtype"]
    manifest |= {k: saved[k] for k in ("dtypes", "method_version", "upgraded") if k in saved}
    if manifest["input"]["stamp"] != saved["input"].get("stamp"):
        folder.write_manifest(manifest | {"input": {}})  # nothing vouches for half-new positions
    index.save()
    folder.write_manifest(manifest)
    return backlog


def _mixing(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """Why new answers would not be of a kind with the saved ones."""
    if len(dtypes := saved.get("dtypes", ())) > 1:
        return f"its answers are in both {' and '.join(dtypes)}"
    if (then := saved["method_version"]) != (now := wanted["method_version"]):
        mode = saved["settings"]["mode"]
        return f"its answers are from version {then} of {mode}, and version {now} gives others"
    return None


def _cannot_resume(folder: RunFolder, reason: str | None) -> InputError:
    return InputError(
        f"{folder.location} cannot be resumed: {reason}. It is left as it was. "
        "Choose another --out, or finish it with the release that began it."
    )


def _is_begun(folder: RunFolder) -> bool:
    """Whether any row has an answer. A folder with none may be taken over by another run."""
    parts = parts_by_chunk(folder).values()
    return any(read_parts(folder, [name])["error"].null_count for names in parts for name in names)


def _begin(folder: RunFolder, manifest: dict[str, Any], head: Chunk) -> Backlog:
    folder.remove(PARTS)
    Index.clear(folder)
    folder.write_manifest(manifest)
    (index := Index(folder.location)).record(head)
    return Backlog(index, untried={0: np.arange(len(head.samples))})


def _same_index(
    folder: RunFolder, saved: dict[str, Any], manifest: dict[str, Any], source: Source, head: Chunk
) -> Index:
    """The run's index, once the input is known to be the same.

    The saved one or, if the same rows were saved anew, one with their new positions.
    """
    index, then, now = Index.saved_in(folder), saved["input"], manifest["input"]
    if not index.spans:
        raise VolcanoError(f"{folder.location} has lost its record of the input, chunks.json")
    if head.end and now["stamp"] and now["stamp"] == then.get("stamp"):
        now["digest"] = then.get("digest")
        return index
    if head.end and then.get("digest"):
        now["digest"] = source.digest()
        if now["digest"] == then["digest"]:
            return index
    moved = Index(folder.location)
    for chunk in same_chunks(source, head, index.digests(), index.rows, was_all=not index.end):
        moved.add(chunk)
    if index.end and then.get("digest"):
        raise InputChanged(f"the input's first {index.rows} rows are the same, but not its bytes")
    return moved


def _survey(folder: RunFolder, index: Index, source: Source) -> Backlog:
    backlog, parts = Backlog(index), parts_by_chunk(folder)
    images = ImageCheck(index, source.roots)
    for number, span in enumerate(index.spans):
        results = read_parts(folder, parts[span.start.row], *images.COLUMNS)
        answered = results.filter(results["error"].is_null())
        identity.refuse(folder, images.changes(span, answered)[:3])
        tried = results["row"].to_numpy() - span.start.row
        failed = tried[results["error"].is_valid().to_numpy()]
        untried = np.delete(np.arange(span.rows), tried)
        for kind, offsets in ((backlog.untried, untried), (backlog.failed, failed)):
            if len(offsets):
                kind[number] = offsets.astype(np.min_scalar_type(span.rows))
        backlog.answered += len(answered)
        backlog.seconds = float(results["run_seconds"].to_numpy().max(initial=backlog.seconds))
    return backlog
