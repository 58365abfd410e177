"""Feedback on the student's descriptions: object by object, and then what to remove and add."""

import random
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from volcano_ray.builders.coco import ListedPhoto, Photo
from volcano_ray.builders.truth import Truth
from volcano_ray.core import phrases
from volcano_ray.methods.claims.finding import Mention, Thing, find_mentions
from volcano_ray.methods.claims.rewriting import rewrite
from volcano_ray.methods.claims.tagging import Sentence, read_sentences
from volcano_ray.methods.claims.vocabulary import singulars

WORDINGS = (
    phrases.DESCRIBE,
    "Describe this photo in detail.",
    "Please describe the picture in detail.",
)
Case = dict[str, Any]  # as `critiques.critique` gives them

_SURE = 0.9  # the support from which an object stands in for an annotation
_OPENING_WORDS = 50
_TRUE_OPENINGS = 0.25  # or a short text would always hold a false claim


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


def on_own_text(description: Description, photo: Photo, truth: Truth) -> Case:
    """A true description stays as it is. Another gains a missed object, if one is known."""
    reading, absent = description.reading, truth.absent(photo)
    false = [
        thing
        for thing in reading.things
        if not truth.holds(absent, thing.name, description.support.get(thing, 1))
    ]
    noticed = [name for name in description.noticed if truth.holds(absent, name, 1)]
    missed = [*noticed, *truth.missed(photo, (thing.name for thing in reading.things))]
    added = [thing for name in missed for thing in Reading.of(f"I see the {name}.").things]
    case = _case(reading, false, added[:1] if false else [])
    return case | {"options": [case["revision"], reading.text] if false else None}


def on_twin(true_text: str, absent: Sequence[str], draw: random.Random) -> Case | None:
    """The text's opening, with one object swapped for an absent one.

    The two are as long as each other, so only the photo can decide between them.
    """
    whole = Reading.of(true_text)
    said = {form for word in re.findall(r"\w+", true_text.lower()) for form in singulars(word)}
    early = [thing for thing in whole.things if thing.words_before < _OPENING_WORDS]
    others = [name for name in absent if said.isdisjoint(name.lower().split())]
    if not (early and others):
        return None
    thing, other = draw.choice(early), draw.choice(others)
    mentions = [each for each in whole.mentions if each.thing == thing]
    ends = [sentence.end for sentence in whole.sentences]
    end = next(end for end in ends[1:] or ends if end >= mentions[0].end)
    opening = true_text[:end]
    name = phrases.plural(other) if thing.is_plural else other
    twin = Reading.of(_swapped(opening, [each for each in mentions if each.end <= end], name))
    false = [each for each in twin.things if each.name.endswith(name.lower().split()[-1])]
    if not false:
        return None
    if draw.random() < _TRUE_OPENINGS:
        case = _case(Reading.of(opening), [], [])
    else:  # the first object is the one that a model can surely find again
        case = _case(twin, false, [thing] if thing == early[0] and thing.alone else [])
    return case | {"options": [opening, twin.text]}


def _swapped(text: str, mentions: Sequence[Mention], name: str) -> str:
    article = phrases.with_article(name).split()[0]
    for each in reversed(mentions):
        before = re.sub(r"\b([Aa])n? $", rf"\g<1>{article[1:]} ", text[: each.start])
        is_capital = text[each.start].isupper()
        text = before + (name.capitalize() if is_capital else name) + text[each.end :]
    return text


def _case(reading: Reading, false: Collection[Thing], added: Sequence[Thing]) -> Case:
    """The verdict comes last, so that the model can draw it from what it has just found."""
    said = [f"{t.name.capitalize()}: {'no' if t in false else 'yes'}." for t in reading.things]
    if false:
        said.append(f"Remove {phrases.listed([f'the {thing.name}' for thing in false])}.")
    said += [f"Add {thing.alone}." for thing in added]
    return {
        "initial": reading.text,
        "feedback": " ".join(said if false else [*said, "The initial answer is right."]),
        "is_right": not false,
        "revision": rewrite(*reading, false, added) if false else reading.text,
    }
