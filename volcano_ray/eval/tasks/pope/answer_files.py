"""Finds the question behind each row of an answer file: ours, LLaVA's, POPE's or a harness's."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Sample
from volcano_ray.data.formats import Row
from volcano_ray.data.photos import image_stem
from volcano_ray.eval.tasks.pope.question_files import (
    LLAVA_ID_STEP,
    SPLITS,
    plain_question,
)

_HUB_SPLITS, _HUB_SPLIT_ROWS = ("adversarial", "popular", "random"), 3000


def with_split(row: Row, location: str) -> Row:
    """Newer logs of lmms-eval give a split only by their name, or by the row's place."""
    number = row.cells.get("doc_id")
    if row.cells.get("category") or not isinstance(number, int):
        return row
    named = [split for split in SPLITS if f"pope_{split[:3]}" in os.path.basename(location)]
    by_place = _HUB_SPLITS[min(number // _HUB_SPLIT_ROWS, 2)]
    return Row(row.place, row.cells | {"category": named[0] if named else by_place})


def _question(cells: dict[str, Any]) -> str | None:
    asked = (
        cells.get("question") or cells.get("prompt") or ("answer" in cells and cells.get("text"))
    )
    return plain_question(str(asked)) if asked else None


class AnswerIndex:
    def __init__(self, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        self._samples, self._row_count = samples, len(rows)
        self._splits = list(dict.fromkeys(sample.columns["category"] for sample in samples))
        self._by_id = {str(sample.id): sample for sample in samples}
        self._by_content: dict[tuple[str, str], list[Sample]] = defaultdict(list)
        for sample in samples:
            content = (
                image_stem(sample.columns["image"]),
                plain_question(sample.columns["question"]),
            )
            self._by_content[content].append(sample)
        self._has_llava_ids = any(_number(row.cells) >= LLAVA_ID_STEP for row in rows)

    def find(self, row: Row, position: int) -> list[Sample]:
        cells, question = row.cells, _question(row.cells)
        split, number = cells.get("category"), _number(cells)
        if not split and self._has_llava_ids and 0 <= number < len(SPLITS) * LLAVA_ID_STEP:
            split = SPLITS[number // LLAVA_ID_STEP]
        if self._splits[0] not in SPLITS and split not in self._splits:
            split = None  # the data file's name does not say which split it is
        if question and isinstance(cells.get("image"), str):
            found = self._by_content.get((image_stem(cells["image"]), question), [])
            return [sample for sample in found if not split or sample.columns["category"] == split]
        if number >= 0:
            id = f"{split or self._only_split(row, number)}-{number % LLAVA_ID_STEP}"
            sample = self._by_id.get(id)
        elif question and self._row_count == len(self._samples):
            sample = self._samples[position]  # the official form; its wording is checked below
        elif question and len(self._splits) == 1 and self._row_count > len(self._samples):
            sample = self._by_id.get(f"{self._splits[0]}-{position + 1}")  # RePOPE keeps the ids
        else:
            raise InputError(
                f"{row.place} has no `question_id`, `id` or `image`. Without one, the file must "
                "repeat every `question`, in order."
            )
        if sample and question and question != plain_question(sample.columns["question"]):
            raise InputError(
                f"{row.place} answers {question!r}, but {sample.id} is "
                f"{sample.columns['question']!r}. POPE's revisions number the random split "
                "differently: give as --data the question file that was answered (for LLaVA, "
                "llava_pope_test.jsonl, with --labels)."
            )
        return [sample] if sample else []

    def _only_split(self, row: Row, number: int) -> str:
        if len(self._splits) == 1:
            return self._splits[0]
        raise InputError(
            f"{row.place}: question_id {number} is in every split. Add `category` or `image` to "
            "the answers, or give one split's file as --data."
        )


def _number(cells: dict[str, Any]) -> int:
    with suppress(KeyError, TypeError, ValueError):
        return int(cells["question_id"])
    return -1
