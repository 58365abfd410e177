"""Existence and counting questions, with feedback, from annotations alone."""

import random
import re
from typing import NamedTuple

from volcano_ray.builders.coco import Photo, Statistics
from volcano_ray.core import phrases
from volcano_ray.core.extraction import read_yes_no

_NUMBERS = "zero one two three four five six seven eight nine ten".split()
_NUMBER = rf"\b(\d{{1,6}}|{'|'.join(_NUMBERS)})\b"
_OPENING = r"(?:answer: )?(?:there (?:is|are) |i (?:can )?see |the \w+ shows )?(?:only )?"


class Quiz(NamedTuple):
    thing: str
    question: str
    gold: str  # Yes, No, or digits
    wrong: str
    fact: str

    @classmethod
    def about(cls, thing: str, *, is_there: bool) -> Quiz:
        gold, wrong = ("Yes", "No") if is_there else ("No", "Yes")
        fact = f"There is {phrases.with_article(thing) if is_there else f'no {thing}'}."
        return cls(thing, phrases.is_there(thing), gold, wrong, fact)

    def read(self, answer: str) -> str | None:
        """What an answer says, in the form of `gold`. A count must be its only number."""
        if not self.gold.isdigit():
            return (said := read_yes_no(answer, self.question)) and said.capitalize()
        text = answer.strip().lower()
        things = "|".join(re.escape(t.lower()) for t in (self.thing, phrases.plural(self.thing)))
        found = re.match(rf"{_OPENING}{_NUMBER}(?:[.!]?$| (?:{things})\b)", text)
        if not found or len(re.findall(_NUMBER, text)) > 1:
            return None
        return str(int(found[1]) if found[1].isdigit() else _NUMBERS.index(found[1]))

    def feedback(self, photo: Photo, is_right: bool) -> str:
        """The verdict comes last, so that the model can draw it from what it has just said."""
        others = photo.contents(but=self.thing)
        shows = f" The image {'shows' if self.gold == 'No' else 'also shows'} {others}."
        verdict = "right" if is_right else "wrong"
        return f"{self.fact}{shows if others else ''} The initial answer is {verdict}."


def quizzes(photo: Photo, statistics: Statistics, pairs: int, seed: int) -> list[Quiz]:
    """Up to `pairs` present objects, as many absent ones, and a count for every second pair."""
    draw, absent = random.Random(f"{seed} {photo.file}"), statistics.absent(photo)
    found = []
    for thing in draw.sample(photo.things, min(pairs, len(photo.things))):
        found.append(Quiz.about(thing, is_there=True))
        if absent:  # half are the thing's usual companions, which models tend to imagine
            likely = statistics.companions(thing, absent)[0]
            absent.remove(other := likely if draw.random() < 0.5 else draw.choice(absent))
            found.append(Quiz.about(other, is_there=False))
    counts = [(thing, number) for thing in photo.things if (number := photo.count(thing))]
    for thing, number in draw.sample(counts, min((pairs + 1) // 2, len(counts))):
        question = f"How many {phrases.plural(thing)} are there in the image?"
        fact = f"There is 1 {thing}." if number == 1 else f"There are {photo.amount(thing)}."
        wrong = number + (draw.choice((-1, 1)) if number > 1 else 1)
        found.append(Quiz(thing, question, str(number), str(wrong), fact))
    return found
