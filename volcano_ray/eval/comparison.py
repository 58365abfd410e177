"""Whether one run is really better than another, and at what cost."""

from collections.abc import Sequence
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.data.tables import read_rows
from volcano_ray.eval.scoring.evaluation import paired
from volcano_ray.eval.scoring.statistics import Unit
from volcano_ray.eval.tasks import NAMES, load_task
from volcano_ray.runs.folder import SCORES_FILE, SUMMARY_FORMAT, RunFolder


def compare(locations: Sequence[str], own_task: str | None = None) -> dict[str, Any]:
    """Each later run against the first. A user's task must be named: a folder imports none."""
    (first, before), *later = (_load(storage.absolute(location)) for location in locations)
    if not own_task and first["task"] not in NAMES:
        raise InputError(
            f"{first['task']} is not a built-in task: name it with --task file.py:Name"
        )
    name, task = load_task(own_task or first["task"])
    comparisons = []
    for summary, after in later:
        if other := next((each for each in (summary, first) if each["task"] != name), None):
            raise InputError(f"{other['out']} is a run of {other['task']}, not {name}")
        found = paired(task.metrics, before, after, task.shares)
        if not found["compared"]:
            raise InputError(f"{summary['out']} and {first['out']} have no scored sample in common")
        sizes = [sum(unit.headline for unit in units) for units in (before, after)]
        comparisons.append(
            {
                **_described(summary),
                **found,
                "left_out": [size - found["compared"] for size in sizes],
                "same_judge": _judge(summary) == _judge(first),
            }
        )
    return {
        "format": SUMMARY_FORMAT,
        "task": first["task"],
        "shares": task.shares,
        "baseline": _described(first),
        "runs": comparisons,
    }


def _load(location: str) -> tuple[dict[str, Any], list[Unit]]:
    folder = RunFolder(location)
    summary = folder.summary()
    if folder.read(SCORES_FILE) is None:
        raise InputError(f"{location} has no scores. Compare runs of `eval`, once they are judged.")
    units = [Unit(**row.cells) for row in read_rows(f"{location}/{SCORES_FILE}", ())]
    return summary, units


def _described(summary: dict[str, Any]) -> dict[str, Any]:
    optional = {key: summary.get(key) for key in ("variant", "cut")}
    return {"run": summary["out"], **optional, "cost": _cost(summary)}


def _judge(summary: dict[str, Any]) -> list[str | None]:
    return [(summary.get("judge") or {}).get(key) for key in ("model", "prompt_sha256", "grades")]


def _cost(summary: dict[str, Any]) -> dict[str, float]:
    return {
        "samples": summary["samples"],
        **summary["usage"],
        "seconds": summary["timings"]["run_seconds"],
    }
