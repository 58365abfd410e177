"""The subcommands. Each imports what it needs, so that `--help` and `score` start at once."""

import time
from functools import partial
from typing import Annotated

import typer

from volcano_ray.cli import answering, benchmarks, building, reports, serving, training
from volcano_ray.cli.methods import TakesMode
from volcano_ray.cli.options import (
    Chosen,
    Json,
    Out,
    Replicas,
    with_flags,
)
from volcano_ray.cli.running import conclude, run_batch
from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import home_folder

app = typer.Typer(
    help="Catches and cures vision-language models' hallucinations, on a laptop or a Ray cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"volcano-ray {version('volcano-ray')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


@app.command()
@with_flags("Model", "Method")
def demo(chosen: Chosen, out: Out = None, replicas: Replicas = None, json: Json = False) -> None:
    """Catch a false claim, and undo a snowball, on the built-in sample, through Ray Data."""
    from volcano_ray.cli.demo import show_demo
    from volcano_ray.eval import demo

    if {"mode", "endpoint"} & chosen.given.keys():
        raise InputError("the demo runs its own modes on a local model: drop --mode and --endpoint")
    fresh = str(home_folder() / "runs" / time.strftime("demo-%Y%m%d-%H%M%S"))
    questions, method = (
        demo.questions(),
        chosen.method(mode=demo.MODE, max_new_tokens=demo.MAX_NEW_TOKENS),
    )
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


app.command(cls=TakesMode)(answering.ask)
app.command(cls=TakesMode)(answering.run)
app.command()(answering.check)
app.command("eval", cls=TakesMode)(benchmarks.evaluate)
app.command()(benchmarks.score)
app.command()(benchmarks.compare)
app.command()(reports.report)
app.command()(reports.export)
app.command(cls=TakesMode)(reports.explain)
app.command(cls=TakesMode)(serving.serve)
app.add_typer(building.app, name="build")
app.command()(training.train)
