"""MME (Fu et al., 2023): for each photo, one question answered yes and one answered no."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, ClassVar

import numpy as np

from volcano_ray.core import storage
from volcano_ray.core.chat import Turn
from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.phrases import without_instruction
from volcano_ray.core.sample import Sample
from volcano_ray.data.formats import Row, read_text
from volcano_ray.data.photos import image_stem, is_photo
from volcano_ray.data.questions import Questions
from volcano_ray.eval.scoring.harnesses import PREDICTION, plain_rows, with_embedded, yes_or_no
from volcano_ray.eval.scoring.statistics import Totals, Unit, ratio
from volcano_ray.eval.scoring.task import Answers, Id, Task, Verdicts, need

_PERCEPTION = "existence count position color posters celebrity scene landmark artwork OCR".split()
_COGNITION = "commonsense_reasoning numerical_calculation text_translation code_reasoning".split()
_HALLUCINATION = _PERCEPTION[:4]  # the subtasks that papers on it report
_SUBTASKS = {name.lower(): name for name in (*_PERCEPTION, *_COGNITION)}
_TOTALS = {"hallucination": _HALLUCINATION, "perception": _PERCEPTION, "cognition": _COGNITION}


class Mme(Task):
    max_new_tokens = 128
    takes = ("subtasks",)
    columns: ClassVar = {"image": "image", "question": "question", "answer": "answer"}
    shares = ("accuracy", "pair_accuracy")
    answer_columns = ("text",)

    def read(self, with_images: bool) -> Questions:
        """`--limit` counts photos, so that no pair is parted."""
        if not self.sources.data:
            raise InputError("this task needs --data: the benchmark's folder, or a table of it")
        data = storage.absolute(self.sources.data)
        root = storage.absolute(self.sources.images or data)
        files = _photos_in(root) if with_images and storage.is_folder(root) else {}
        by_photo = defaultdict(list)
        for row in self._rows(data):
            by_photo[_photo_of(row)].append(row)
        wanted = self._wanted({subtask for subtask, _ in by_photo})
        chosen = ((photo, rows) for photo, rows in by_photo.items() if photo[0] in wanted)
        questions = Questions(root if storage.is_folder(root) else self.image_folder(data))
        for (subtask, name), rows in islice(chosen, self.sources.limit):
            if len(rows) != 2:
                said = f"{subtask}/{name} has {len(rows)} questions, where each of MME's has two"
                raise InputError(f"{rows[-1].place}: {said}")
            image = files.get((subtask, image_stem(name)), f"{subtask}/{name}")
            for number, row in enumerate(rows, 1):
                question = str(*need(row, "prompt" if "prompt" in row.cells else "question"))
                asked = Turn("user", question.strip(), (row.cells.get("embedded") or image,))
                columns = {"image": f"{subtask}/{name}", "question": asked.text}
                columns |= {"category": subtask, "label": yes_or_no(row)}
                id = f"{subtask}/{image_stem(name)}/{number}"
                questions.add(Sample(id, (asked,), columns=columns), row.place)
        return questions

    def _wanted(self, present: set[str]) -> set[str]:
        names = [name.strip() for name in (self.sources.subtasks or "").split(",") if name.strip()]
        wanted = {each for name in names for each in _TOTALS.get(name, [name])}
        if lacking := wanted - present:
            raise InputError(f"the data has no {min(lacking)}, only {', '.join(sorted(present))}")
        return wanted or present

    def _rows(self, location: str) -> Iterator[Row]:
        if not storage.is_folder(location):
            files = [location]
        else:
            names = storage.list_files(location, recursive=True)
            files = [f"{location}/{n}" for n in names if n.endswith(".parquet") or _subtask_of(n)]
            files = [file for file in files if file.endswith((".txt", ".parquet"))]
            if not files:
                raise InputError(f"{location} holds no files of MME's, such as existence.txt")
        for file in files:
            if file.endswith(".txt") and _subtask_of(file):
                yield from _published_rows(file)
            else:
                yield from with_embedded(plain_rows(self.rows(file, "category", "question_id")))

    def holds_labels(self, answers: str) -> bool:
        return all("label" in row.cells for row in self.answer_rows(answers)[:1])

    def answer_rows(self, location: str) -> list[Row]:
        is_official = storage.is_folder(location) or location.endswith(".txt")
        return list(self._rows(location)) if is_official else super().answer_rows(location)

    def identify(self, samples: Sequence[Sample], rows: Sequence[Row]) -> Iterator[list[Id]]:
        ids = defaultdict(list)
        for sample in samples:
            row = sample.columns
            key = row["category"], image_stem(row["image"]), without_instruction(row["question"])
            ids[key].append(sample.id)
        for each in rows:
            subtask, name = _photo_of(each)
            question = str(*need(each, "prompt" if "prompt" in each.cells else "question"))
            yield ids[subtask, image_stem(name), without_instruction(question)]

    def answered(self, samples: Sequence[Sample], answers: Answers) -> Sequence[Sample]:
        """Most papers answer only some of the subtasks."""
        tried = {sample.columns["category"] for sample in samples if sample.id in answers}
        return [sample for sample in samples if sample.columns["category"] in tried]

    def units(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterator[Unit]:
        by_photo = defaultdict(list)
        for sample in samples:
            by_photo[sample.columns["image"]].append(sample)
        present = {sample.columns["category"] for sample in samples}
        totals = {name: parts for name, parts in _TOTALS.items() if present > set(parts)}
        for pair in by_photo.values():
            subtask, given = pair[0].columns["category"], [answers.get(s.id) for s in pair]
            said = [read_yes_no(answers.get(s.id), s.columns["question"]) for s in pair]
            ours, official = _counts(pair, said), _counts(pair, list(map(_read_officially, given)))
            groups = [subtask, *(name for name, parts in totals.items() if subtask in parts)]
            for at, sample in enumerate(pair):
                if said[at] is None:
                    ours[at]["missing" if given[at] is None else "unreadable"] = 1
                yield Unit.of(
                    sample, groups, said[at] == sample.columns["label"], ours[at], official[at]
                )

    @staticmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        """`score` is the sum over the subtasks, and the shares are their means."""
        subtasks = {name.rpartition("/")[0] for name in totals} - {""}
        present = sum(np.asarray(totals[f"{s}/asked"]) > 0 for s in subtasks)  # in a resample

        def mean(part: str, whole: str) -> Any:
            shares = (ratio(totals[f"{s}/{part}"], totals[f"{s}/{whole}"], 0) for s in subtasks)
            return ratio(sum(shares), present)

        accuracy, pairs = mean("right", "asked"), mean("both", "photos")
        score = 100 * len(subtasks) * (accuracy + pairs)
        return {"score": score, "accuracy": accuracy, "pair_accuracy": pairs}

    def export(self, samples: Sequence[Sample], answers: Answers) -> dict[str, bytes]:
        files: dict[str, list[str]] = defaultdict(list)
        for sample in samples:
            row = sample.columns
            name, answer = row["image"].rpartition("/")[2], answers.get(sample.id) or ""
            cells = name, row["question"], row["label"].capitalize(), answer
            files[row["category"]].append("\t".join(" ".join(c.split()) for c in cells) + "\n")
        return {f"{subtask}.txt": "".join(lines).encode() for subtask, lines in files.items()}


def _counts(pair: Sequence[Sample], said: Sequence[str | None]) -> list[Counter[str]]:
    """The first of a photo's answers carries the counts of the pair."""
    subtask = pair[0].columns["category"]
    right = [word == sample.columns["label"] for sample, word in zip(pair, said, strict=True)]
    counts = [Counter({f"{subtask}/asked": 1, f"{subtask}/right": int(each)}) for each in right]
    counts[0].update({f"{subtask}/photos": 1, f"{subtask}/both": int(all(right))})
    return counts


def _read_officially(answer: str | None) -> str | None:
    """So "not sure" and "snow" are both a no."""
    start = (answer or "").lower()[:4]
    return next((word for word in ("yes", "no") if word in start), None)


def _subtask_of(path: str) -> str | None:
    parts = os.path.splitext(path)[0].lower().split("/")[::-1]
    return next((_SUBTASKS[part] for part in parts if part in _SUBTASKS), None)


def _photo_of(row: Row) -> tuple[str, str]:
    """Its subtask and its file's name. The hub and LLaVA have both in `question_id`."""
    has_path = "/" in str(row.cells.get("question_id"))
    path = str(*need(row, "question_id" if has_path else "image"))
    subtask = row.cells.get("category") or _subtask_of(path) or str(*need(row, "category"))
    return PurePosixPath(subtask).name, PurePosixPath(path).name


def _photos_in(root: str) -> dict[tuple[str | None, str], str]:
    """Some subtasks keep theirs in a further folder, and the suffixes vary."""
    names = filter(is_photo, storage.list_files(root, recursive=True))
    return {(_subtask_of(f"{root}/{name}"), image_stem(name)): name for name in names}


def _published_rows(file: str) -> Iterator[Row]:
    """The scoring tool has a file for each subtask, and the benchmark one for each photo."""
    subtask, stem = _subtask_of(file), PurePosixPath(file).stem
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(file)), 1):
        if line.strip():
            cells = line.split("\t", 3) if _subtask_of(stem) else [f"{stem}.jpg", *line.split("\t")]
            named = zip(("image", "question", "label", PREDICTION), cells, strict=False)
            yield Row(f"{file}, line {number}", {"category": subtask, **dict(named)})
