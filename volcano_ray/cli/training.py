"""The `train` subcommand."""

from importlib.util import find_spec
from typing import Annotated

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.options import Chosen, ImageColumn, Images, Json, Out, with_flags
from volcano_ray.cli.progress import watching
from volcano_ray.cli.running import leave
from volcano_ray.core.errors import missing_extra


@with_flags("Base model", "Recipe")
def train(
    chosen: Chosen,
    data: Annotated[
        list[str],
        typer.Option(
            help="LLaVA's or LLaMA-Factory's records, or a folder of `build feedback`. Repeatable."
        ),
    ],
    images: Images = None,
    image_column: ImageColumn = None,
    out: Out = None,
    validation: Annotated[
        list[str] | None, typer.Option(help="Records whose loss is measured at each checkpoint.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Take N records of each file.")] = None,
    workers: Annotated[
        int | None,
        typer.Option("--workers", "--replicas", min=1, help="Default: the GPUs, up to 8, or 1."),
    ] = None,
    json: Json = False,
) -> None:
    """Fine-tune a model with Ray Train and ZeRO-3. The same command resumes."""
    if not all(map(find_spec, ("deepspeed", "peft", "tensorboardX"))):
        raise missing_extra("training", "train")
    from volcano_ray.train import run
    from volcano_ray.train.corpus import Corpus
    from volcano_ray.train.recipe import Recipe

    model, recipe = chosen.model(), Recipe(**chosen.among(Recipe))
    training, held_out = (
        Corpus(each or (), images, limit, image_column) for each in (data, validation)
    )
    with watching() as watcher:
        summary = run.train(
            training, held_out, model, recipe, out=out, workers=workers, watcher=watcher
        )
    if not json:
        losses = (
            f"{name.replace('_', ' ')} {loss:.3f}" for name, loss in summary["metrics"].items()
        )
        printing.output.print(f"After {summary['steps']:,} steps: {', '.join(losses)}")
    if summary["failed"]:
        printing.note(f"{summary['failed']:,} records could not be read, and were left out.")
    printing.note(f"Use it with: --model {summary['out']}")
    leave(summary, json)
