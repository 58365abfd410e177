"""One HTML file for one run, or for several side by side."""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from volcano_ray.core import pages, storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import ImageSource
from volcano_ray.data.questions import Questions
from volcano_ray.eval import tasks
from volcano_ray.methods import OPTIONS
from volcano_ray.report.cases import Cases, Column, names_of
from volcano_ray.report.findings import explanation, findings
from volcano_ray.report.photos import thumbnails
from volcano_ray.report.published import published_rows
from volcano_ray.report.source import SavedRun, sample_of
from volcano_ray.runs.folder import REPORT_FILE, SCORES_FILE

_SCRIPTS = ["downloads", "charts", "scores", "cases", "report"]
_A_PHOTO = b"data:image/jpeg;base64,"

type Row = Mapping[str, Any]


def write_report(
    locations: Sequence[str], flags: Row | None = None, questions: Questions | None = None
) -> str:
    """Writes the report into the first run's folder, and gives its path."""
    runs = [SavedRun(location) for location in locations]
    task = runs[0].summary["task"]
    if other := next((run.summary for run in runs if run.summary["task"] != task), None):
        raise InputError(f"{other['out']} is a run of {other['task']}, not {task}")
    cases = Cases(runs)
    photos = _add_questions(cases, runs, flags or {}, questions)
    published: dict[str, Row] = {}
    for run in runs:
        published |= published_rows(run.summary, run.rows(SCORES_FILE))
    is_built_in = task in tasks.NAMES
    shares = (
        tasks.task_class(task).shares
        if is_built_in
        else runs[0].summary.get("shares", ["accuracy"])
    )
    data = {
        "findings": list(findings(cases, shares)),
        "explanation": explanation(task),
        "columns": list(map(_described, cases.columns)),
        "runs": [
            {"name": name, "settings": run.summary["settings"], "judge": run.summary.get("judge")}
            for run, name in zip(runs, names_of(runs), strict=True)
        ],
        "published": published,
        "shares": shares,
        "sampled": cases.share < 1,
        "cases": [case | {"rows": list(case["rows"].values())} for case in cases.by_key.values()],
    }
    page = pages.render("volcano_ray.report", _SCRIPTS, f"{task} report", data, photos).encode()
    path = _path_for(runs, page)
    storage.write_file(path, [page])
    return path


def _path_for(runs: Sequence[SavedRun], page: bytes) -> str:
    """A comparison has a name of its own, and so has a page that lacks an earlier one's photos."""
    first, *others = (run.folder.location for run in runs)
    path = f"{first}/{REPORT_FILE}"
    if others:
        names = "-".join(
            re.sub(r"[^\w.+-]", "_", o.rpartition("/")[2], flags=re.ASCII) for o in others
        )
        digest = hashlib.sha256(ascii(others).encode()).hexdigest()[:6]
        path = f"{first}/vs-{names[:120]}-{digest}.html"
    if (storage.read_file(path) or b"").count(_A_PHOTO) <= page.count(_A_PHOTO):
        return path
    logging.getLogger(__name__).warning("%s has photos that are now away, so it is kept.", path)
    return path.removesuffix(".html") + "-without-photos.html"


def _described(column: Column) -> Row:
    summary = column.run.summary
    is_first = column.variant == summary.get("variant") or not column.variant
    return {
        "name": column.name,
        "run": {key: summary.get(key) for key in ("caveat", "timings")},
        "is_variant": bool(column.variant),
        "scores": {k: v for k, v in column.scores.items() if k != "variants"},
        "initial": summary.get("initial") if is_first else None,
        "ablations": None if column.variant else summary.get("variants"),
        "threshold": _threshold(column),
        **{key: getattr(column, key) for key in ("counts", "usage", "rounds", "claims", "texts")},
    }


def _threshold(column: Column) -> float:
    """The least support that the column's claims were held to."""
    name, _, swept = (column.variant or "").partition("=")
    usual = column.run.summary["settings"].get("min_support", OPTIONS["min_support"].default)
    return float(swept) if name == "min_support" else usual


def _add_questions(
    cases: Cases, runs: Sequence[SavedRun], flags: Row, first: Questions | None
) -> list[str]:
    """Gives each row its history and photos, from the first run that has it. Returns the photos."""
    waiting = [row for case in cases.by_key.values() for row in case["rows"].values()]
    numbers: dict[tuple[Questions, ImageSource], int] = {}
    for run in runs:
        own = {at for at, column in enumerate(cases.columns) if column.run is run}
        if not (rows := [row for row in waiting if own & row["answers"].keys()]):
            continue
        given = flags if run is runs[0] else {k: v for k, v in flags.items() if k != "data"}
        questions = (run is runs[0] and first) or _questions(run, given, {r["id"] for r in rows})
        samples = {
            str(sample.id).removesuffix(f"@{sample.columns.get('variant')}"): sample
            for sample in questions.samples
        }
        for row in rows:
            if (sample := sample_of(row, samples)) and sample.messages:
                *earlier, last = sample.messages
                row["asked"], row["history"] = last.text, [[m.role, m.text] for m in earlier]
                row["photos"] = [
                    numbers.setdefault((questions, i), len(numbers)) for i in sample.images
                ]
        waiting = [row for row in waiting if "asked" not in row]
    return thumbnails(list(numbers), lambda each: each[0].locate(each[1]))


def _questions(run: SavedRun, flags: Row, ids: set[str]) -> Questions:
    try:
        return run.questions(flags, ids)
    except InputError as error:
        if "data" in flags:
            raise
        said = "The report has no photos: %s. Give --data and --images."
        logging.getLogger(__name__).warning(said, str(error).partition("\n")[0])
        return Questions("")
