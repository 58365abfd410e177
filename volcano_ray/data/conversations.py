"""LLaVA's conversation format, in which training data comes."""

import os
from collections.abc import Iterator
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.chat import Turn
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import PLACEHOLDER, Sample, image_sources, place_images, valid_text
from volcano_ray.data.tables import read_rows

_ASKS = ("human", "user")
_ANSWERS = ("gpt", "assistant")


def read_conversations(location: str) -> Iterator[Sample]:
    """Reads a file's records. A bad one carries its error; a file of another kind is refused."""
    rows = read_rows(storage.absolute(location), ("id", "image", "conversations"))
    for index, (place, cells) in enumerate(rows):
        if index == 0 and "conversations" not in cells:
            raise InputError(f"{place} has no `conversations`: is this in LLaVA's format?")
        id = str(cells.get("id", index))
        try:
            yield Sample(id, *_messages(cells), columns={"place": place})
        except InputError as error:
            yield Sample(id, columns={"place": place}, error=str(error))


def image_root(location: str, images: str | None) -> str:
    return storage.absolute(images) if images else os.path.dirname(storage.absolute(location))


def one_turn(id: str, image: str, question: str, answer: str) -> dict[str, Any]:
    turns = [("human", f"{PLACEHOLDER}\n{question}"), ("gpt", answer)]
    return {"id": id, "image": image, "conversations": [{"from": f, "value": v} for f, v in turns]}


def _messages(cells: dict[str, Any]) -> tuple[tuple[Turn, ...], str | None]:
    turns, images = cells.get("conversations"), image_sources(cells.get("image") or None)
    if not isinstance(turns, list):
        raise InputError("`conversations` must be a list")
    messages: list[Turn] = []
    system = None
    for turn in turns:
        match turn:
            case {"from": "system", "value": str(text)} if not messages:
                system = valid_text(text)
            case {"from": who, "value": str(text)} if who in _ASKS and len(messages) % 2 == 0:
                messages.append(Turn("user", valid_text(text)))
            case {"from": who, "value": str(text)} if who in _ANSWERS and len(messages) % 2:
                messages.append(Turn("assistant", valid_text(text)))
            case _:
                raise InputError("turns need a `value`, and must be `from` human and gpt by turns")
    return tuple(place_images(messages, images)), system
