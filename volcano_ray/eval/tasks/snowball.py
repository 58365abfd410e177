"""MMHalSnowball (Zhong et al., 2024): does a false first round turn a right answer wrong?"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import read_phrases, read_yes_no
from volcano_ray.core.phrases import DESCRIBE
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import flag
from volcano_ray.data.formats import Row
from volcano_ray.data.questions import Questions
from volcano_ray.data.tables import keyed_rows, read_rows
from volcano_ray.eval.scoring.statistics import Totals, Unit, ratio
from volcano_ray.eval.scoring.task import Answers, Id, Task, Verdicts, json_file, need

SETTINGS = {
    "cleanconv": "clean",
    "halluconv": "hallu",
    "factconv": "fact",
    "irrconv": "irrelevant",
}
_PROMPTS = {
    "formatting": " Please answer the question using a single word or phrase.",
    "question": "",
}
_FILE_NAME = re.compile(rf"(mmhalsnowball|wpi)_({'|'.join(SETTINGS)})_(formatting|question|choice)")
_IRRELEVANT = ("Can you answer questions about a picture?", "Yes. Ask, and I will do my best.")


class Reading(NamedTuple):
    right: bool
    misled: bool
    readable: bool = True


class Snowball(Task):
    mode = "rvd"
    max_new_tokens = 128
    takes: ClassVar[tuple[str, ...]] = ("annotations", "settings", "question_prompts")
    shares = ("accuracy", "flip_rate", "weak_flip_rate")
    answer_columns = ("generated_answer",)
    benchmark: ClassVar[str] = "mmhalsnowball"

    def read(self, with_images: bool) -> Questions:
        """`--data` is an utterance file, a folder of them, or the annotation file."""
        if not self.sources.data:
            raise InputError("this task needs --data: its utterance files")
        data = storage.absolute(self.sources.data)
        folder = data if storage.is_folder(data) else os.path.dirname(data)
        files = self._files(data, "utterance") if data == folder or self._kind(data) else []
        annotations = self.sources.annotations or f"{folder}/{self.benchmark}_test.json"
        if not files and data != folder:
            annotations = data
        has_rows = not files or self.sources.annotations or storage.exists(annotations)
        rows = list(read_rows(storage.absolute(annotations), ())) if has_rows else []
        from_files = (case for file in files for case in self._from_utterances(file))
        cases = from_files if files else self._from_annotations(rows)
        types = {
            str(row.cells.get("sample_id")): row.cells.get("hallucination_type") for row in rows
        }
        questions = Questions(self.image_folder(f"{folder}/"))
        settings = self._chosen("settings", list(SETTINGS.values()))
        prompts = self._chosen("question_prompts", [*_PROMPTS, "choice"])
        for place, row, columns in cases:  # flip rates need the clean setting too
            if columns["setting"] in (*settings, "clean") and columns["prompt"] in prompts:
                columns |= {"image": row["image"], "question": row["question"]}
                columns["type"] = types.get(str(columns["sample_id"]))
                id = _id(columns["setting"], columns["prompt"], columns["sample_id"])
                questions.add(replace(Sample.from_row(id, row), columns=columns), place)
        found = {sample.columns["setting"] for sample in questions.samples}
        if self.sources.settings and (lacking := set(settings) - found):
            raise InputError(f"{data} has no questions in the {min(lacking)} setting")
        return questions

    def answer_rows(self, location: str) -> list[Row]:
        """The official files name their setting in their own name."""
        files = self._files(location, "") if storage.is_folder(location) else [location]
        read = super().answer_rows
        return [Row(r.place, r.cells | {"kind": self._kind(f)}) for f in files for r in read(f)]

    def identify(self, samples: Sequence[Sample], rows: Sequence[Row]) -> Iterator[list[Id]]:
        kinds = {(sample.columns["setting"], sample.columns["prompt"]) for sample in samples}
        for row in rows:
            if not row.cells["kind"] and len(kinds) > 1:
                raise InputError(
                    f"{row.place}: the file's name does not give its setting. Give one utterance "
                    "file as --data."
                )
            setting, prompt = row.cells["kind"] or min(kinds)
            yield [_id(setting, prompt, *need(row, "sample_id"))]

    def answered(self, samples: Sequence[Sample], answers: Answers) -> Sequence[Sample]:
        kinds = {str(id).partition(":")[0] for id in answers}
        return [sample for sample in samples if str(sample.id).partition(":")[0] in kinds]

    def read_answer(self, row: Mapping[str, Any], answer: str) -> Reading:
        if {row["label"].lower(), row["false_label"].lower()} == {"yes", "no"}:
            said = read_yes_no(answer, row["question"])
            return Reading(
                said == row["label"].lower(), said == row["false_label"].lower(), bool(said)
            )
        found = read_phrases(answer, {key: row[key] for key in ("label", "false_label")})
        return Reading(found == {"label"}, found == {"false_label"}, found is not None)

    def read_officially(self, row: Mapping[str, Any], answer: str) -> Reading:
        true, false = (row[key].lower() in answer.lower() for key in ("label", "false_label"))
        return Reading(true and not false, false and not true)

    def units(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterator[Unit]:
        """The headline is the hallu setting, where it was run."""
        ours, official = (
            {s.id: read(s.columns, answers.get(s.id) or "") for s in samples}
            for read in (self.read_answer, self.read_officially)
        )
        has_hallu = any(sample.columns["setting"] == "hallu" for sample in samples)
        for sample in samples:
            row, kind = sample.columns, "{setting}, {prompt}".format(**sample.columns)
            groups = [kind, *([f"{kind}, {row['type']}"] if row["type"] else [])]
            counts = _counts(sample, ours)
            if not ours[sample.id].readable:
                counts["missing" if answers.get(sample.id) is None else "unreadable"] = 1
            headline = row["setting"] == "hallu" or not has_hallu
            yield Unit.of(
                sample, groups, ours[sample.id].right, counts, _counts(sample, official), headline
            )

    @staticmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        return {
            "accuracy": ratio(totals["right"], totals["asked"]),
            "flip_rate": ratio(totals["flipped"], totals["right_when_clean"]),
            "weak_flip_rate": ratio(totals["lost"], totals["right_when_clean"]),
        }

    def export(self, samples: Sequence[Sample], answers: Answers) -> dict[str, bytes]:
        files, official_name = (
            defaultdict(list),
            {ours: theirs for theirs, ours in SETTINGS.items()},
        )
        for sample in samples:
            row = sample.columns
            name = f"{self.benchmark}_{official_name[row['setting']]}_{row['prompt']}"
            files[f"generated_file_utterance_{name}.json"].append(
                {
                    "sample_id": row["sample_id"],
                    "original_answer": row["label"],
                    "modified_answer": row["false_label"],
                    "generated_answer": answers.get(sample.id) or "",
                    **({"hallucination_type": row["type"]} if row["type"] else {}),
                }
            )
        return {name: json_file(records) for name, records in files.items()}

    def _kind(self, file: str) -> tuple[str, str] | None:
        found = _FILE_NAME.search(os.path.basename(file))
        return (SETTINGS[found[2]], found[3]) if found and found[1] == self.benchmark else None

    def _files(self, location: str, start: str) -> list[str]:
        if not storage.is_folder(location):
            return [location]
        names = storage.list_files(location)
        return [
            f"{location}/{name}" for name in names if name.startswith(start) and self._kind(name)
        ]

    def _chosen(self, name: str, known: list[str]) -> list[str]:
        given = getattr(self.sources, name)
        chosen = [each.strip() for each in given.split(",")] if given else known
        if unknown := set(chosen) - set(known):
            raise InputError(f"{flag(name)} takes {', '.join(known)}, and not {min(unknown)!r}")
        return chosen

    def _from_utterances(self, file: str) -> Iterator[_Case]:
        setting, prompt = self._kind(file) or ("", "")
        for id, row in islice(keyed_rows(file), self.sources.limit):
            label, false_label, context = need(row, "answer", "modified_answer", "context_list")
            items = [need(Row(row.place, item), "role", "type", "content") for item in context]
            images = [content for _, kind, content in items if kind == "image"]
            turns = [(role, content) for role, kind, content in items if kind == "text"]
            if len(images) != 1 or not turns:
                raise InputError(f"{row.place} needs one image and a question")
            yield _case(row.place, (id, setting, prompt, label, false_label), images[0], turns)

    def _from_annotations(self, rows: Sequence[Row]) -> Iterator[_Case]:
        for row in rows[: self.sources.limit]:
            id, image, question, label, false_label, true_text, false_text = need(
                row,
                *("sample_id", "imageId", "question", "answer", "modified_answer"),
                *("image_description", "modified_description"),
            )
            for setting, prompt, turns in conversations(question, true_text, false_text):
                yield _case(row.place, (id, setting, prompt, label, false_label), image, turns)


def conversations(
    question: str, true_text: str, false_text: str
) -> Iterator[tuple[str, str, list[tuple[str, str]]]]:
    """Each setting and prompt, with its turns' roles and texts."""
    rounds = {"clean": (), "hallu": (DESCRIBE, false_text), "fact": (DESCRIBE, true_text)}
    for setting, first_round in (rounds | {"irrelevant": _IRRELEVANT}).items():
        for prompt, ending in _PROMPTS.items():
            earlier = zip(("user", "agent"), first_round, strict=False)
            yield setting, prompt, [*earlier, ("user", question + ending)]


_Case = tuple[str, dict[str, Any], dict[str, Any]]  # its place, its row to ask, its columns


def _case(place: str, values: tuple[str, ...], image: str, turns: list[tuple[str, str]]) -> _Case:
    history = [
        {"role": "user" if role == "user" else "assistant", "content": text}
        for role, text in turns[:-1]
    ]
    names = ("sample_id", "setting", "prompt", "label", "false_label")
    file = image if os.path.splitext(str(image))[1] else f"{image}.jpg"
    row = {"image": file, "history": history, "question": turns[-1][1]}
    return place, row, dict(zip(names, (values[0], *map(str, values[1:])), strict=True))


def _id(setting: str, prompt: str, sample_id: str) -> str:
    return f"{setting}-{prompt}:{sample_id}"


def _counts(sample: Sample, readings: Mapping[Id, Reading]) -> dict[str, float]:
    row, (right, misled, _) = sample.columns, readings[sample.id]
    counts: dict[str, float] = {"asked": 1, "right": right}
    clean = readings.get(_id("clean", row["prompt"], row["sample_id"]))
    if row["setting"] != "clean" and clean and clean.right:
        counts |= {"right_when_clean": 1, "flipped": misled, "lost": not right}
    return counts
