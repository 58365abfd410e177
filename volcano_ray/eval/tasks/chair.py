"""CHAIR (Rohrbach et al., 2018): objects that a caption names and its photo lacks."""

import logging
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Sample
from volcano_ray.data.formats import Row, read_text, suffix
from volcano_ray.data.questions import Questions
from volcano_ray.data.tables import read_rows
from volcano_ray.eval.scoring.objects import ObjectFinder
from volcano_ray.eval.scoring.statistics import Totals, Unit, measure, ratio
from volcano_ray.eval.scoring.task import Answers, Id, Sources, Task, Verdicts, json_lines, need

QUESTION = "Please describe this image in detail."
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png")


class Chair(Task):
    mode = "volcano"
    max_new_tokens = 512
    takes = ("annotations", "synonyms")
    shares = ("chair_s", "chair_i", "recall")
    answer_columns = ("caption", "text")
    minds_cuts = True

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        if not sources.synonyms:
            raise InputError("CHAIR needs --synonyms: the synonyms.txt of LisaAnne/Hallucination")
        synonyms = read_text(storage.absolute(sources.synonyms))
        self._ours, self._official = (ObjectFinder(synonyms, official=o) for o in (False, True))
        self._is_complete = True
        self._objects: dict[str, set[str]] = defaultdict(set)
        self._captions: dict[str, list[str]] = defaultdict(list)
        self._true: dict[tuple[ObjectFinder, str], set[str]] = {}

    def read(self, with_images: bool) -> Questions:
        """Asks about the annotated photos that the folder holds."""
        file = self.data_file("instances_val2014.json")
        is_coco = self._read_annotations(file)
        beside = file.replace("instances_", "captions_")
        if captions := self.sources.annotations or (
            beside != file and storage.exists(beside) and beside
        ):
            self._read_annotations(storage.absolute(captions))
        if not self._objects:
            raise InputError(f"{file} holds no photo's objects")
        if is_coco and not self._captions:
            self._is_complete = False
            logging.getLogger(__name__).warning(
                "With no reference captions (--annotations), objects that only they name count as "
                "false, and there is no official figure."
            )
        if unknown := set().union(*self._objects.values()) - self._ours.categories:
            raise InputError(f"{self.sources.synonyms} has no line for {min(unknown)!r}")
        folder = self.image_folder(file)
        names = {id: id for id in self._objects}
        if with_images:
            photos = (n for n in storage.list_files(folder) if suffix(n) in _PHOTO_SUFFIXES)
            found: dict[str, str] = {}
            for name in photos:
                if (id := _image_id(name)) in names:
                    _claim(found, id, name, folder)
            names = {id: found[id] for id in names if id in found}
            if not names:
                raise InputError(f"{folder} holds none of the annotated photos: give --images")
        questions = Questions(folder)
        for id, name in islice(names.items(), self.sources.limit if with_images else None):
            questions.add(Sample.asking(id, name, QUESTION, {"image": id}), id)
        return questions

    def answer_rows(self, location: str) -> list[Row]:
        rows = super().answer_rows(location)
        if len(rows) == 1 and isinstance(inner := rows[0].cells.get("imgToEval"), dict):
            return [Row(f"{location}, {key}", cells) for key, cells in inner.items()]
        return rows

    def identify(self, samples: Sequence[Sample], rows: Sequence[Row]) -> Iterator[list[Id]]:
        for row in rows:
            given = (name for name in ("image_id", "image", "question_id") if name in row.cells)
            yield [_image_id(str(*need(row, next(given, "image_id"))))]

    def answered(self, samples: Sequence[Sample], answers: Answers) -> Sequence[Sample]:
        return [sample for sample in samples if sample.id in answers][: self.sources.limit]

    def units(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterator[Unit]:
        for sample in samples:
            caption = answers.get(sample.id) or ""
            ours, official = (
                self._counts(f, str(sample.id), caption) for f in (self._ours, self._official)
            )
            if not caption.strip():  # saying nothing must not pass for saying nothing false
                ours |= {"missing": 1, "with_false": 1}
            yield Unit.of(
                sample, (), not ours["with_false"], ours, official if self._is_complete else None
            )

    @staticmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        return {
            "chair_s": ratio(totals["with_false"], totals["captions"]),
            "chair_i": ratio(totals["false"], totals["mentions"], empty=0),
            "recall": ratio(totals["found"], totals["true"]),
            "length": ratio(totals["words"], totals["captions"]),
        }

    def controls(
        self, samples: Sequence[Sample], answers: Answers, initial: Answers
    ) -> dict[str, Answers]:
        """Much of any gain on CHAIR is shorter captions, so they are scored cut short too."""
        recall = self._recall(samples, answers)
        if initial:
            return {"initial, cut to this recall": self.cut_short(samples, initial, recall)}
        return {
            f"cut to {share:.0%} of the recall": self.cut_short(samples, answers, share * recall)
            for share in (0.9, 0.75)
        }

    def cut_short(self, samples: Sequence[Sample], answers: Answers, recall: float) -> Answers:
        """Each caption's first N words, with the least N that keeps `recall`, if any does."""
        words = {id: (caption or "").split() for id, caption in answers.items()}

        def cut(length: int) -> Answers:
            return {id: " ".join(each[:length]) for id, each in words.items()}

        lengths = range(1, max(map(len, words.values()), default=0) + 1)
        too_short = bisect_left(lengths, recall, key=lambda n: self._recall(samples, cut(n)))
        return cut(too_short + 1)

    def _recall(self, samples: Sequence[Sample], answers: Answers) -> float:
        counts = (self._counts(self._ours, str(s.id), answers.get(s.id) or "") for s in samples)
        return measure(self.metrics, counts).get("recall", 0.0)

    def export(self, samples: Sequence[Sample], answers: Answers) -> dict[str, bytes]:
        ids = {s.id: int(s.id) if str(s.id).isdecimal() else s.id for s in samples}
        rows = ({"image_id": ids[id], "caption": answers.get(id) or ""} for id in ids)
        return {"captions.jsonl": json_lines(rows)}

    def _counts(self, finder: ObjectFinder, id: str, caption: str) -> dict[str, float]:
        if (true := self._true.get((finder, id))) is None:
            true = self._objects[id].union(*map(finder.find, self._captions[id]))
            self._true[finder, id] = true
        mentions = finder.find(caption)
        false = sum(each not in true for each in mentions)
        counts = {"captions": 1, "with_false": false > 0, "false": false, "mentions": len(mentions)}
        return {
            **counts,
            "found": len(true.intersection(mentions)),
            "true": len(true),
            "words": len(caption.split()),
        }

    def _read_annotations(self, file: str) -> bool:
        """COCO's instances or captions, or a map from image id to objects. True for COCO's."""
        is_coco = False
        for place, cells in read_rows(file, ()):
            try:
                if "annotations" not in cells:
                    named: dict[str, str] = {}
                    for name, objects in cells.items():
                        _claim(named, _image_id(name), name, place)
                        self._objects[_image_id(name)].update(objects)
                    continue
                is_coco = True
                names = {each["id"]: each["name"] for each in cells.get("categories", ())}
                for image in cells["images"] if names else ():
                    self._objects.setdefault(str(image["id"]), set())
                for each in cells["annotations"]:
                    if "caption" in each:
                        self._captions[str(each["image_id"])].append(each["caption"])
                    else:
                        self._objects[str(each["image_id"])].add(names[each["category_id"]])
            except (KeyError, TypeError) as error:
                raise InputError(
                    f"{place} is neither COCO annotations nor a map to objects"
                ) from error
        return is_coco


def _claim(names: dict[str, str], id: str, name: str, place: str) -> None:
    if names.setdefault(id, name) != name:
        raise InputError(
            f"{place}: {names[id]} and {name} are both image {id}, since a photo goes by the "
            "number that ends its name. Rename one."
        )


def _image_id(name: str) -> str:
    """A photo's number, from 139, "139" or "COCO_val2014_000000000139.jpg"."""
    digits = re.search(r"(\d+)(\.\w+)?$", name)
    return str(int(digits[1])) if digits else name
