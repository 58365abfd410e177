"""LLaVA's and LLaMA-Factory's conversation formats, in which training data comes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.chat import Turn
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import (
    IMAGE_KEYS,
    PLACEHOLDER,
    Sample,
    image_sources,
    place_images,
    valid_text,
)
from volcano_ray.data.tables import Renaming, its_columns, read_rows

LOSS_GROUP = "loss_group"  # a record's kind. Each gets a share of the loss by its records
_TURNS = ("conversations", "messages")
_ASKS = ("human", "user")
_ANSWERS = ("gpt", "assistant")


def read_conversations(location: str, image_column: str | None = None) -> Iterator[Sample]:
    """Reads a file's records. A bad one carries its error; a file of another kind is refused."""
    renamed = [Renaming("--image-column", image_column, "image")] if image_column else []
    known = ("id", *IMAGE_KEYS, *_TURNS)
    for index, row in enumerate(read_rows(storage.absolute(location), known, renamed=renamed)):
        place, cells = row
        if index == 0 and not cells.keys() & {*_TURNS, "instruction"}:
            said = f"{place} has no `conversations`: is this in LLaVA's or LLaMA-Factory's format?"
            raise InputError(f"{said} {its_columns(row)}")
        id = str(cells.get("id", index))
        try:
            group = {LOSS_GROUP: str(cells[LOSS_GROUP])} if cells.get(LOSS_GROUP) else {}
            yield Sample(id, *_messages(cells), columns={"place": place, **group})
        except InputError as error:
            yield Sample(id, columns={"place": place}, error=str(error))


def as_question(cells: dict[str, Any]) -> dict[str, Any]:
    """A record to train on as a row to ask: its last reply becomes its `answer`."""
    is_record = (
        "images" in cells if "messages" in cells else cells.keys() & {"conversations", "output"}
    )
    if not is_record or cells.keys() & {"question", "answer"}:
        return cells
    with suppress(InputError):  # the row's own reader names what is wrong
        turns, system = _messages(cells | {"image": None, "images": None})
        if len(turns) > 1 and turns[-1].role == "assistant":
            asked = [{"role": "system", "content": system}] if system else []
            asked += ({"role": turn.role, "content": turn.text} for turn in turns[:-1])
            used = {*_TURNS, "instruction", "input", "output", "history", "system", "image"}
            own = {name: cell for name, cell in cells.items() if name not in used}
            images = cells.get("image") or cells.get("images")
            return own | {"messages": asked, "images": images, "answer": turns[-1].text}
    return cells


def image_root(location: str, images: str | None) -> str:
    return storage.absolute(images) if images else os.path.dirname(storage.absolute(location))


def one_turn(id: str, image: str, question: str, answer: str) -> dict[str, Any]:
    turns = [("human", f"{PLACEHOLDER}\n{question}"), ("gpt", answer)]
    return {"id": id, "image": image, "conversations": [{"from": f, "value": v} for f, v in turns]}


def _messages(cells: dict[str, Any]) -> tuple[tuple[Turn, ...], str | None]:
    images = image_sources(cells.get("image") or cells.get("images") or None)
    messages: list[Turn] = []
    system = valid_text(cells["system"]) if isinstance(cells.get("system"), str) else None
    for turn in _turns(cells):
        match turn:
            case {"from": who, "value": str(text)} | {"role": who, "content": str(text)}:
                is_asking = len(messages) % 2 == 0
                if who == "system" and not messages:
                    system = valid_text(text)
                    continue
                if who in (_ASKS if is_asking else _ANSWERS):
                    messages.append(Turn("user" if is_asking else "assistant", valid_text(text)))
                    continue
        raise InputError("turns need a `value`, and must be `from` human and gpt by turns")
    return tuple(place_images(messages, images)), system or None


def _turns(cells: dict[str, Any]) -> list[Any]:
    if not cells.keys() & _TURNS and "instruction" in cells:  # Alpaca's form
        asked = "\n".join(str(cells[name]) for name in ("instruction", "input") if cells.get(name))
        history = cells.get("history") if isinstance(cells.get("history"), list) else []
        pairs = [*(history or ()), [asked, cells.get("output")]]
        texts = (text for pair in pairs for text in (pair if isinstance(pair, list) else [None]))
        return [{"from": who, "value": text} for who, text in zip(cycle(("human", "gpt")), texts)]
    if not isinstance(turns := cells.get("conversations", cells.get("messages")), list):
        raise InputError("`conversations` must be a list")
    return turns
