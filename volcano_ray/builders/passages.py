"""Exercises on short passages of a description. A whole one teaches little for its length."""

import random
from collections.abc import Collection, Iterator, Sequence

from volcano_ray.builders.descriptions import MOST_CHECKED, Case, Reading, case_of
from volcano_ray.core import phrases
from volcano_ray.methods.claims.finding import Mention
from volcano_ray.methods.claims.vocabulary import forms_in

_TWINS, _CUTS = 2, 3  # for a description
_SENTENCES_CUT = 3
_TRUE_TWINS = 0.4  # of the critiques, or a short text would always hold a false claim


def twins(
    reading: Reading, sure: Collection[str], absent: Sequence[str], draw: random.Random
) -> Iterator[Case]:
    """The shortest sentences whose objects are `sure`, each with one swapped for an absent one.

    The two are as long as each other, so only the photo can decide between them.
    """
    said = forms_in(reading.text)
    others = [name for name in absent if said.isdisjoint(name.lower().split())]
    true = [
        sentence
        for sentence in _passages(reading, 1)
        if sentence.things and all(thing.name in sure for thing in sentence.things)
    ]
    for sentence in sorted(true, key=lambda each: len(each.text))[: _TWINS if others else 0]:
        thing, other = draw.choice(sentence.things), draw.choice(others)
        name = phrases.plural(other) if thing.is_plural else other
        mentions = [each for each in sentence.mentions if each.thing == thing]
        twin = Reading.of(_swapped(sentence.text, mentions, name))
        if false := [each for each in twin.things if each.name.endswith(name.lower().split()[-1])]:
            shown, false = (sentence, []) if draw.random() < _TRUE_TWINS else (twin, false)
            only = {"options": [sentence.text, twin.text], "stages": ["critique", "decide"]}
            yield case_of(shown, shown.things, false) | only


def cuts(reading: Reading, draw: random.Random) -> Iterator[Case]:
    """One passage, revised for each of several objects as if that one were false.

    Only the feedback tells these apart, so the model must read it. It is never a target.
    """
    passages = list(_passages(reading, _SENTENCES_CUT))
    draw.shuffle(passages)
    passage = max(passages, key=lambda each: min(len(each.things), _CUTS), default=reading)
    things = draw.sample(passage.things, min(len(passage.things), MOST_CHECKED))
    for thing in draw.sample(things, min(len(things), _CUTS)) if len(things) > 1 else ():
        yield case_of(passage, things, [thing]) | {"stages": ["revise"]}


def _passages(reading: Reading, length: int) -> Iterator[Reading]:
    """Each run of so many sentences, or the whole of a shorter text."""
    sentences = reading.sentences
    for first, last in zip(sentences, sentences[length - 1 :] or sentences[-1:], strict=False):
        yield Reading.of(reading.text[first.start : last.end])


def _swapped(text: str, mentions: Sequence[Mention], name: str) -> str:
    for each in reversed(mentions):
        before = phrases.leading_to(name, text[: each.start])
        is_capital = text[each.start].isupper()
        text = before + (name.capitalize() if is_capital else name) + text[each.end :]
    return text
