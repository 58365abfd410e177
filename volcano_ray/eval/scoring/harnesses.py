"""The files of lmms-eval and VLMEvalKit, as rows like those of any other file."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from volcano_ray.core.errors import InputError
from volcano_ray.data.formats import Row

PREDICTION = "(prediction)"  # the cell of a model's answer, where `answer` could be the label
_LONGEST_REFERENCE = 64  # a shorter image cell is the index of the row that holds the image
_IDENTIFYING = (
    "question_id",
    "image_id",
    "index",
    "question",
    "category",
    "subcategory",
    "set_id",
    "figure_id",
    "image_source",
)


def plain_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """A harness's rows get PREDICTION, and `label` where they have one. Others stay as they are."""
    for place, cells in rows:
        logs = cells.get("logs")  # of lmms-eval before 0.3
        if isinstance(logs, list) and all(isinstance(each, dict) for each in logs):
            logs = enumerate(logs, 1)
            yield from plain_rows(Row(f"{place}, log {number}", each) for number, each in logs)
        elif "filtered_resps" in cells:
            yield Row(place, _of_lmms_eval(cells))
        elif cells.keys() >= {"index", "prediction"}:
            yield Row(place, _of_vlmevalkit(cells))
        else:
            yield Row(place, cells)


def _of_lmms_eval(cells: dict[str, Any]) -> dict[str, Any]:
    """Newer logs drop the question's own record, but each metric repeats some of it."""
    records = [each for each in cells.values() if isinstance(each, dict)]
    plain = {name: each[name] for each in records for name in _IDENTIFYING if name in each}
    if source := plain.pop("image_source", None):
        plain["image"] = f"{source}.jpg"
    answer = cells["filtered_resps"]
    while isinstance(answer, list):
        answer = answer[0] if answer else None
    if isinstance(cells.get("input"), str):
        plain["prompt"] = cells["input"]
    return plain | {"doc_id": cells.get("doc_id"), "label": cells.get("target"), PREDICTION: answer}


def _of_vlmevalkit(cells: dict[str, Any]) -> dict[str, Any]:
    renamed = {"prediction": PREDICTION, "answer": "label", "image_path": "image"}
    plain = {renamed.get(name, name): cell for name, cell in cells.items() if name != "id"}
    has_failed = str(plain[PREDICTION]).startswith("Failed to obtain answer via API")
    return plain | {PREDICTION: None} if has_failed else plain


def with_embedded(rows: Iterable[Row]) -> Iterator[Row]:
    """Moves a photo that a row holds to `embedded`, and leaves a name for it in `image`.

    The hub's Parquet holds bytes. VLMEvalKit's TSV holds base64, or an earlier row's index.
    """
    held: dict[str, dict[str, Any]] = {}
    for place, cells in rows:
        index, own = str(cells.get("index")), {}
        match cells.get("image"):
            case bytes(content) | {"bytes": bytes(content)}:
                own = {"image": None, "embedded": content}
            case str(text) if "index" in cells and text in held:
                own = held[text]
            case str(text) if "index" in cells and len(text) > _LONGEST_REFERENCE:
                with suppress(ValueError):  # a long path
                    content = base64.b64decode(text, validate=True)
                    own = held[index] = {
                        "image": cells.get("image_path") or index,
                        "embedded": content,
                    }
        yield Row(place, cells | own)


def yes_or_no(row: Row) -> str:
    """A row's label, from `label` or `answer`."""
    label = row.cells.get("label", row.cells.get("answer"))
    if (word := str(label).strip().lower().removesuffix(".")) not in ("yes", "no"):
        raise InputError(f"{row.place}: the label must be yes or no, not {label!r:.60}")
    return word
