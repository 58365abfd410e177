"""POPE's published forms: the official files, RePOPE's, LLaVA's, the hub's and VLMEvalKit's."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import PurePath
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.chat import Turn
from volcano_ray.core.errors import InputError
from volcano_ray.core.phrases import SHORT_ANSWER, without_instruction
from volcano_ray.core.sample import Sample
from volcano_ray.data import built_in
from volcano_ray.data.formats import TABLE_SUFFIXES, Row, suffix
from volcano_ray.data.photos import image_stem
from volcano_ray.data.questions import Questions
from volcano_ray.data.tables import Renaming, its_columns, read_rows
from volcano_ray.eval.scoring.harnesses import PREDICTION, plain_rows, with_embedded, yes_or_no

HUB_DATASET = "lmms-lab/POPE"
SPLITS = ("adversarial", "random", "popular")  # in the order of LLaVA's ids
LLAVA_ID_STEP = 10_000_000

_COLUMNS = (
    "question_id",
    "image",
    "image_source",
    "text",
    "question",
    "label",
    "answer",
    "category",
)


def read_questions(
    data: str | None,
    *,
    images: str | None = None,
    labels: str | None = None,
    limit: int | None = None,
    with_images: bool = True,
    renamed: Sequence[Renaming] = (),
) -> Questions:
    """Reads POPE's questions in any published form.

    `data` is a file, a folder, "sample", or None for the hub's copy.
    """
    if data == "sample":
        rows, folder = _sample_rows(), ""
    else:
        data = storage.absolute(data) if data else _download()
        folder = data if storage.is_folder(data) else os.path.dirname(data)
        rows = _rows(data, () if with_images else ("image",), renamed)
    root = storage.absolute(images) if images else folder
    questions = Questions(root)
    known_labels = cache(lambda: _official_labels(labels, folder))
    relabels = labels is not None and _is_repope(storage.absolute(labels))
    if relabels:  # it drops the ambiguous questions
        absent = set(SPLITS) - set(map(_split_of, _files_in(storage.absolute(str(labels)))))
        rows = (row for row in rows if row.cells["category"] not in absent)
        rows = (row for row in rows if _identity(row.cells) in known_labels())
    for place, cells in islice(rows, limit):
        label = None if relabels else cells["label"]
        if label is None and (label := known_labels().get(_identity(cells))) is None:
            raise InputError(f"{place}: no label for this question in {labels or folder}")
        image = cells.pop("embedded", None) or cells["image"]
        asked = Turn("user", f"{cells['question']}\n{SHORT_ANSWER}", (image,))
        id = f"{cells['category']}-{cells['question_id']}"
        questions.add(Sample(id, (asked,), columns=cells | {"label": label}), place)
    return questions


def for_each_split(rows: Iterable[Row]) -> Iterator[Row]:
    """VLMEvalKit has a question once, with a list of its splits and a number of its own."""
    for place, cells in rows:
        if "index" in cells and "question_id" not in cells and cells.get("category"):
            for split in str(cells["category"]).split(","):
                yield Row(place, cells | {"category": split.strip(), "question_id": cells["index"]})
        else:
            yield Row(place, cells)


def plain_question(text: str) -> str:
    """A question's text, normalised.

    The same in every revision and form: no format instruction, and the typo mended.
    """
    return without_instruction(text).replace("imange", "image")


def _identity(cells: dict[str, Any]) -> tuple[str, str]:
    return image_stem(cells["image"]), plain_question(cells["question"])


def _rows(data: str, skip: tuple[str, ...] = (), renamed: Sequence[Renaming] = ()) -> Iterator[Row]:
    files = _files_in(data)
    splits = [_split_of(file) for file in files]
    if len(set(splits)) < len(files):  # COCO's and GQA's files in one folder, say
        splits = [_stem(file) for file in files]
    for file, split in zip(files, splits, strict=True):
        rows = with_embedded(plain_rows(read_rows(file, _COLUMNS, skip, renamed)))
        for number, row in enumerate(for_each_split(rows), 1):
            yield Row(row.place, _normalised(row, split, number))


def _is_repope(labels: str) -> bool:
    return all("repope" in _stem(file).lower() for file in _files_in(labels))


def _stem(file: str) -> str:
    return PurePath(file.removesuffix(".gz")).stem


def _files_in(folder: str) -> list[str]:
    if not storage.is_folder(folder):
        return [folder]
    names = [n for n in storage.list_files(folder) if suffix(n) in TABLE_SUFFIXES]
    chosen = [n for n in names if _stem(n).lower().endswith(SPLITS)]
    chosen = chosen or [n for n in names if suffix(n) == ".parquet"]
    if chosen:
        return [f"{folder}/{name}" for name in chosen]
    for inner in ("data", "Full", "coco"):  # the hub's two layouts, and the official repository's
        if storage.is_folder(f"{folder}/{inner}"):
            return _files_in(f"{folder}/{inner}")
    raise InputError(f"{folder} holds no POPE files, such as coco_pope_random.json or Parquet")


def _split_of(file: str) -> str:
    stem = _stem(file)
    return next((split for split in SPLITS if split in stem.lower()), stem)


def _normalised(row: Row, split: str, number: int) -> dict[str, Any]:
    place, cells = row
    question, image = cells.get("text") or cells.get("question"), cells.get("image")
    name = image if isinstance(image, str) else None
    if name is None and cells.get("image_source"):
        name = f"{cells['image_source']}.jpg"
    if name is None and PREDICTION in cells:  # a sheet of VLMEvalKit's, which may name no photo
        name = str(cells.get("index", ""))
    if not isinstance(question, str) or not name:
        said = f"{place}: a POPE row needs `image` and `text` (or `question`)."
        raise InputError(f"{said} {its_columns(row)}")
    label = None if cells.get("label", cells.get("answer")) is None else yes_or_no(row)
    question_id, category = (
        cells.get("question_id", number),
        str(cells.get("category") or "").strip(),
    )
    with suppress(TypeError, ValueError):
        question_id = int(question_id)
        if category in SPLITS:
            question_id %= LLAVA_ID_STEP
    return {
        "category": category or split,
        "question_id": question_id,
        "image": name.strip(),
        "question": question.replace(SHORT_ANSWER, "").strip(),
        "label": label,
        **({"embedded": cells["embedded"]} if "embedded" in cells else {}),
    }


def _official_labels(labels: str | None, beside: str) -> dict[tuple[str, str], str]:
    """Finds the labels of LLaVA's questions in the official files.

    LLaVA's file has none. They are joined by image and question, so any revision serves.
    """
    try:
        rows = list(_rows(storage.absolute(labels or beside), skip=("image",)))
    except InputError as error:
        raise InputError(
            f"these questions have no labels, and {error}. Give the folder of the official "
            "coco_pope_*.json files with --labels."
        ) from error
    return {_identity(cells): cells["label"] for _, cells in rows}


def _sample_rows() -> Iterator[Row]:
    for number, case in enumerate(built_in.cases(), 1):
        cells = {"category": "sample", "question_id": number, "image": case.photo}
        cells |= {"question": case.question, "label": case.label, "embedded": case.image}
        yield Row(f"sample {number}", cells)


def _download() -> str:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(HUB_DATASET, repo_type="dataset", allow_patterns="data/test-*")
        _files_in(folder)
    except Exception as error:  # the hub's client raises many types when it is out of reach
        raise InputError(
            f"cannot download {HUB_DATASET} from the Hugging Face hub ({type(error).__name__}).\n"
            "With the official files and the COCO 2014 validation photos:\n"
            "  volcano-ray eval pope --data POPE/output/coco --images coco/val2014\n"
            "With the built-in sample:\n"
            "  volcano-ray eval pope --data sample"
        ) from error
    return folder
