"""Feedback on the student's descriptions: object by object, and then what to remove and add."""

import random
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from volcano_ray.builders.coco import ListedPhoto
from volcano_ray.builders.truth import Truth
from volcano_ray.core import phrases
from volcano_ray.methods.claims.finding import Mention, Thing, find_mentions
from volcano_ray.methods.claims.rewriting import rewrite
from volcano_ray.methods.claims.tagging import Sentence, read_sentences

WORDINGS = (
    phrases.DESCRIBE,
    "Describe this photo in detail.",
    "Please describe the picture in detail.",
)
Case = dict[str, Any]  # as `critiques.critique` gives them

MOST_CHECKED = 5  # with no last number to reach, a small model repeats its findings for ever
_SURE = 0.9  # the support from which an object stands in for an annotation
_DECIDED = 0.25  # of the false descriptions: two orders of two whole texts cost more than the rest


class Reading(NamedTuple):
    text: str
    sentences: list[Sentence]
    mentions: list[Mention]

    @classmethod
    def of(cls, text: str) -> Reading:
        sentences = read_sentences(text)
        return cls(text, sentences, find_mentions(text, sentences, ""))

    @property
    def things(self) -> list[Thing]:
        return list(dict.fromkeys(mention.thing for mention in self.mentions))


class Description(NamedTuple):
    reading: Reading
    support: dict[Thing, float]
    noticed: list[str]  # what the student sees, and left out

    @classmethod
    def of(cls, trace: Mapping[str, Any]) -> Description:
        """From `verify`'s trace. A sentence that the token limit cut off is left out."""
        text = trace["initial"]
        if "answer" in trace["truncated"] and (
            whole := re.match(r"(?s).*(?<!\d)[.!?](?=\s|$)", text)
        ):
            text = whole[0]
        reading = Reading.of(text)
        at = {claim["start"]: claim["support"] for claim in trace["claims"]}
        support = {each.thing: at[each.start] for each in reading.mentions if each.start in at}
        return cls(reading, support, trace["added"])

    def as_photo(self, file: str) -> ListedPhoto:
        """What the student is sure of, in place of annotations."""
        sure = (thing for thing, support in self.support.items() if support >= _SURE)
        names = [thing.name for thing in sure if not thing.is_plural]
        return ListedPhoto(file, captions=[self.reading.text], names=names)


def on_own_text(description: Description, truth: Truth, draw: random.Random) -> list[Case]:
    """A true description stays as it is. Another gains a missed object, if one is known.

    The first case has the revision. A false description is critiqued twice, in other orders.
    """
    reading, support = description.reading, description.support
    false = [each for each in reading.things if not truth.holds(each.name, support.get(each, 1))]
    noticed = [name for name in description.noticed if truth.holds(name, 1)]
    missed = [*noticed, *truth.missed(thing.name for thing in reading.things)]
    added = [thing for name in missed for thing in Reading.of(f"I see the {name}.").things]
    doubted = sorted(reading.things, key=lambda each: (each not in false, support.get(each, 1)))

    def shuffled() -> Case:
        """In order of doubt, a model would learn to say no by a finding's number."""
        checked = draw.sample(doubted[:MOST_CHECKED], min(len(doubted), MOST_CHECKED))
        return case_of(reading, checked, false, added[:1] if false else [])

    case = shuffled()
    if not false:
        return [case]
    options = [case["revision"], reading.text] if draw.random() < _DECIDED else None
    return [case | {"options": options}, shuffled() | {"stages": ["critique"]}]


def case_of(
    reading: Reading,
    checked: Sequence[Thing],
    false: Collection[Thing],
    added: Sequence[Thing] = (),
) -> Case:
    """The verdict comes last, so that the model can draw it from what it has just found."""
    said = [
        f"{number}. {'Are' if thing.is_plural else 'Is'} there {thing.asked}? "
        + ("No." if thing in false else "Yes.")
        for number, thing in enumerate(checked, 1)
    ]
    if found := [thing for thing in checked if thing in false]:
        said.append(f"Remove {phrases.listed([f'the {thing.name}' for thing in found])}.")
    said += [f"Add {thing.alone}." for thing in added]
    return {
        "initial": reading.text,
        "feedback": " ".join(said if found else [*said, "The initial answer is right."]),
        "is_right": not found,
        "revision": rewrite(*reading, found, added) if found else reading.text,
        "options": None,
    }
