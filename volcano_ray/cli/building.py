"""The `build` subcommands."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.options import Chosen, ImageColumn, Images, Json, Out, Replicas, with_flags
from volcano_ray.cli.progress import watching
from volcano_ray.cli.running import leave
from volcano_ray.core.errors import InputError

if TYPE_CHECKING:
    from volcano_ray.builders.sources import Sources
    from volcano_ray.builders.teacher import Teacher

app = typer.Typer(help="Build training data and test sets from annotations.", no_args_is_help=True)

Annotations = Annotated[
    list[str] | None,
    typer.Option(help="COCO's instances or captions, or Visual Genome's regions. May be repeated."),
]
Limit = Annotated[int | None, typer.Option(min=1, help="Take the first N photos or records.")]
Pairs = Annotated[
    int, typer.Option(min=1, help="Present objects to ask about in a photo, and as many absent.")
]
Seed = Annotated[int, typer.Option(help="For the choice of objects.")]


@app.command()
@with_flags("Teacher", "Model")
def feedback(
    chosen: Chosen,
    data: Annotated[
        str | None,
        typer.Option(
            help="COCO's annotations, a map from photo to objects, or LLaVA's conversations."
        ),
    ] = None,
    images: Images = None,
    image_column: ImageColumn = None,
    out: Out = None,
    annotations: Annotations = None,
    synonyms: Annotated[
        str | None, typer.Option(help="Other names for the categories, as in CHAIR's file.")
    ] = None,
    limit: Limit = None,
    pairs: Pairs = 3,
    quizzed: Annotated[
        int | None, typer.Option(min=0, help="Ask short questions of only the first N photos.")
    ] = None,
    seed: Seed = 0,
    descriptions: Annotated[
        bool | None,
        typer.Option(help="Correct a description of each photo. On, unless a model teaches."),
    ] = None,
    min_support: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="For unannotated objects. Default: 0.7."),
    ] = None,
    decide: Annotated[
        bool, typer.Option(help="Write decide records, which the paper lacks.")
    ] = True,
    balance: Annotated[bool, typer.Option(help="Add made-up answers, right and wrong.")] = True,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="For the student's answers.")] = 512,
    replicas: Replicas = None,
    json: Json = False,
) -> None:
    """Critique, revise and decide records for `train`. --model is the student."""
    from volcano_ray.builders.feedback import Lessons, build_feedback
    from volcano_ray.builders.student import Student
    from volcano_ray.builders.teacher import SELF

    teacher, by_self = _teacher(chosen), chosen.given.get("teacher") == SELF
    if by_self and (data or annotations or not images or descriptions is False):
        raise InputError("--teacher self describes the photos of --images, and takes no --data")
    if not (by_self or data):
        raise InputError("give --data, or --teacher self for photos with no annotations")
    sources = _sources(data or "", images, annotations, limit, pairs, seed)
    sources = replace(sources, image_column=image_column, quizzed=quizzed)
    lessons = Lessons(
        by_self=by_self,
        descriptions=descriptions,
        decide=decide,
        balance=balance,
        synonyms=synonyms,
        min_support=min_support,
    )
    with watching() as watcher:
        student = Student(
            model=chosen.model(),
            max_new_tokens=max_new_tokens,
            sources=sources,
            replicas=replicas,
            watcher=watcher,
        )
        summary = build_feedback(sources, teacher, student, lessons, out)
    _conclude(summary, json)


@app.command()
@with_flags("Teacher")
def snowball(
    chosen: Chosen,
    data: Annotated[
        str, typer.Option(help="COCO's annotations or, with a teacher, GQA's questions.")
    ],
    images: Images = None,
    out: Out = None,
    annotations: Annotations = None,
    limit: Limit = None,
    pairs: Pairs = 3,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Conversations with a false history, for `eval snowball` and `eval wpi`."""
    from volcano_ray.builders.snowball import build_snowball
    from volcano_ray.builders.teacher import SELF

    if chosen.given.get("teacher") == SELF:
        raise InputError("--teacher self is only for `build feedback`")
    sources = _sources(data, images, annotations, limit, pairs, seed)
    with watching() as watcher:
        summary = build_snowball(sources, _teacher(chosen), out, watcher)
    _conclude(summary, json)


@app.command()
def pope(
    data: Annotated[str, typer.Option(help="COCO's annotations, or a map from photo to objects.")],
    images: Images = None,
    out: Out = None,
    limit: Limit = None,
    pairs: Pairs = 3,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Random, popular and adversarial questions about your own photos, for `eval pope`."""
    from volcano_ray.builders.pope import build_pope

    with watching() as watcher:
        summary = build_pope(_sources(data, images, None, limit, pairs, seed), out, watcher)
    _conclude(summary, json)


def _sources(
    data: str, images: str | None, more: list[str] | None, limit: int | None, pairs: int, seed: int
) -> Sources:
    from volcano_ray.builders.sources import Sources

    return Sources(
        data=data, images=images, annotations=more or (), limit=limit, pairs=pairs, seed=seed
    )


def _teacher(chosen: Chosen) -> Teacher | None:
    from volcano_ray.builders.teacher import ANNOTATIONS, SELF, Teacher

    given = chosen.prefixed("teacher_")
    if (name := chosen.given.get("teacher", ANNOTATIONS)) not in (ANNOTATIONS, SELF):
        return Teacher(name, **given)
    if "endpoint" in given:
        raise InputError("--teacher-endpoint needs --teacher, the model's name on that server")
    return None


def _conclude(summary: Mapping[str, Any], json: bool) -> None:
    if not json:
        counts = (
            f"{name.replace('_', ' ')}: {count:,}" for name, count in summary["built"].items()
        )
        printing.output.print(", ".join(counts))
    printing.note(f"Built: {summary['out']}")
    if summary["failed"]:
        printing.note(f"{summary['failed']:,} failed. The same command retries them.")
    leave(summary, json)
