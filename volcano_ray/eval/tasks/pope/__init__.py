"""POPE (Li et al., EMNLP 2023): yes/no questions about whether an object is in a photo."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.sample import Sample
from volcano_ray.data.formats import Row
from volcano_ray.data.questions import Questions
from volcano_ray.eval.scoring.statistics import Totals, Unit, ratio
from volcano_ray.eval.scoring.task import Answers, Id, Task, Verdicts, json_lines
from volcano_ray.eval.tasks.pope.answer_files import AnswerIndex, with_split
from volcano_ray.eval.tasks.pope.question_files import (
    LLAVA_ID_STEP,
    SPLITS,
    for_each_split,
    read_questions,
)


class Pope(Task):
    mode = "volcano"
    max_new_tokens = 128  # the cap in the Volcano authors' script
    takes = ("labels",)
    columns: ClassVar = {
        "id": "question_id",
        "image": "image",
        "question": "text",
        "answer": "label",
    }
    shares = ("accuracy", "precision", "recall", "f1", "yes_ratio")
    answer_columns = ("answer", "text")

    def read(self, with_images: bool) -> Questions:
        given = self.sources
        return read_questions(
            given.data,
            images=given.images,
            labels=given.labels,
            limit=given.limit,
            with_images=with_images,
            renamed=self.renamings,
        )

    def answer_rows(self, location: str) -> list[Row]:
        rows = [with_split(row, location) for row in for_each_split(super().answer_rows(location))]
        for _, cells in rows:
            if "index" in cells and "image" not in cells and self.sources.data != location:
                raise InputError(f"{location} names no photos, and has its own labels: drop --data")
            if cells.keys() & {"image", "question_id"}:
                cells.pop("id", None)  # these say more: ids differ between revisions and forms
        return rows

    def holds_labels(self, answers: str) -> bool:
        """VLMEvalKit's sheet does."""
        first = next(self.rows(answers))
        return first.cells.keys() >= {"index", "answer", "prediction"}

    def identify(self, samples: Sequence[Sample], rows: Sequence[Row]) -> Iterator[list[Id]]:
        index = AnswerIndex(samples, rows)
        return ([sample.id for sample in index.find(row, at)] for at, row in enumerate(rows))

    def units(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterator[Unit]:
        for sample in samples:
            answer, split, label = (
                answers.get(sample.id),
                sample.columns["category"],
                sample.columns["label"],
            )
            said = read_yes_no(answer, sample.columns["question"])
            counts = {f"{split}/{label} {said}": 1}
            if said is None:
                counts["missing" if answer is None else "unreadable"] = 1
            official = {f"{split}/{label} {_read_officially(answer)}": 1}
            yield Unit.of(sample, [split], said == label, counts, official)

    @staticmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        """The unweighted mean of the splits, as published."""
        splits = sorted({name.rpartition("/")[0] for name in totals} - {""})
        by_split = [_split_metrics(totals, split) for split in splits]
        present = sum(~np.isnan(each["accuracy"]) for each in by_split)  # a resample may lack one
        return {
            name: ratio(sum(np.nan_to_num(each[name]) for each in by_split), present)
            for name in Pope.shares
        }

    def export(self, samples: Sequence[Sample], answers: Answers) -> dict[str, bytes]:
        """POPE's own form for each split, and LLaVA's for all."""
        official: dict[str, list[object]] = {}
        llava = []
        for sample in samples:
            row, text = sample.columns, answers.get(sample.id) or ""
            official.setdefault(row["category"], []).append(
                {"question": row["question"], "answer": text}
            )
            number = row["question_id"]
            if row["category"] in SPLITS and isinstance(number, int):
                number += SPLITS.index(row["category"]) * LLAVA_ID_STEP
            llava.append({"question_id": number, "prompt": sample.messages[0].text, "text": text})
        files = {
            f"pope_{split.replace('/', '_')}.jsonl": json_lines(rows)
            for split, rows in official.items()
        }
        return files | {"llava.jsonl": json_lines(llava)}


def _read_officially(answer: str | None) -> str:
    """Anything but a bare `No`, `no` or `not` before the first full stop is a yes."""
    words = (answer or "").partition(".")[0].replace(",", "").split(" ")
    return "no" if {"No", "no", "not"} & set(words) else "yes"


def _split_metrics(totals: Totals, split: str) -> dict[str, Any]:
    def count(labels: str, said: str = "yes no None") -> Any:
        return sum(totals[f"{split}/{a} {b}"] for a in labels.split() for b in said.split())

    hits, said_yes, asked = count("yes", "yes"), count("yes no", "yes"), count("yes no")
    claimed = said_yes + count("no", "None")  # an unreadable answer counts as the wrong one
    return {
        "accuracy": ratio(hits + count("no", "no"), asked),
        "precision": ratio(hits, claimed, empty=0),
        "recall": ratio(hits, count("yes"), empty=0),
        "f1": ratio(2 * hits, claimed + count("yes"), empty=0),
        "yes_ratio": ratio(said_yes, asked),
    }
