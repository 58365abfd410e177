"""One HTML file for one run, or for several side by side."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from volcano_ray.core import pages
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import ImageSource, Sample
from volcano_ray.core.trace import by_kind
from volcano_ray.data.questions import Questions
from volcano_ray.eval import tasks
from volcano_ray.report.photos import thumbnails
from volcano_ray.report.published import published_rows
from volcano_ray.report.source import SavedRun, sample_id, sample_of
from volcano_ray.runs.folder import REPORT_FILE, SCORES_FILE

_REFERENCES = ("label", "gt_answer", "reference", "input_answer")
Row = Mapping[str, Any]


def write_report(
    locations: Sequence[str], flags: Row | None = None, questions: Questions | None = None
) -> str:
    """Writes the report into the first run's folder, and gives its path."""
    runs = [SavedRun(location) for location in locations]
    task = runs[0].summary["task"]
    if other := next((run.summary for run in runs if run.summary["task"] != task), None):
        raise InputError(f"{other['out']} is a run of {other['task']}, not {task}")
    questions = questions or _questions(runs[0], flags or {})
    samples = {str(sample.id): sample for sample in questions.samples}
    photos: dict[ImageSource, int] = {}
    cases: dict[tuple[str, ...], dict[str, Any]] = {}
    columns: list[str] = []
    described: list[Row] = []
    published: dict[str, Row] = {}
    for run, name in zip(runs, _names(runs), strict=True):
        units = run.rows(SCORES_FILE)
        described.append(run.summary | {"name": name})
        published |= published_rows(run.summary, units)
        for row in run.rows("answers.jsonl"):
            id, variant = (
                sample_id(row),
                row.get("variant") if task not in ("run", "check") else None,
            )
            column = f"{name}, {variant}" if variant else name
            columns += [column] if column not in columns else []
            key = (id, str(row.get("image")), str(row.get("question")))
            case = cases.setdefault(key, {}) or _case(row, sample_of(row, samples), photos)
            mark = run.mark_of(row)
            case["groups"] = case.get("groups") or mark.get("groups", [])
            case["answers"][columns.index(column)] = {
                **{key: row[key] for key in ("answer", "error") if row[key] is not None},
                **dict(zip(("trace", "own"), by_kind(row["trace"] or {}), strict=True)),
                **{key: mark[key] for key in ("right", "reason") if mark.get(key)},
            }
            cases[key] = case
    data = {
        "runs": described,
        "columns": columns,
        "published": published,
        "shares": tasks.task_class(task).shares
        if task in tasks.NAMES
        else runs[0].summary.get("shares", ["accuracy"]),
        "cases": list(cases.values()),
    }
    small = thumbnails(list(photos), questions.locate)
    page = pages.render("volcano_ray.report", ["charts", "report"], f"{task} report", data, small)
    runs[0].folder.write(REPORT_FILE, [page.encode()])
    return f"{runs[0].folder.location}/{REPORT_FILE}"


def _questions(run: SavedRun, flags: Row) -> Questions:
    try:
        return run.questions(flags)
    except InputError as error:
        if flags:
            raise
        said = "The report has no photos: %s. Give --data and --images."
        logging.getLogger(__name__).warning(said, str(error).partition("\n")[0])
        return Questions("")


def _names(runs: Sequence[SavedRun]) -> list[str]:
    names = [os.path.basename(run.folder.location) for run in runs]
    is_clear = len(set(names)) == len(names)
    return [name if is_clear else f"{number}: {name}" for number, name in enumerate(names, 1)]


def _case(row: Row, sample: Sample | None, photos: dict[ImageSource, int]) -> dict[str, Any]:
    reference = next((row[name] for name in _REFERENCES if row.get(name) not in (None, "")), "")
    messages = sample.messages if sample else ()
    return {
        "id": sample_id(row),
        "question": messages[-1].text if messages else str(row.get("question", "")),
        "reference": str(reference),
        "history": [[message.role, message.text] for message in messages[:-1]],
        "photos": [photos.setdefault(i, len(photos)) for i in (sample.images if sample else ())],
        "answers": {},
    }
