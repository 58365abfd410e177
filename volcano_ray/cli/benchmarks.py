"""The `eval`, `score` and `compare` subcommands."""

import shlex
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from volcano_ray.cli import printing, scores
from volcano_ray.cli.options import Chosen, Json, KeepGoing, Out, PoolName, Replicas, with_flags
from volcano_ray.cli.running import conclude, leave, report, run_batch
from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import flag
from volcano_ray.eval import tasks
from volcano_ray.methods.settings import Defaults

if TYPE_CHECKING:
    from volcano_ray.eval.scoring.judge import Judge
    from volcano_ray.eval.scoring.task import Task

TaskName = Annotated[
    str, typer.Argument(help=f"{', '.join(tasks.NAMES)}, or your own as file.py:Name.")
]
Ablations = Annotated[
    bool,
    typer.Option("--ablations", help="Also score initial only, no decision, and 1 to 3 rounds."),
]


@with_flags("Data", "Judge", "Model", "Method")
def evaluate(
    chosen: Chosen,
    task: TaskName,
    out: Out = None,
    ablations: Ablations = False,
    replicas: Replicas = None,
    pool: PoolName = None,
    keep_going: KeepGoing = False,
    json: Json = False,
) -> None:
    """Answer a benchmark and score it."""
    from volcano_ray.core.sample import Outcome
    from volcano_ray.eval.scoring import answers, evaluation
    from volcano_ray.report.source import recorded
    from volcano_ray.runs.folder import RunFolder

    name, benchmark, judge = _benchmark(task, chosen)
    method, sweep = chosen.modes(mode=type(benchmark).mode, max_new_tokens=benchmark.max_new_tokens)
    assert method.mode
    if ablations and (sweep or not answers.has_ablations(method.mode, method.options)):
        raise InputError(
            "--ablations needs a Volcano mode with three rounds and a decide rule, and no sweep"
        )
    for variant in sweep if "endpoint" in chosen.given else ():
        Defaults.of(chosen.model()).fill(replace(method, **variant))  # refuses one that blends
    questions = benchmark.read(with_images=True)
    questions.check(images_given=bool(benchmark.sources.images))
    samples = questions.samples
    if judge:
        judge.check_prompts(samples)
    if sweep:
        questions.samples = answers.swept(samples, sweep)
    origin = recorded(asdict(benchmark.sources))
    if name not in tasks.NAMES:  # a report finds the photos without the task
        origin["images"] = questions.roots[0]

    def score(outcomes: list[Outcome], folder: RunFolder) -> dict[str, Any]:
        grader = partial(judge.grade, samples, folder=folder.location) if judge else None
        variants = answers.by_variant(questions.samples, outcomes)
        found = evaluation.evaluate(benchmark, samples, variants, grader, ablations=ablations)
        return found.save(folder) | {"judge": judge and judge.describe()}

    check = judge.check_endpoint if judge else None
    finished = run_batch(
        name,
        questions,
        chosen,
        method,
        out,
        replicas,
        pool,
        origin=origin,
        scorer=score,
        before_answering=check,
        keeps_judged=not judge,
        keep_going=keep_going,
    )
    if not json:
        scores.show_scores(finished.summary, benchmark.shares)
    if benchmark.needs_judge and not finished.summary["judge"]:
        _say_how_to_score(task, benchmark, finished.summary["out"], ablations)
    conclude(finished, json, report_on=questions)


@with_flags("Data", "Judge")
def score(
    chosen: Chosen,
    task: TaskName,
    answers: Annotated[
        str | None, typer.Option(help="Our run folder or answers, or a published answer file.")
    ] = None,
    grades: Annotated[
        str | None, typer.Option(help="The official script's saved judge output.")
    ] = None,
    prediction_column: Annotated[
        str | None, typer.Option(help="The answer file's column with the model's answers.")
    ] = None,
    ablations: Ablations = False,
    json: Json = False,
) -> None:
    """Score anyone's answers."""
    from volcano_ray.eval.scoring.saved import score_saved

    chosen = Chosen(chosen.given | {"prediction_column": prediction_column})
    name, benchmark, judge = _benchmark(task, chosen)
    summary = score_saved(name, benchmark, answers, grades, judge, ablations=ablations)
    if not json:
        scores.show_scores(summary, benchmark.shares)
    if "out" in summary:
        report(summary["out"])
    leave(summary, json)


def compare(
    runs: Annotated[
        list[str], typer.Argument(help="Run folders of `eval`; the first is the baseline.")
    ],
    task: Annotated[
        str | None, typer.Option(help="For runs of your own task: file.py:Name.")
    ] = None,
    json: Json = False,
) -> None:
    """Say whether runs really differ, and at what cost."""
    from volcano_ray.eval import comparison

    if len(runs) < 2:
        raise InputError("give at least two run folders")
    compared = comparison.compare(runs, task)
    if json:
        printing.emit_json(compared)
    else:
        scores.show_comparison(compared, compared["shares"])
    scores.note_limits(compared)


def _benchmark(spec: str, chosen: Chosen) -> tuple[str, Task, Judge | None]:
    from volcano_ray.eval.scoring.judge import Judge, JudgeSettings
    from volcano_ray.eval.scoring.task import Sources

    name, kind = tasks.load_task(spec)
    benchmark = kind(Sources(**chosen.among(Sources)))
    judging = chosen.prefixed("judge_")
    if judging and "model" not in judging:
        raise InputError("the judge needs --judge-model")
    return name, benchmark, Judge(benchmark, JudgeSettings(**judging)) if judging else None


def _say_how_to_score(name: str, benchmark: Task, out: str, ablations: bool) -> None:
    from volcano_ray.core import storage

    command = ["volcano-ray", "score", name, "--answers", out, *["--ablations"] * ablations]
    for key, value in asdict(benchmark.sources).items():
        if value and key != "images":
            command += (
                flag(key),
                storage.absolute(value) if key in ("data", "annotations") else str(value),
            )
    if "annotations" in benchmark.takes and not benchmark.sources.annotations:
        command += "--annotations", "REGIONS"
    printing.note(f"To judge and score the answers:\n  {shlex.join(command)} --judge-model MODEL")
