"""Feedback on one initial answer, from the annotations or from a teacher."""

import re
from typing import Any, NamedTuple

from volcano_ray.builders.coco import Photo
from volcano_ray.builders.quiz import Quiz
from volcano_ray.builders.teacher import Ask, Dropped, Reply
from volcano_ray.core.extraction import words

_CRITIQUE = """\
Someone answered a question about a photo. You cannot see the photo, but you have its captions and
perhaps its objects, each with a box (left, top, right, bottom, from 0 to 1).

Set `correct` to true if the initial answer agrees with the photo and with the reference answer.
A synonym or a paraphrase agrees. Otherwise set it to false.

In `feedback`, say in a few sentences what the photo shows that bears on the question, and where
the initial answer is right or wrong. Write as one who sees the photo and knows nothing else: do
not mention or quote the reference answer, and do not mention captions or boxes."""
_MISLEAD = """\
Write a `wrong_answer` to this question about a photo. Keep the length and the style of the
reference answer, but get one detail that matters plainly wrong."""
_NAMES_A_SOURCE = re.compile(
    r"\b(reference|gold(en)?|expected|model|true|provided correct)[ -](answer|response)s?\b"
    r"|\bground[ -]truth\b|\b(the|to) reference\b(?! (book|point|to\b))|\bbounding box"
    r"|\b(provided|given|image's|photo's) captions?\b|\bthe captions\b",
    re.IGNORECASE,
)
_COPIED_WORDS = 10  # in a row


class Item(NamedTuple):
    image: str
    question: str
    gold: str
    photo: Photo
    quiz: Quiz | None = None


class Attempt(NamedTuple):
    """The student's answer or, with `as_right`, a request for one that is right or wrong."""

    item: Item
    answer: str
    as_right: bool | None = None


async def critique(attempt: Attempt, ask: Ask | None) -> dict[str, Any]:
    """Gives `initial`, `feedback`, `is_right`, `revision` and, if it is wrong, two `options`."""
    if ask:
        return await _by_teacher(attempt, ask)
    item, answer, as_right = attempt
    assert item.quiz and as_right is not None  # noqa: PT018
    said = item.gold if as_right else item.quiz.wrong
    return _by_annotations(item, said + _ending(item, answer), said)


async def critique_as_read(read: tuple[Attempt, str], _: None) -> dict[str, Any]:
    """Critiques by the annotations an answer that comes with what it was read to say.

    That reading is part of the saved input, so that a changed reader's verdict is not resumed.
    """
    attempt, said = read
    return _by_annotations(attempt.item, attempt.answer, said)


def gold_like(item: Item, answer: str) -> str:
    return item.gold + _ending(item, answer)


def _ending(item: Item, answer: str) -> str:
    """A short answer ends as the student's does, or the full stop would tell right from wrong."""
    return "." if item.quiz and answer.endswith(".") else ""


def _by_annotations(item: Item, initial: str, said: str) -> dict[str, Any]:
    assert item.quiz
    gold = gold_like(item, initial)
    is_right = said == item.gold
    return {
        "initial": initial,
        "feedback": item.quiz.feedback(item.photo, is_right),
        "is_right": is_right,
        "revision": initial if is_right else gold,
        "options": None if is_right else [gold, said + _ending(item, initial)],
    }


async def _by_teacher(attempt: Attempt, ask: Ask) -> dict[str, Any]:
    item, initial, as_right = attempt
    gold = gold_like(item, initial)
    material = {
        "Captions": item.photo.captions,
        "Objects": item.photo.objects,
        "Question": item.question,
        "Reference answer": gold,
    }
    if as_right:
        initial = gold
    elif as_right is not None:
        initial = (await ask(_MISLEAD, material, {"wrong_answer": str}))["wrong_answer"]

    def check(reply: Reply) -> None:
        if leaks(reply["feedback"], gold, [item.question, initial, *item.photo.captions]):
            raise Dropped("the feedback leaks the reference answer")

    wanted = {"correct": bool, "feedback": str}
    reply = await ask(_CRITIQUE, material | {"Initial answer": initial}, wanted, check)
    if as_right not in (None, reply["correct"]):
        raise Dropped("the teacher disputes an answer that was made for balance")
    return {
        "initial": initial,
        "feedback": reply["feedback"],
        "is_right": reply["correct"],
        "revision": gold,
        "options": None if reply["correct"] or initial == gold else [gold, initial],
    }


def leaks(feedback: str, gold: str, visible: list[str]) -> bool:
    """Whether it names a source that the model will not have, or copies from the gold alone."""

    def runs(text: str) -> set[tuple[str, ...]]:
        said = words(text)
        return set(zip(*(said[skipped:] for skipped in range(_COPIED_WORDS)), strict=False))

    copied = (runs(feedback) & runs(gold)).difference(*map(runs, visible))
    return bool(copied or _NAMES_A_SOURCE.search(feedback))
