"""Volcano's training data (Lee et al., 2024, section 3.2): critique, revise and decide records."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from volcano_ray.batch.run import run
from volcano_ray.builders.build import Build, building, digest
from volcano_ray.builders.coco import Annotations, Drop
from volcano_ray.builders.critiques import Attempt, Item, critique, critique_as_read, gold_like
from volcano_ray.builders.quiz import quizzes
from volcano_ray.builders.sources import Sources
from volcano_ray.builders.teacher import Teacher
from volcano_ray.core import phrases
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import ModelSettings
from volcano_ray.data.conversations import one_turn, read_conversations
from volcano_ray.data.questions import Questions
from volcano_ray.eval.scoring.task import json_file
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.methods.volcano.decide import without_format_instruction
from volcano_ray.methods.volcano.prompts import StagePrompts
from volcano_ray.runtime.watcher import Watcher


def build_feedback(
    sources: Sources,
    teacher: Teacher | None,
    model: ModelSettings,
    method: MethodSettings,
    *,
    decide: bool,
    balance: bool,
    out: str | None,
    replicas: int | None,
    watcher: Watcher,
) -> dict[str, Any]:
    drops: list[tuple[str, str]] = []
    items = _items(sources, teacher, lambda *drop: drops.append(drop))
    chosen = {"data": digest(items), "seed": sources.seed}
    with building("build-feedback", chosen, drops, out, teacher, watcher) as build:
        if not items:
            return build.finish(len(drops), {})
        questions = Questions(sources.image_folder)
        for id, item in items.items():
            questions.add(Sample.asking(id, item.image, item.question, {}), id)
        questions.check(images_given=bool(sources.images))
        answered = run(
            *("student", questions, model, method),
            out=f"{build.folder.location}/student",
            replicas=replicas,
            watcher=watcher,
        )
        attempts = {}
        for (id, item), outcome in zip(items.items(), answered.outcomes, strict=True):
            if outcome.answer:
                attempts[id] = Attempt(item, outcome.answer)
            else:
                build.drop(id, "the student gave no answer", outcome.error)
        cases, counts = _cases(
            build, attempts, sources.seed, is_taught=bool(teacher), balance=balance
        )
        records = [
            (stage, one_turn(f"{id}-{index}-{name}", items[id].image, asked, answer))
            for id in cases
            for index, case in enumerate(cases[id])
            for stage, name, asked, answer in _stages(items[id], case, StagePrompts())
            if decide or stage != "decide"
        ]
        gold = [
            one_turn(id, item.image, item.question, gold_like(item, answer))
            for id, (item, answer, _) in attempts.items()
        ]
        verdicts = Counter(case["is_right"] for each in cases.values() for case in each)
        files = {"feedback.json": [record for _, record in records], "gold.json": gold}
        return build.finish(
            len(items) + len(drops),
            {name: json_file(each) for name, each in files.items()} if records else {},
            sources.image_folder,
            **Counter(stage for stage, _ in records),
            gold=len(gold),
            right=verdicts[True],
            wrong=verdicts[False],
            **counts,
        )


def _items(sources: Sources, teacher: Teacher | None, drop: Drop) -> dict[str, Item]:
    if sources.data_is_annotations():
        annotations = Annotations([sources.data, *sources.annotations])
        photos = annotations.photos_in(sources.image_folder, sources.limit, drop)
    else:
        records = list(
            islice(read_conversations(sources.data, sources.image_column), sources.limit)
        )
        if not sources.annotations:
            raise InputError("conversations need --annotations: their photos' objects or captions")
        annotations, first_turns = Annotations(sources.annotations), {}
        for number, record in enumerate(records):
            image = record.images[0] if len(record.images) == 1 else None
            photo = annotations.find(image) if isinstance(image, str) else None
            if len(record.messages) < 2 or not all(m.text for m in record.messages[:2]):
                drop(str(record.id), record.error or "no question and answer")
            elif photo is None or not (photo.boxes or (teacher and photo.captions)):
                drop(str(record.id), "no annotations" if image else "not about one image")
            else:  # LLaVA's ids repeat
                question, gold = (message.text for message in record.messages[:2])
                first_turns[f"{record.id}-{number}"] = Item(str(image), question, gold, photo)
        if teacher:
            return first_turns
        photos = {item.image: item.photo for item in first_turns.values()}
    statistics = annotations.statistics()
    return {
        f"{image}-{number}": Item(image, f"{q.question}\n{phrases.SHORT_ANSWER}", q.gold, photo, q)
        for image, photo in photos.items()
        for number, q in enumerate(quizzes(photo, statistics, sources.pairs, sources.seed))
    }


def _cases(
    build: Build, attempts: Mapping[str, Attempt], seed: int, *, is_taught: bool, balance: bool
) -> tuple[dict[str, list[Any]], dict[str, int]]:
    """Each question's critiques, and how the student did. What was not read gets no verdict."""
    unread = []
    if is_taught:
        made = build.make("critiques", critique, attempts)
    else:
        read = {
            id: (each, said)
            for id, each in attempts.items()
            if (said := each.item.quiz and each.item.quiz.read(each.answer))
        }
        unread = [id for id in attempts if id not in read]
        made = build.make("critiques", critique_as_read, read)
    cases = {id: [case] for id, case in made.items()}
    if balance:
        for id, case in build.make(
            "opposites", critique, _opposites(attempts, cases, seed)
        ).items():
            cases[id].append(case)
        for stage, as_right in (("made-right", True), ("made-wrong", False)) if unread else ():
            stand_ins = {id: attempts[id]._replace(as_right=as_right) for id in unread}
            for id, case in build.make(stage, critique, stand_ins).items():
                cases.setdefault(id, []).append(case)
    else:
        for id in unread:
            build.drop(id, "the student's answer could not be read")
    right = sum(case["is_right"] for case in made.values())
    return cases, {
        "student_right": right,
        "student_wrong": len(made) - right,
        "student_unread": len(unread),
    }


def _opposites(
    attempts: Mapping[str, Attempt], cases: Mapping[str, list[Any]], seed: int
) -> dict[str, Attempt]:
    """Chooses the questions that balance the data.

    Some questions get a second initial answer, until as many are wrong as right.
    """
    right = [id for id in cases if cases[id][0]["is_right"]]
    wrong = [id for id in cases if not cases[id][0]["is_right"]]
    most, least = sorted((right, wrong), key=len, reverse=True)
    drawn = sorted(most, key=lambda id: random.Random(f"{seed} {id}").random())
    return {id: attempts[id]._replace(as_right=most is wrong) for id in drawn[len(least) :]}


def _stages(
    item: Item, case: Mapping[str, Any], prompts: StagePrompts
) -> Iterator[tuple[str, str, str, str]]:
    """Each record's stage, name, question and answer."""
    texts = {"question": item.question, "best": case["initial"], "feedback": case["feedback"]}
    yield "critique", "critique", prompts.critique.format(**texts), case["feedback"]
    yield "revise", "revise", prompts.revise.format(**texts), case["revision"]
    if options := case["options"]:
        question = without_format_instruction(item.question)
        for letter, (one, other) in (("A", options), ("B", options[::-1])):
            asked = prompts.decide.format(question=question, one=one, other=other)
            yield "decide", f"decide-{letter}", asked, letter
