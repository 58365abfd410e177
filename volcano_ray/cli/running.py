"""Runs a batch for a subcommand, with progress on standard error."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.options import Chosen
from volcano_ray.errors import VolcanoError
from volcano_ray.settings import MethodSettings

if TYPE_CHECKING:
    from volcano_ray.batch.run import Finished
    from volcano_ray.inputs.questions import Questions


def run_batch(
    task: str,
    questions: Questions,
    chosen: Chosen,
    method: MethodSettings,
    out: str | None,
    replicas: int | None,
    **more: Any,
) -> Finished:
    from volcano_ray.batch.run import run
    from volcano_ray.cli.progress import Progress

    names_mode = "mode" not in questions.samples[0].overrides
    printing.reserve_output()
    with Progress(names_mode=names_mode) as progress:
        try:
            model = chosen.model()
            return run(
                task, questions, model, method, out=out, replicas=replicas, watcher=progress, **more
            )
        except KeyboardInterrupt:
            raise VolcanoError("interrupted. Run the same command again to resume.") from None


def conclude(finished: Finished, json: bool) -> None:
    printing.show_ending(finished.summary, [o.error for o in finished.outcomes if o.error])
    if json:
        printing.emit_json(finished.summary)
    raise typer.Exit(
        1 if finished.summary["failed"] or finished.summary.get("most_unscored") else 0
    )
