"""The input of `run`: a file of questions, or a folder of images and one question."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import PIL.Image

from volcano_ray import storage
from volcano_ray.errors import InputError
from volcano_ray.inputs.conversations import image_root
from volcano_ray.inputs.questions import Questions
from volcano_ray.inputs.tables import Row, read_rows, suffix
from volcano_ray.sample import Sample

COLUMNS = ("id", "image", "question", "history", "messages")
_LIKE_AN_IMAGE_COLUMN = re.compile(r"image|img|photo|picture|file|path|url", re.IGNORECASE)


def read_questions(
    location: str,
    *,
    images: str | None = None,
    question: str | None = None,
    limit: int | None = None,
) -> Questions:
    location = storage.absolute(location)
    if storage.is_folder(location):
        rows, root = _folder_rows(location, question), location
    else:
        rows = read_rows(location, COLUMNS)
        root = image_root(location, images)
    questions = Questions(root)
    columns: dict[str, None] = {}
    for index, (place, cells) in enumerate(islice(rows, limit)):
        if question is not None and not cells.get("question") and not cells.get("messages"):
            cells["question"] = question
        columns |= dict.fromkeys(cells)
        has_id = str(cells.get("id") if cells.get("id") is not None else "").strip()
        where = place if has_id else f"{place} (which has no id, and so takes its number from 0)"
        questions.add(_sample(index, place, cells), where)
    check_columns(location, list(columns))
    return questions


def _sample(index: int, place: str, cells: dict[str, object]) -> Sample:
    id = cells.get("id")
    if isinstance(id, str):
        id = id.strip()
    if id is None or id == "":
        id = index
    if not isinstance(id, str | int | float):
        raise InputError(f"{place}: an id must be text or a number, not {id!r:.60}")
    sample = Sample.from_row(str(id) if isinstance(id, float) else id, cells)
    names = [image for image in sample.images if isinstance(image, str)]
    names = [name for name in names if not name.startswith("data:")]
    carried = {
        **({"image": names[0] if len(names) == 1 else names} if names else {}),
        **({"question": sample.messages[-1].text} if sample.messages else {}),
        **{name: cell for name, cell in cells.items() if name not in COLUMNS},
    }
    return replace(sample, columns=carried)


def _folder_rows(folder: str, question: str | None) -> Iterator[Row]:
    if question is None:
        raise InputError(f"{folder} is a folder: give the --question to ask of each image in it")
    # Phones' HEIC photos get a row too, so that they fail by name and are not passed over.
    suffixes = {".heic", ".heif"} | {
        extension
        for extension, kind in PIL.Image.registered_extensions().items()
        if kind in ("JPEG", "MPO", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
    }
    names = [n for n in storage.list_files(folder, recursive=True) if suffix(n) in suffixes]
    if not names:
        raise InputError(f"{folder} holds no images")
    return (Row(f"{folder}/{name}", {"id": name, "image": name}) for name in names)


def check_columns(location: str, columns: list[str]) -> None:
    if not columns:
        raise InputError(f"{location} holds no rows")
    if "question" not in columns and "messages" not in columns:
        raise InputError(
            f"{location} has no `question` or `messages` column, only {', '.join(columns)}. "
            "Rename one, or give --question."
        )
    alike = [name for name in columns if _LIKE_AN_IMAGE_COLUMN.search(name)]
    if alike and "image" not in columns and "messages" not in columns:
        raise InputError(
            f"{location} has no `image` column. Rename `{alike[0]}` if it holds the images; "
            "questions about no image take a null `image`."
        )
