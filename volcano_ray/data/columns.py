"""Which columns hold a row's id, image and question, and what shows that one is misnamed."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from volcano_ray.data.photos import is_photo
from volcano_ray.errors import InputError
from volcano_ray.sample import Sample

COLUMNS = ("id", "image", "question", "history", "messages")
_NAMES_AN_IMAGE = re.compile(r"image|img|photo|picture", re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"file|path|url", re.IGNORECASE)
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF")


class ColumnNames(NamedTuple):
    """What the user's file calls each, where that is not the usual name."""

    id: str | None = None
    image: str | None = None
    question: str | None = None

    def given(self) -> dict[str, str]:
        return {usual: name for usual, name in self._asdict().items() if name}

    def known(self) -> tuple[str, ...]:
        """For a reader, which finds these whatever their case."""
        return (*self.given().values(), *COLUMNS)

    def usual(self, cells: dict[str, Any]) -> dict[str, Any]:
        """A column that had one of the usual names is kept as `input_image` and so on."""
        if not any(self):
            return cells
        taken = {usual: _spelt(name) for usual, name in self.given().items()}
        others = (each for each in cells.items() if each[0] not in taken.values())
        kept = {f"input_{name}" if name in taken else name: cell for name, cell in others}
        return {usual: cells[name] for usual, name in taken.items() if name in cells} | kept

    def sample(self, id: str | int, cells: Mapping[str, Any]) -> Sample:
        """Of `usual` cells. A row is not answered blind if it seems to give an image."""
        sample = Sample.from_row(id, cells)
        if sample.images or sample.error or self.image:
            return sample
        for name, cell in cells.items():
            is_named_so = "image" not in cells and _NAMES_AN_IMAGE.search(name) and _is_filled(cell)
            if name not in COLUMNS and (is_named_so or _is_image(cell)):
                said = f"the row has no `image`, but `{name}` seems to hold one"
                return replace(sample, error=f"{said}: say which column does with --image-column")
        return sample

    def check(self, location: str, first: Mapping[str, Any], *, has_question: bool = False) -> None:
        """`first` has a cell from each column, by its name in the file."""
        if not first:
            raise InputError(f"{location} holds no rows")
        found = f"Its columns are {', '.join(first)}"
        if any(is_photo(name) or "://" in name for name in first):
            raise InputError(f"{location} needs a header: a first line such as `image`. {found}")
        for usual, name in self.given().items():
            if _spelt(name) not in first:
                raise InputError(f"{location} has no `{name}` for --{usual}-column. {found}")
        cells = self.usual(dict(first))
        if not (has_question or {"question", "messages"} & cells.keys()):
            raise InputError(
                f"{location} has no `question` or `messages` column, only {', '.join(first)}. "
                "Name one with --question-column, or give --question."
            )
        if {"image", "images", "messages"} & cells.keys():
            return
        alike = [name for name in cells if name not in COLUMNS and _may_be_image(name, cells[name])]
        if alike or "question" not in cells:  # one question for all rows must be about something
            raise InputError(
                f"{location} has no `image` column. {found}. Name the one with the images, as in "
                f"--image-column {(alike or list(first))[0]}; questions about no image take a null "
                "`image`."
            )


def used_columns(names: Collection[str]) -> set[str]:
    """LLaMA-Factory's `images` stands for `image`."""
    return {*COLUMNS, *(() if "image" in names else ("images",))}


def _spelt(name: str) -> str:
    """As a reader gives it."""
    return name.lower() if name.lower() in COLUMNS else name


def _may_be_image(name: str, cell: Any) -> bool:
    return bool(_NAMES_AN_IMAGE.search(name) or _NAMES_A_FILE.search(name)) or _is_image(cell)


def _is_filled(cell: Any) -> bool:
    return bool(cell) if isinstance(cell, str | bytes | list | dict) else hasattr(cell, "shape")


def _is_image(cell: Any) -> bool:
    match cell:
        case str():
            return cell.startswith("data:image/") or is_photo(cell.strip().partition("?")[0])
        case bytes():
            return cell.startswith(_IMAGE_SIGNATURES)
        case Mapping():
            return any(map(_is_image, cell.values()))
        case list():
            return any(map(_is_image, cell))
    return False
