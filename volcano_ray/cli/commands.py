"""The subcommands. Each imports what it needs, so that `--help` and `score` start at once."""

import sys
import time
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.options import Chosen, Images, Json, Limit, Out, Replicas, with_settings
from volcano_ray.errors import InputError, SampleError, VolcanoError
from volcano_ray.settings import MethodSettings

if TYPE_CHECKING:
    from volcano_ray.batch.run import Finished
    from volcano_ray.inputs.questions import Questions

app = typer.Typer(
    help="Self-correcting vision-language inference: Volcano and Residual Visual Decoding on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Task = Annotated[Literal["pope"], typer.Argument(help="The benchmark.")]
Data = Annotated[
    str | None,
    typer.Option(help="Question file or folder, or `sample`. Default: lmms-lab/POPE from the hub."),
]
Labels = Annotated[
    str | None,
    typer.Option(help="The official files, for LLaVA's questions, which have no labels."),
]


@app.command()
@with_settings
def demo(chosen: Chosen, out: Out = None, replicas: Replicas = None, json: Json = False) -> None:
    """Show both methods on the built-in sample, through Ray Data."""
    from volcano_ray.cli.demo import show_demo
    from volcano_ray.tasks import demo

    if {"mode", "endpoint"} & chosen.given.keys():
        raise InputError("the demo runs both methods on a local model: drop --mode and --endpoint")
    out = out or str(Path.home() / "volcano-ray" / "runs" / time.strftime("demo-%Y%m%d-%H%M%S"))
    questions, method = demo.questions(), chosen.method(mode="direct", max_new_tokens=48)
    finished = _run("demo", questions, chosen, method, out, replicas, scorer=demo.score)
    if not json and not finished.summary["failed"]:
        show_demo(questions.samples, finished.outcomes, finished.summary)
    _conclude(finished, json)


@app.command()
@with_settings
def ask(
    chosen: Chosen,
    image: Annotated[str, typer.Argument(help="Path or URL.")],
    question: str,
    history: Annotated[
        Path | None, typer.Option(help="JSON file of earlier turns, each with role and content.")
    ] = None,
    json: Json = False,
) -> None:
    """Answer one question and show its trace. Starts no Ray."""
    import asyncio

    from volcano_ray.images import decode, load_image
    from volcano_ray.methods import check_runs_remotely
    from volcano_ray.replica import Replica
    from volcano_ray.sample import Sample

    model, method = chosen.model(), chosen.method()
    if model.endpoint and method.mode:
        check_runs_remotely(method.mode)
    row: dict[str, Any] = {"image": image, "question": question}
    if history:
        from volcano_ray.inputs.tables import read_rows

        row["history"] = [turn.cells for turn in read_rows(str(history), ("role", "content"))]
    try:
        chat = Sample.from_row("", row).conversation(load_image)
        for each in chat.images:
            decode(each)  # a bad image is reported before the model takes its time to load
    except SampleError as error:
        raise InputError(str(error)) from error
    replica = Replica(**asdict(model))
    method = replace(method, mode=method.mode or replica.default_mode)
    printing.announce(replica.settings, method)
    answer = asyncio.run(replica.answer(chat, method))
    if json:
        printing.emit_json(
            {"answer": answer.text, "trace": answer.trace, "model": replica.settings.model}
        )
    else:
        printing.show_answer(answer.text, answer.trace)


@app.command()
@with_settings
def run(
    chosen: Chosen,
    input: Annotated[
        str, typer.Argument(help="JSON Lines, JSON, CSV, TSV or Parquet, or a folder of images.")
    ],
    out: Out = None,
    images: Images = None,
    question: Annotated[str | None, typer.Option(help="For rows or images that have none.")] = None,
    limit: Limit = None,
    replicas: Replicas = None,
    json: Json = False,
) -> None:
    """Answer your own questions."""
    from volcano_ray.inputs.user_files import read_questions

    method = chosen.method()
    questions = read_questions(input, images=images, question=question, limit=limit)
    if blind := sum(not sample.images and not sample.error for sample in questions.samples):
        printing.note(f"{blind:,} of {len(questions.samples):,} rows have no image.")
    _conclude(_run("run", questions, chosen, method, out, replicas), json)


@app.command("eval")
@with_settings
def evaluate(
    chosen: Chosen,
    task: Task,
    data: Data = None,
    images: Images = None,
    labels: Labels = None,
    out: Out = None,
    limit: Limit = None,
    replicas: Replicas = None,
    json: Json = False,
) -> None:
    """Answer a benchmark and score it."""
    from volcano_ray.tasks import pope

    method = chosen.method(mode="volcano", max_new_tokens=pope.MAX_NEW_TOKENS)
    questions = pope.read_questions(data, images=images, labels=labels, limit=limit)
    finished = _run(task, questions, chosen, method, out, replicas, scorer=pope.score)
    if not json:
        printing.show_scores(finished.summary)
    _conclude(finished, json)


@app.command()
def score(
    task: Task,
    answers: Annotated[str, typer.Option(help="Our answers or run folder, LLaVA's, or POPE's.")],
    data: Data = None,
    labels: Labels = None,
    limit: Limit = None,
    json: Json = False,
) -> None:
    """Score anyone's answers."""
    from volcano_ray.tasks import SUMMARY_FORMAT, pope

    samples = pope.read_questions(data, labels=labels, limit=limit, with_images=False).samples
    found = pope.read_answers(answers, samples)
    scores = pope.score(samples, found.by_id)
    summary = {"format": SUMMARY_FORMAT, "task": task, "samples": len(samples)}
    summary |= {"failed": scores["missing"], **scores, "unmatched": found.unmatched}
    if json:
        printing.emit_json(summary)
    else:
        printing.show_scores(summary)
    raise typer.Exit(1 if summary["failed"] else 0)


def _run(
    task: str,
    questions: "Questions",
    chosen: Chosen,
    method: MethodSettings,
    out: str | None,
    replicas: int | None,
    **more: Any,
) -> "Finished":
    from volcano_ray.batch.run import run
    from volcano_ray.cli.progress import Progress

    names_mode = not questions.samples[0].overrides
    # Ray prints some of its warnings on standard output, which is for the results.
    with redirect_stdout(sys.stderr), Progress(names_mode=names_mode) as progress:
        try:
            model = chosen.model()
            return run(
                task, questions, model, method, out=out, replicas=replicas, watcher=progress, **more
            )
        except KeyboardInterrupt:
            raise VolcanoError("interrupted. Run the same command again to resume.") from None


def _conclude(finished: "Finished", json: bool) -> None:
    printing.show_ending(finished.summary, [o.error for o in finished.outcomes if o.error])
    if json:
        printing.emit_json(finished.summary)
    raise typer.Exit(1 if finished.summary["failed"] else 0)
