"""The `report`, `export` and `explain` subcommands."""

import gc
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.answering import History, read_chat
from volcano_ray.cli.options import Chosen, Json, with_flags
from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import ModelSettings, home_folder

if TYPE_CHECKING:
    from volcano_ray.report.explain import Explanation

Data = Annotated[str | None, typer.Option(help="The run's input, if it has moved.")]
Images = Annotated[str | None, typer.Option(help="The run's photos, if they have moved.")]


def report(
    runs: Annotated[list[str], typer.Argument(help="Run folders. The first is the baseline.")],
    data: Data = None,
    images: Images = None,
    json: Json = False,
) -> None:
    """Write one HTML file with the scores, plots and every case."""
    from volcano_ray.report.page import write_report

    with _without_collection():
        path = write_report(runs, _given(data, images))
    if json:
        printing.emit_json({"report": path})
    else:
        printing.output.print(printing.plain(path), soft_wrap=True)


def export(
    run: Annotated[str, typer.Argument(help="A folder of `run`, `check` or `eval`.")],
    file: Annotated[str, typer.Argument(help="A .csv, .xlsx, .jsonl or .parquet file.")],
    json: Json = False,
) -> None:
    """Write a run's answers as one flat table."""
    from volcano_ray.core import storage
    from volcano_ray.report.export import export

    with _without_collection():
        rows = export(run, file)
    if json:
        printing.emit_json({"file": storage.absolute(file), "rows": rows})
    else:
        printing.note(f"{rows:,} rows: {storage.absolute(file)}")


@with_flags("Model", "Method")
def explain(
    chosen: Chosen,
    image: Annotated[str | None, typer.Argument(help="Path or URL.")] = None,
    question: Annotated[str | None, typer.Argument()] = None,
    out: Annotated[
        str | None, typer.Option(help="An .html or .png file. The other is written beside it.")
    ] = None,
    tokens: Annotated[
        str, typer.Option(help="Words to map, such as red,pot. Default: the most attentive.")
    ] = "",
    history: History = None,
    run: Annotated[
        str | None, typer.Option(help="Average over this run's accepted revisions instead.")
    ] = None,
    data: Data = None,
    images: Images = None,
    limit: Annotated[int | None, typer.Option(min=1, help="With --run: the first N cases.")] = None,
    json: Json = False,
) -> None:
    """Show where the model looks while it answers, and while it critiques its answer."""
    if bool(run) == bool(image) or bool(image) != bool(question):
        raise InputError("give IMAGE and QUESTION, or --run")
    if out and not out.lower().endswith((".html", ".png")):
        raise InputError("--out must end in .html or .png")
    if (
        out
        and image
        and os.path.realpath(f"{os.path.splitext(out)[0]}.png") == os.path.realpath(image)
    ):
        raise InputError(f"{image} would be written over: choose another --out")
    chat = None if run else read_chat(str(image), str(question), history)
    from volcano_ray.report import explain as explaining
    from volcano_ray.report.source import SavedRun
    from volcano_ray.runs.identity import run_location

    if chat:
        words = [word.strip() for word in tokens.split(",") if word.strip()]
        model, method = chosen.model(), chosen.method(mode="volcano", max_new_tokens=256)
        stem = _stem(out and run_location(out, {}))
        found = explaining.explain_case(explaining.local_replica(model), chat, method, words)
    else:
        saved, changes = SavedRun(str(run)), chosen.among(ModelSettings)
        if chosen.given != changes:
            raise InputError("--run explains the run's own texts: drop the method flags")
        stem = _stem(run_location(out or f"{run}/attention.html", {}))
        found = explaining.explain_run(saved, _given(data, images), changes, limit, _count)
    _conclude(found, stem, json)


def _stem(out: str | None) -> str:
    """The path, less its suffix, of the two files that `explain` writes.

    By default, a new name in the user's runs. Only a pair of ours is replaced unnamed.
    """
    from volcano_ray.core import storage

    stem, kind = os.path.splitext(
        out or home_folder() / "runs" / time.strftime("explain-%Y%m%d-%H%M%S.html")
    )
    named, other = (f"{stem}{kind}", f"{stem}{'.html' if kind.lower() == '.png' else '.png'}")
    if storage.exists(other) and not storage.exists(named):
        raise InputError(f"{other} would be written over: choose another --out")
    return stem


@contextmanager
def _without_collection() -> Iterator[None]:
    """Rows of JSON hold no cycles, and looking for some takes over a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _given(data: str | None, images: str | None) -> dict[str, str]:
    return {name: value for name, value in (("data", data), ("images", images)) if value}


def _count(done: int, total: int) -> None:
    if done in (1, total) or done % 20 == 0:
        printing.note(f"{done}/{total} cases")


def _conclude(found: Explanation, stem: str, json: bool) -> None:
    from volcano_ray.core import storage
    from volcano_ray.report.heat_maps import as_html, as_png

    warnings.filterwarnings("ignore", "Glyph")  # the picture's font lacks many scripts
    for kind, render in (("html", as_html), ("png", as_png)):
        storage.write_file(f"{stem}.{kind}", [render(found)])
    if json:
        printing.emit_json(found.figures() | {"html": f"{stem}.html", "png": f"{stem}.png"})
    else:
        for panel in found.panels:
            figures = f"amount {panel.amount:.2f}, coverage {panel.coverage:.0%}"
            printing.output.print(f"{panel.name}: {figures}")
    if lacking := found.facts.get("not_found"):
        printing.note(f"Not in either text: {', '.join(lacking)}")
    printing.note(f"Written: {stem}.html and {stem}.png")
