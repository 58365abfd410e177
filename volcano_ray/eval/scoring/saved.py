"""Scores answers that are already in a file. Those of a run folder are scored in that folder."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import home_folder
from volcano_ray.eval.scoring.answers import ONLY, Joined, join, texts
from volcano_ray.eval.scoring.evaluation import OPTIONAL_KEYS, evaluate
from volcano_ray.eval.scoring.judge import Judge
from volcano_ray.eval.scoring.task import Task
from volcano_ray.runs.folder import MANIFEST, SUMMARY_FORMAT, RunFolder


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
    location = storage.absolute(answers or ".")
    if answers and storage.exists(f"{location}/answers.jsonl"):
        location += "/answers.jsonl"
    elif answers and not task.sources.data and task.holds_labels(location):
        task.sources = replace(task.sources, data=location)
    if not (samples := task.read(with_images=False).samples):
        raise InputError("the data holds no questions")
    joined = join(task, location, samples) if answers else Joined({ONLY: {}}, 0)
    samples = list(task.answered(samples, texts(next(iter(joined.variants.values())))))
    if grades:  # they are of the final answers alone
        verdicts = task.read_grades(grades, samples)
        scores = evaluate(task, samples, {ONLY: {}}, lambda _: verdicts).scores
        scores["judge"] = {"grades": storage.absolute(grades)}
    elif judge:
        scores = _judged(name, task, samples, joined, judge, _run_of(location), ablations)
    else:
        scores = evaluate(task, samples, joined.variants, ablations=ablations).scores
    head = {"format": SUMMARY_FORMAT, "task": name, "samples": len(samples), "judge": None}
    return head | {"failed": scores["missing"], "unmatched": joined.unmatched} | scores


def _run_of(answers: str) -> RunFolder | None:
    folder = os.path.dirname(answers)
    is_a_run = all(storage.exists(f"{folder}/{name}") for name in (MANIFEST, "summary.json"))
    return RunFolder(folder) if is_a_run and answers.endswith("/answers.jsonl") else None


def _judged(
    name: str,
    task: Task,
    samples: Sequence[Sample],
    joined: Joined,
    judge: Judge,
    run: RunFolder | None,
    ablations: bool,
) -> dict[str, Any]:
    """Has the judge grade the answers, and scores them.

    The scores of a whole run are saved in it, and then have its `out`.
    """
    judge.check_prompts(samples)
    folder = run.location if run else str(home_folder())
    with run.locked() if run else nullcontext():
        grader = partial(judge.grade, samples, folder=folder)
        found = evaluate(task, samples, joined.variants, grader, ablations=ablations)
        scores, earlier = found.scores | {"judge": judge.describe()}, run.summary() if run else {}
        is_whole = earlier.get("samples") == len(samples) * len(joined.variants)
        if not (run and is_whole and earlier["task"] == name and not joined.unmatched):
            return scores
        found.save(run)
        run.write_summary({k: v for k, v in earlier.items() if k not in OPTIONAL_KEYS} | scores)
    return scores | {"out": run.location}
