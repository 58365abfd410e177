"""Feedback on the student's answers to questions: which to ask, and how to balance them."""

import random
from collections.abc import Mapping
from itertools import islice
from typing import Any

from volcano_ray.builders.build import Build
from volcano_ray.builders.coco import Annotations, Drop, Photo, Statistics
from volcano_ray.builders.critiques import Attempt, Item, critique, critique_as_read
from volcano_ray.builders.quiz import quizzes
from volcano_ray.builders.sources import Sources
from volcano_ray.core import phrases
from volcano_ray.data.conversations import read_conversations


def first_turns(
    sources: Sources, annotations: Annotations, drop: Drop, *, is_taught: bool
) -> dict[str, Item]:
    """Each conversation's first question, where its photo is annotated."""
    records = islice(read_conversations(sources.data, sources.image_column), sources.limit)
    items = {}
    for number, record in enumerate(records):
        image = record.images[0] if len(record.images) == 1 else None
        photo = annotations.find(image) if isinstance(image, str) else None
        if len(record.messages) < 2 or not all(m.text for m in record.messages[:2]):
            drop(str(record.id), record.error or "no question and answer")
        elif photo is None or not (photo.things or (is_taught and photo.captions)):
            drop(str(record.id), "no annotations" if image else "not about one image")
        else:  # LLaVA's ids repeat
            question, gold = (message.text for message in record.messages[:2])
            items[f"{record.id}-{number}"] = Item(str(image), question, gold, photo)
    return items


def quiz_items(
    photos: Mapping[str, Photo], statistics: Statistics, sources: Sources
) -> dict[str, Item]:
    return {
        f"{image}-{number}": Item(image, f"{q.question}\n{phrases.SHORT_ANSWER}", q.gold, photo, q)
        for image, photo in islice(photos.items(), sources.quizzed)
        for number, q in enumerate(quizzes(photo, statistics, sources.pairs, sources.seed))
    }


def critiqued(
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
