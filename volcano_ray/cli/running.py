"""Runs a batch for a subcommand, with progress on standard error."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.options import Chosen
from volcano_ray.cli.progress import watching
from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.core.settings import ModelSettings, flag
from volcano_ray.methods.settings import MethodSettings

if TYPE_CHECKING:
    from volcano_ray.batch.run import Finished
    from volcano_ray.data.chunks import Source
    from volcano_ray.data.questions import Questions


def run_batch(
    task: str,
    source: Source,
    chosen: Chosen,
    method: MethodSettings,
    out: str | None,
    replicas: int | None,
    served: str | None = None,
    *,
    resumes: bool = True,
    **more: Any,
) -> Finished:
    from volcano_ray.batch.run import run

    if served and (taken := [*chosen.among(ModelSettings), *["replicas"] * bool(replicas)]):
        raise InputError(f"--pool has its own model and replicas: drop {flag(taken[0])}")
    with watching(resumes=resumes) as watcher:
        model = chosen.model()
        return run(
            task,
            source,
            model,
            method,
            out=out,
            replicas=replicas,
            watcher=watcher,
            served=served,
            **more,
        )


def conclude(finished: Finished, json: bool, report_on: Questions | None = None) -> None:
    printing.show_ending(finished.summary, finished.failures.commonest(3))
    if report_on:
        report(finished.summary["out"], report_on)
    leave(finished.summary, json)


def report(out: str, questions: Questions | None = None) -> None:
    from volcano_ray.report.page import write_report

    try:
        printing.note(f"Report: {write_report([out], questions=questions)}")
    except VolcanoError as error:  # the run itself is whole
        printing.note(f"No report was written: {error}")


def leave(summary: Mapping[str, Any], json: bool) -> None:
    if json:
        printing.emit_json(summary)
    raise typer.Exit(1 if summary["failed"] or summary.get("most_unscored") else 0)
