"""Scores answers that are already in a file. Those of a run folder are scored in that folder."""

from __future__ import annotations

import json
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from volcano_ray import storage
from volcano_ray.errors import InputError
from volcano_ray.run_folder import RunFolder
from volcano_ray.scoring import SUMMARY_FORMAT
from volcano_ray.scoring.answers import ONLY, Joined, join, texts
from volcano_ray.scoring.evaluation import OPTIONAL_KEYS, Grader, evaluate
from volcano_ray.scoring.judge import Judge
from volcano_ray.scoring.task import Task


def score_saved(
    name: str,
    task: Task,
    answers: str | None,
    grades: str | None,
    judge: Judge | None,
    *,
    ablations: bool,
) -> dict[str, Any]:
    if not answers and not grades:
        raise InputError("give --answers, or the official script's --grades")
    if grades and (judge or ablations):
        raise InputError("--grades are already judged: drop the --judge flags and --ablations")
    if task.needs_judge and not judge and not grades:
        raise InputError(f"{name} needs a judge: give --judge-model, or the official --grades")
    samples = task.read(with_images=False).samples
    location = storage.absolute(answers or ".")
    if answers and storage.exists(f"{location}/answers.jsonl"):
        location += "/answers.jsonl"
    joined = join(task, location, samples) if answers else Joined({ONLY: {}}, 0)
    first = next(iter(joined.variants.values()))
    samples = list(task.answered(samples, texts(first)))

    run = RunFolder(os.path.dirname(location))
    saved = run.read("summary.json") if answers and location.endswith("/answers.jsonl") else None
    earlier = json.loads(saved) if saved and run.read("run.json") else {}
    grader: Grader | None = None
    judged_by = None
    if grades:
        verdicts, judged_by = (
            task.read_grades(grades, samples),
            {"grades": storage.absolute(grades)},
        )
        joined = joined._replace(variants={ONLY: {}})  # the grades are of the final answers alone
        grader = lambda _: verdicts  # noqa: E731
    elif judge:
        judge.check_prompts(samples)
        store = run if earlier else RunFolder(str(Path.home() / "volcano-ray"))
        grader, judged_by = partial(judge.grade, samples, store=store), judge.describe()
    with run.locked() if earlier and judge else nullcontext():
        found = evaluate(task, samples, joined.variants, grader, ablations=ablations)
        is_whole_run = (
            earlier.get("samples") == len(samples) * len(joined.variants) and not joined.unmatched
        )
        if judge and earlier.get("task") == name and is_whole_run:
            kept = {key: value for key, value in earlier.items() if key not in OPTIONAL_KEYS}
            run.write_summary(kept | found.save(run) | {"judge": judged_by})
    summary = {
        "format": SUMMARY_FORMAT,
        "task": name,
        "samples": len(samples),
        "failed": found.scores["missing"],
    }
    return summary | found.scores | {"unmatched": joined.unmatched, "judge": judged_by}
