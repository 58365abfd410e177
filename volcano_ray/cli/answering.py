"""The `ask`, `run` and `check` subcommands."""

import asyncio
import functools
import inspect
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.methods import give_signature
from volcano_ray.cli.options import (
    Chosen,
    Command,
    ImageColumn,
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
from volcano_ray.core.chat import Conversation
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.images import decode, load_image
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import flag
from volcano_ray.data.photos import is_photo
from volcano_ray.methods import CHECK
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.replica import load_long_lived

History = Annotated[
    Path | None, typer.Option(help="JSON file of earlier turns, each with role and content.")
]


@dataclass(frozen=True)
class Batch:
    """The flags that `run` and `check` share."""

    out: Out = None
    images: Images = None
    image_column: ImageColumn = None
    id_column: Annotated[str | None, typer.Option(help="Default: id.")] = None
    limit: Limit = None
    replicas: Replicas = None
    pool: PoolName = None
    keep_going: KeepGoing = False


def _with_batch_flags(command: Command) -> Command:
    """Replaces a command's `batch` parameter with the fields of `Batch`."""
    flags = inspect.signature(Batch).parameters

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        batch = Batch(**{name: given.pop(name) for name in flags})
        command(batch=batch, **given)

    own = inspect.signature(command).parameters.values()
    spread = [each for p in own for each in (flags.values() if p.name == "batch" else [p])]
    give_signature(wrapper, spread)
    return wrapper


@with_flags("Model", "Method")
def ask(
    chosen: Chosen,
    image: Annotated[str, typer.Argument(help="Path or URL.")],
    question: str,
    history: History = None,
    json: Json = False,
) -> None:
    """Answer one question and show its trace. Starts no Ray."""
    method = chosen.method()
    _answer_one(chosen, method, read_chat(image, question, history), json)


@with_flags("Model", "Method")
@_with_batch_flags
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
    batch: Batch,
    question: Annotated[str | None, typer.Option(help="For rows or images that have none.")] = None,
    question_column: Annotated[str | None, typer.Option(help="Default: question.")] = None,
    json: Json = False,
) -> None:
    """Answer your own questions."""
    asking = {"question": question, "question_column": question_column}
    _answer_files("run", chosen, chosen.method(), inputs, batch, asking, json)


@with_flags("Model", "Check")
@_with_batch_flags
def check(
    chosen: Chosen,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGE TEXT | INPUT...",
            help="An image and a text or, with --out, files of `image` and `text`, as `run` reads.",
        ),
    ],
    batch: Batch,
    text_column: Annotated[str | None, typer.Option(help="Default: text.")] = None,
    json: Json = False,
) -> None:
    """Say which objects in anyone's text the image does not support, and correct the text."""
    method = chosen.method(mode=CHECK)
    if is_photo(inputs[0]) and len(inputs) != 2:
        raise InputError("give an IMAGE with one TEXT, in quotation marks")
    if len(inputs) != 2 or (batch.out and not is_photo(inputs[0])):
        asking = {"text_column": text_column or "text"}
        _answer_files("check", chosen, method, inputs, batch, asking, json)
    elif extra := [k for k, v in (asdict(batch) | {"text_column": text_column}).items() if v]:
        raise InputError(f"{flag(extra[0])} is for files of rows, and two of those need --out")
    else:
        image, text = inputs
        _answer_one(chosen, method, read_chat(image, text.strip() or "?", None).asking(text), json)


def read_chat(image: str, question: str, history: Path | None) -> Conversation:
    row: dict[str, Any] = {"image": image, "question": question}
    if history:
        from volcano_ray.data.tables import read_rows

        row["history"] = [turn.cells for turn in read_rows(str(history), ("role", "content"))]
    try:
        chat = Sample.from_row("", row).conversation(load_image)
        for each in chat.images:
            decode(each)  # a bad image is reported before the model takes its time to load
    except SampleError as error:
        raise InputError(str(error)) from error
    return chat


def _answer_one(chosen: Chosen, method: MethodSettings, chat: Conversation, json: bool) -> None:
    replica = load_long_lived(chosen.model())
    method = replica.defaults.fill(method)
    printing.announce(replica.settings, method)
    with redirect_stdout(sys.stderr):  # a user's method may print
        answer = asyncio.run(replica.answer(chat, method))
    if json:
        model = replica.settings.model
        printing.emit_json({"answer": answer.text, "trace": answer.trace, "model": model})
    else:
        printing.show_answer(answer.text, answer.trace)


def _answer_files(
    task: str,
    chosen: Chosen,
    method: MethodSettings,
    inputs: list[str],
    batch: Batch,
    asking: dict[str, Any],
    json: bool,
) -> None:
    from volcano_ray.data.user_input import UserInput, check_images_found
    from volcano_ray.report.source import recorded

    reading: dict[str, Any] = asking | {"images": batch.images, "limit": batch.limit}
    reading |= {"image_column": batch.image_column, "id_column": batch.id_column}
    source = UserInput(*inputs, **reading)
    head = next(source.chunks())
    if not batch.images:
        check_images_found(head, source.roots)
    if blind := sum(not sample.images and not sample.error for sample in head.samples):
        first = "the first " if head.end else ""
        printing.note(f"{blind:,} of {first}{len(head.samples):,} rows have no image.")
    origin = recorded({"data": inputs if len(inputs) > 1 else inputs[0], **reading})
    placing = batch.out, batch.replicas, batch.pool
    finished = run_batch(
        task,
        source,
        chosen,
        method,
        *placing,
        head=head,
        origin=origin,
        keep_going=batch.keep_going,
    )
    if not json:
        printing.show_claims(finished.summary)
    conclude(finished, json)
