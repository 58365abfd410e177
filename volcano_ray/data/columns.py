"""Which columns hold a row's id, image and question, and what shows that one is misnamed."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import IMAGE_KEYS, Sample, turns_of
from volcano_ray.data.photos import is_photo

COLUMNS = ("id", "image", "question", "history", "messages")
_IMAGE = r"(image|img|photo|picture|\bpic(?![a-rt-z]))"
_NAMES_AN_IMAGE = re.compile(_IMAGE, re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"file|path|url", re.IGNORECASE)
_NAMES_ONLY_A_FILE = re.compile(r"ur[li]s?|src|files?|(file.?)?paths?|file.?names?", re.IGNORECASE)
# Not `image_url`, `mask` or `thumbnail`, which describe the photo that the row already has.
_FURTHER = r"(\d\d?|[b-d]|two|second|other|extra|ref|reference|right|after)"
_NAMES_A_FURTHER_IMAGE = re.compile(
    rf"({_IMAGE}(s|(.?(url|path|file))?[ _-]?{_FURTHER})|{_FURTHER}[ _-]?{_IMAGE}s?)"
    r"(.?(url|path|file)s?)?",
    re.IGNORECASE,
)
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF")


class ColumnNames(NamedTuple):
    """What the user's file calls each, where that is not the usual name."""

    id: str | None = None
    image: str | None = None
    question: str | None = None

    def given(self) -> dict[str, str]:
        return {usual: name for usual, name in self._asdict().items() if name}

    def asked_as(self) -> str:
        """The output's column for the question."""
        return "question"

    def known(self) -> tuple[str, ...]:
        """The column names that a reader should find whatever their case."""
        return (*self.given().values(), *COLUMNS)

    def suiting(self, cells: Mapping[str, Any]) -> ColumnNames:
        """These names or, for a row of one of LLaVA's question files, LLaVA's."""
        is_llavas = "question_id" in cells and "text" in cells and not self.question
        if not is_llavas or cells.keys() & {"question", "messages", "prompt"}:
            return self
        id = self.id or (None if "id" in cells else "question_id")
        return self._replace(id=id, question="text")

    def usual(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Renames cells to the usual names. One that had such a name becomes `input_image`, say."""
        if not any(self):
            return cells
        taken = {usual: self._spelt(name) for usual, name in self.given().items()}
        others = (each for each in cells.items() if each[0] not in taken.values())
        kept = {f"input_{name}" if name in taken else name: cell for name, cell in others}
        return {usual: cells[name] for usual, name in taken.items() if name in cells} | kept

    def sample(self, id: str | int, cells: Mapping[str, Any]) -> Sample:
        """The sample of `usual` cells. It fails if it seems to hold an image that is not read."""
        sample = Sample.from_row(id, cells)
        if sample.error or not (name := next(self._unread(sample, cells), None)):
            return sample
        option = self._option("image")
        if sample.images:
            said = f"`{name}` seems to hold a further image: list them all in `image`"
            return replace(sample, error=f"{said}, or name the only column to read with {option}")
        if self.image:
            name = name.removeprefix("input_")
        said = f"the row has no `{self.image or 'image'}`, but `{name}` seems to hold one"
        return replace(sample, error=f"{said}: say which column does with {option}")

    def _unread(self, sample: Sample, cells: Mapping[str, Any]) -> Iterator[str]:
        """The columns, and the keys of turns, with an image that the model would not see."""
        for name, cell in cells.items():
            if name in COLUMNS or not _is_filled(cell):
                continue
            if sample.images:
                is_further = not self.image and _NAMES_A_FURTHER_IMAGE.fullmatch(name)
                is_unread = is_further and _is_new(cell, sample)
            elif self.image:  # whose nulls are meant
                is_in_its_place = "image" not in cells and _NAMES_AN_IMAGE.search(name)
                is_unread = name == "input_image" or (is_in_its_place and _is_new(cell, sample))
            else:
                is_unread = _stands_for_image(name, cell, is_null="image" in cells)
            if is_unread:
                yield name
        for turn in () if self.image else turns_of(cells):
            if not any(_is_filled(turn.get(key)) for key in IMAGE_KEYS):
                for name in sorted(turn.keys() - {"role", "content"}):
                    if _may_be_image(name, turn[name]) and _is_new(turn[name], sample):
                        yield name

    def check(self, location: str, first: Mapping[str, Any], *, has_question: bool = False) -> None:
        """Refuses a file that lacks a needed column. `first` has a cell from each of its own."""
        if not first:
            raise InputError(f"{location} holds no rows")
        found = f"Its columns are {', '.join(first)}"
        if any(is_photo(name) or "://" in name for name in first):
            raise InputError(f"{location} needs a header: a first line such as `image`. {found}")
        for usual, name in self.given().items():
            is_in_messages = name == usual == "image" and "messages" in first
            if self._spelt(name) not in first and not is_in_messages:
                raise InputError(f"{location} has no `{name}` for {self._option(usual)}. {found}")
        cells = (self if has_question else self.suiting(first)).usual(dict(first))
        if not (has_question or {"question", "messages"} & cells.keys()):
            raise InputError(
                f"{location} has no `question` or `messages` column, only {', '.join(first)}. "
                f"Name one with {self._option('question')}{self._or_ask()}."
            )
        if {"image", "images", "messages"} & cells.keys():
            return
        alike = [name for name in cells if name not in COLUMNS and _may_be_image(name, cells[name])]
        if alike or "question" not in cells:  # one question for all rows must be about something
            raise InputError(
                f"{location} has no `image` column. {found}. Name the one with the images, as in "
                f"{self._option('image')} {(alike or list(first))[0]}. No other is read: several "
                "images go in a list, and questions about no image take a null `image`."
            )

    def _option(self, usual: str) -> str:
        return f"--{usual}-column"

    def _or_ask(self) -> str:
        return ", or give --question"

    def _spelt(self, name: str) -> str:
        """A column's name as a reader gives it."""
        return name.lower() if name.lower() in COLUMNS else name


class DatasetColumnNames(ColumnNames):
    """Column names for a Ray Dataset: given by keyword, and matched exactly."""

    def _option(self, usual: str) -> str:
        return f"{usual}_column"

    def _or_ask(self) -> str:
        return ""

    def _spelt(self, name: str) -> str:
        return name


class TextColumnNames(ColumnNames):
    """For `check`, whose text stands where the question would."""

    def asked_as(self) -> str:
        return self._spelt(self.question or "text")

    def sample(self, id: str | int, cells: Mapping[str, Any]) -> Sample:
        text = cells.get("question")
        if not isinstance(text, str) or not text.strip():
            return Sample(id, error=f"`{self.asked_as()}` must hold a text, not {text!r:.60}")
        return super().sample(id, cells)

    def _option(self, usual: str) -> str:
        return super()._option("text" if usual == "question" else usual)


def used_columns(names: Collection[str]) -> set[str]:
    """The columns that make up a sample. LLaMA-Factory's `images` stands for `image`."""
    return {*COLUMNS, *(() if "image" in names else ("images",))}


def _stands_for_image(name: str, cell: Any, *, is_null: bool) -> bool:
    """Whether a column seems to hold the image that its row lacks."""
    if _NAMES_AN_IMAGE.search(name):
        return not is_null or bool(_NAMES_A_FILE.search(name)) or _is_image(cell, or_url=True)
    return _is_image(cell) or (not is_null and bool(_NAMES_ONLY_A_FILE.fullmatch(name)))


def _is_new(cell: Any, sample: Sample) -> bool:
    """Whether the cell holds an image or a URL that the sample lacks."""
    cells = cell if isinstance(cell, list) else [cell]
    return any(_is_image(each, or_url=True) and each not in sample.images for each in cells)


def _may_be_image(name: str, cell: Any) -> bool:
    return bool(_NAMES_AN_IMAGE.search(name) or _NAMES_A_FILE.search(name)) or _is_image(cell)


def _is_filled(cell: Any) -> bool:
    return bool(cell) if isinstance(cell, str | bytes | list | dict) else hasattr(cell, "shape")


def _is_image(cell: Any, *, or_url: bool = False) -> bool:
    match cell:
        case str() if or_url and re.match(r"\s*\w+://", cell):
            return True
        case str():
            return cell.startswith("data:image/") or is_photo(cell.strip().partition("?")[0])
        case bytes():
            return cell.startswith(_IMAGE_SIGNATURES)
        case Mapping():
            return _is_image(list(cell.values()), or_url=or_url)
        case list():
            return any(_is_image(each, or_url=or_url) for each in cell)
    return False
