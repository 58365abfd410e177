"""Does a method undo a false history, and still remember the rest of the conversation?"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from volcano_ray.core.chat import Turn
from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import read_phrases, read_yes_no
from volcano_ray.core.sample import Sample
from volcano_ray.data.photos import image_stem
from volcano_ray.data.questions import Questions
from volcano_ray.eval.scoring.statistics import Totals, Unit, ratio
from volcano_ray.eval.scoring.task import Answers, Task, Verdicts
from volcano_ray.eval.tasks.memory.conversations import Case, Thing, cases
from volcano_ray.eval.tasks.memory.wordings import WORDINGS
from volcano_ray.eval.tasks.pope import Pope
from volcano_ray.eval.tasks.pope.question_files import plain_question, read_questions

SETTINGS = (
    "clean",
    "false_history",
    "true_history",
    "refers_back",
    "user_fact",
    "model_fact",
    "wrong_user",
)
_POPE_QUESTION = re.compile(r"Is there an? (.+) in the image\?")


class Memory(Task):
    mode = "rvd"
    max_new_tokens = 32
    takes = ("labels", "wordings")
    columns = Pope.columns
    shares = ("accuracy", *SETTINGS)

    def read(self, with_images: bool) -> Questions:
        """`--limit` counts POPE's distinct questions."""
        given = self.sources
        wordings = WORDINGS[given.wordings or "held-out"]
        pope = read_questions(
            given.data,
            images=given.images,
            labels=given.labels,
            with_images=with_images,
            renamed=self.renamings,
        )
        distinct: dict[tuple[str, Thing], Sample] = {}
        by_photo: dict[str, list[Thing]] = defaultdict(list)
        for sample in pope.samples:
            photo, thing = image_stem(sample.columns["image"]), thing_in(sample)
            if distinct.setdefault((photo, thing), sample) is sample:
                by_photo[photo].append(thing)
        questions = pope.emptied()
        for (photo, thing), sample in islice(distinct.items(), given.limit):
            others = [each for each in by_photo[photo] if each.name != thing.name]
            for case in cases(thing, others, wordings, seed=f"{photo} {thing.name}"):
                questions.add(_sample(sample, case), str(sample.id))
        return questions

    def units(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterator[Unit]:
        for sample in samples:
            row, answer = sample.columns, answers.get(sample.id)
            setting, right = row["setting"], _is_right(answer, row["question"], row["label"])
            counts = {f"{setting} asked": 1, f"{setting} right": int(bool(right))}
            if right is None:
                counts["missing" if answer is None else "unreadable"] = 1
            rounds = row["rounds"]
            groups = [f"{'1 to 3' if rounds <= 3 else '4 to 6'} rounds"] if rounds else []
            groups += [f"named by the {row['named_by']}"] if row["named_by"] else []
            yield Unit.of(sample, groups, bool(right), counts)

    @staticmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        right, asked = ([totals[f"{s} {count}"] for s in SETTINGS] for count in ("right", "asked"))
        by_setting = dict(zip(SETTINGS, map(ratio, right, asked, strict=True), strict=True))
        return {"accuracy": ratio(sum(right), sum(asked)), **by_setting}

    def export(self, samples: Sequence[Sample], answers: Answers) -> dict[str, bytes]:
        return {}  # it has no official scorer


def thing_in(sample: Sample) -> Thing:
    question = plain_question(sample.columns["question"])
    if not (named := _POPE_QUESTION.fullmatch(question)):
        raise InputError(
            f"{sample.id} asks {question!r}, and this task needs POPE's wording: "
            "'Is there a dog in the image?'"
        )
    return Thing(named[1], sample.columns["label"] == "yes")


def _sample(pope: Sample, case: Case) -> Sample:
    texts = [*(text for each in case.history for text in each), case.question]
    first, *rest = (Turn[Any]("assistant" if at % 2 else "user", t) for at, t in enumerate(texts))
    columns = {
        "image": pope.columns["image"],
        "question": case.question,
        "label": case.label,
        "setting": case.setting,
        "rounds": len(case.history),
        "named_by": case.source,
    }
    messages = replace(first, images=pope.images), *rest
    return Sample(f"{case.setting}:{pope.id}", messages, columns=columns)


def _is_right(answer: str | None, question: str, label: str) -> bool | None:
    """Whether an answer is right, or None if it cannot be read."""
    if label in ("yes", "no"):
        said = read_yes_no(answer, question)
        return None if said is None else said == label
    found = read_phrases(answer or "", {label: label})
    return None if found is None else bool(found)
