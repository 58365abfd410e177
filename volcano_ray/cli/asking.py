"""One question from the command line."""

from pathlib import Path
from typing import Annotated, Any

import typer

from volcano_ray.core.chat import Conversation
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.images import decode, load_image
from volcano_ray.core.sample import Sample

History = Annotated[
    Path | None, typer.Option(help="JSON file of earlier turns, each with role and content.")
]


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
