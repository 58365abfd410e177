"""The subcommands. Each imports what it needs, so that `--help` and `score` start at once."""

import time
from functools import partial
from typing import Annotated, Any

import typer

from volcano_ray.cli import benchmarks, building, printing, reports, serving, training
from volcano_ray.cli.asking import History, read_chat
from volcano_ray.cli.methods import TakesMode
from volcano_ray.cli.options import (
    Chosen,
    Images,
    Json,
    KeepGoing,
    Limit,
    Out,
    PoolName,
    Replicas,
    with_flags,
)
from volcano_ray.cli.running import conclude, run_batch
from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import home_folder

app = typer.Typer(
    help="Self-correcting vision-language inference: Volcano and Residual Visual Decoding on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_flags("Model", "Method")
def demo(chosen: Chosen, out: Out = None, replicas: Replicas = None, json: Json = False) -> None:
    """Show the loop and a snowball on the built-in sample, through Ray Data."""
    from volcano_ray.cli.demo import show_demo
    from volcano_ray.eval import demo

    if {"mode", "endpoint"} & chosen.given.keys():
        raise InputError("the demo runs its own modes on a local model: drop --mode and --endpoint")
    fresh = str(home_folder() / "runs" / time.strftime("demo-%Y%m%d-%H%M%S"))
    questions, method = demo.questions(), chosen.method(mode="volcano", max_new_tokens=48)
    finished = run_batch(
        "demo",
        questions,
        chosen,
        method,
        out or fresh,
        replicas,
        resumes=bool(out),
        scorer=partial(demo.score, questions.samples),
    )
    if not json and not finished.summary["failed"]:
        show_demo(questions.samples, finished.outcomes, finished.summary)
    conclude(finished, json, report_on=questions)


@app.command(cls=TakesMode)
@with_flags("Model", "Method")
def ask(
    chosen: Chosen,
    image: Annotated[str, typer.Argument(help="Path or URL.")],
    question: str,
    history: History = None,
    json: Json = False,
) -> None:
    """Answer one question and show its trace. Starts no Ray."""
    import asyncio

    from volcano_ray.replica import load_long_lived

    model, method = chosen.model(), chosen.method()
    chat = read_chat(image, question, history)
    replica = load_long_lived(model)
    method = replica.defaults.fill(method)
    printing.announce(replica.settings, method)
    answer = asyncio.run(replica.answer(chat, method))
    if json:
        printing.emit_json(
            {"answer": answer.text, "trace": answer.trace, "model": replica.settings.model}
        )
    else:
        printing.show_answer(answer.text, answer.trace)


@app.command(cls=TakesMode)
@with_flags("Model", "Method")
def run(
    chosen: Chosen,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="JSON Lines, JSON, CSV, TSV, Excel, Parquet or WebDataset files, or images; "
            "or folders or patterns of them.",
        ),
    ],
    out: Out = None,
    images: Images = None,
    question: Annotated[str | None, typer.Option(help="For rows or images that have none.")] = None,
    image_column: Annotated[str | None, typer.Option(help="Default: image.")] = None,
    question_column: Annotated[str | None, typer.Option(help="Default: question.")] = None,
    id_column: Annotated[str | None, typer.Option(help="Default: id.")] = None,
    limit: Limit = None,
    replicas: Replicas = None,
    pool: PoolName = None,
    keep_going: KeepGoing = False,
    json: Json = False,
) -> None:
    """Answer your own questions."""
    from volcano_ray.data.user_input import UserInput, check_images_found
    from volcano_ray.report.source import recorded

    method = chosen.method()
    reading: dict[str, Any] = {"images": images, "question": question, "limit": limit}
    reading |= {"image_column": image_column, "question_column": question_column}
    reading |= {"id_column": id_column}
    source = UserInput(*inputs, **reading)
    head = next(source.chunks())
    if not images:
        check_images_found(head, source.roots)
    if blind := sum(not sample.images and not sample.error for sample in head.samples):
        first = "the first " if head.end else ""
        printing.note(f"{blind:,} of {first}{len(head.samples):,} rows have no image.")
    data = inputs if len(inputs) > 1 else inputs[0]
    origin = recorded({"data": data, **reading})
    more: dict[str, Any] = {"head": head, "origin": origin, "keep_going": keep_going}
    conclude(run_batch("run", source, chosen, method, out, replicas, pool, **more), json)


app.command("eval", cls=TakesMode)(benchmarks.evaluate)
app.command()(benchmarks.score)
app.command()(benchmarks.compare)
app.command()(reports.report)
app.command(cls=TakesMode)(reports.explain)
app.command(cls=TakesMode)(serving.serve)
app.add_typer(building.app, name="build")
app.command()(training.train)
