"""The subcommands. Each imports what it needs, so that `--help` and `score` start at once."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from volcano_ray.cli import benchmarks, printing
from volcano_ray.cli.options import Chosen, Images, Json, Limit, Out, Replicas, with_flags
from volcano_ray.cli.running import conclude, run_batch
from volcano_ray.errors import InputError, SampleError

app = typer.Typer(
    help="Self-correcting vision-language inference: Volcano and Residual Visual Decoding on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_flags("Model", "Method")
def demo(chosen: Chosen, out: Out = None, replicas: Replicas = None, json: Json = False) -> None:
    """Show both methods on the built-in sample, through Ray Data."""
    from volcano_ray import demo
    from volcano_ray.cli.demo import show_demo

    if {"mode", "endpoint"} & chosen.given.keys():
        raise InputError("the demo runs both methods on a local model: drop --mode and --endpoint")
    out = out or str(Path.home() / "volcano-ray" / "runs" / time.strftime("demo-%Y%m%d-%H%M%S"))
    questions, method = demo.questions(), chosen.method(mode="direct", max_new_tokens=48)
    finished = run_batch(
        "demo",
        questions,
        chosen,
        method,
        out,
        replicas,
        scorer=lambda outcomes, _: demo.score(questions.samples, outcomes),
    )
    if not json and not finished.summary["failed"]:
        show_demo(questions.samples, finished.outcomes, finished.summary)
    conclude(finished, json)


@app.command()
@with_flags("Model", "Method")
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
@with_flags("Model", "Method")
def run(
    chosen: Chosen,
    input: Annotated[
        str,
        typer.Argument(help="JSON Lines, JSON, CSV, TSV, Excel or Parquet, or a folder of images."),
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
    conclude(run_batch("run", questions, chosen, method, out, replicas), json)


app.command("eval")(benchmarks.evaluate)
app.command()(benchmarks.score)
app.command()(benchmarks.compare)
