"""Groups a sentence's tagged words into noun phrases and clauses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from volcano_ray.methods.claims.tagging import Word
from volcano_ray.methods.claims.vocabulary import names_object

_DETERMINERS = ("AT0", "DT0", "DPS", "CRD", "ORD")
_PARTICIPLES = ("VVG", "VVN", "VVD")
_NEW_CLAUSE = ("but", "while", "whereas", "although", "though", "yet", ";")
_PRONOUNS = "it its they them their he him his she her".split()
_POINTERS = "this these those both each one ones some other others another".split()


class Phrase(NamedTuple):
    """Indexes of words. In "a red fire truck", they are those of "a", "fire" and the next word."""

    start: int
    nouns: int
    end: int


def noun_phrases(words: Sequence[Word]) -> list[Phrase]:
    """In order. "The dog" and "the dog's bowl" are both phrases."""
    phrases: list[Phrase] = []
    for end in range(1, len(words) + 1):
        if words[end - 1].is_noun and not _goes_on(words, end):
            nouns = end - 1
            while nouns and words[nouns - 1].is_noun and _goes_on(words, nouns):
                nouns -= 1
            start = _start(words, nouns)
            if start and words[start - 1].tag == "POS" and phrases:
                start = phrases[-1].start
            phrases.append(Phrase(start, nouns, end))
    return phrases


def is_plural(noun: Word) -> bool:
    return noun.tag == "NN2" or noun.lower == "people"


def clauses(words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    """Where each main clause starts, with its conjunction, and ends."""
    start = 0
    for at, word in enumerate(words):
        follows_comma = at and words[at - 1].text == ","
        if word.lower in _NEW_CLAUSE or (
            word.lower == "and" and follows_comma and starts_clause(words, at + 1)
        ):
            yield start, at
            start = at
    yield start, len(words)


def starts_clause(words: Sequence[Word], at: int) -> bool:
    """Whether a subject and its verb begin there."""
    for index, word in enumerate(words[at:]):
        if word.is_finite_verb and word.tag != "VVD":
            return index > 0
        if word.text in (",", ";") or word.tag in ("DTQ", "PNQ", "CJT", "CJS", "AVQ"):
            break
    return False


def clause_at(words: Sequence[Word], at: int) -> tuple[int, int]:
    return next((start, end) for start, end in clauses(words) if at < end)


def first_pronoun(words: Sequence[Word]) -> Word | None:
    """One that comes before any object, and so stands for something that was named earlier."""
    for word, following in pairwise(words):
        if word.is_noun and names_object(word.lower):
            break
        stands_alone = following.is_finite_verb or following.lower == "of"
        if word.lower in _PRONOUNS or (word.lower in _POINTERS and stands_alone):
            return word
    return None


def _goes_on(words: Sequence[Word], at: int) -> bool:
    """Whether the word at `at` makes a compound with the noun before it."""
    return at < len(words) and words[at].is_noun and not words[at - 1].after


def _start(words: Sequence[Word], at: int) -> int:
    def tag(index: int) -> str:
        return words[index].tag if 0 <= index < len(words) else ""

    def describes(index: int) -> bool:
        is_name = tag(index) in ("NP0", "QUOTE")
        is_participle = tag(index) in _PARTICIPLES and tag(index - 1)[:2] in (
            "AT",
            "AJ",
            "AV",
            "DP",
        )
        return tag(index)[:2] == "AJ" or is_name or is_participle

    nouns = at
    while at:
        before = words[at - 1]
        is_adverb = before.tag == "AV0" and at < nouns and tag(at - 2) in (*_DETERMINERS, "PUN")
        joins = before.lower in (",", "and") and (describes(at - 2) or tag(at - 2) == "PUN")
        if joins and at == nouns:  # "a small, ceramic vase", but not "it is red, cars pass"
            joins = before.text == "," and describes(at - 2) and tag(at - 3) in _DETERMINERS
        if not (describes(at - 1) or is_adverb or joins):
            break
        at -= 1
    while at < nouns and words[at].lower in (",", "and"):
        at += 1
    while tag(at - 1) in _DETERMINERS:
        at -= 1
        if tag(at) in ("AT0", "DPS"):
            break
    return at
