"""Takes unsupported objects out of a text, and leaves the rest reading as if written so."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from volcano_ray.core.phrases import listed
from volcano_ray.methods.claims.cutting import cut_out
from volcano_ray.methods.claims.finding import Mention, Thing
from volcano_ray.methods.claims.layout import GONE, closed_up, with_sentence
from volcano_ray.methods.claims.phrases import first_pronoun, is_plural, noun_phrases
from volcano_ray.methods.claims.tagging import Sentence, Word
from volcano_ray.methods.claims.vocabulary import names_object

_CONNECTIVE = re.compile(r"(?:However|Additionally|Also|Similarly|In addition|Instead), (\w)")
_PERSONAL = ("he", "him", "his", "she", "her")
_SINGULAR = ("it", "its", "this")


def rewrite(
    text: str,
    sentences: Sequence[Sentence],
    mentions: Sequence[Mention],
    unsupported: Collection[Thing],
    added: Sequence[Thing] = (),
) -> str:
    """A supported object that goes with its sentence is named again, with the `added` ones."""
    false_ends = {mention.end for mention in mentions if mention.thing in unsupported}
    pieces, kept_ends, at, follows_gap = [], set(), 0, False
    for sentence, words in zip(sentences, _corrected(sentences, false_ends), strict=True):
        new = _written(words, sentence) if words else GONE
        if follows_gap and (connective := _CONNECTIVE.match(new)):
            new = connective[1].upper() + new[connective.end() :]
        pieces += [text[at : sentence.start], new]
        kept_ends |= {word.end for word in words}
        at, follows_gap = sentence.end, not words
    corrected = closed_up("".join(pieces) + text[at:])

    said = {*unsupported, *(each.thing for each in mentions if each.end in kept_ends)}
    lost = [each.thing for each in mentions if each.thing not in said and each.thing.alone]
    if names := list(dict.fromkeys(thing.alone for thing in (*lost, *added))):
        verb = "also shows" if corrected else "shows"
        return with_sentence(corrected, f"The image {verb} {listed(names)}.")
    doubted = dict.fromkeys(m.thing.asked for m in mentions if m.thing in unsupported)
    return corrected or f"The image does not appear to show {listed(list(doubted), 'or')}."


def _corrected(sentences: Sequence[Sentence], false_ends: set[int]) -> Iterator[list[Word]]:
    """What is left of each sentence."""
    last: Sequence[Word] = ()
    last_kept: list[Word] = []
    gone_item: Sentence | None = None
    for sentence in sentences:
        if gone_item and not _is_within(sentence, gone_item):
            gone_item = None
        words = [] if gone_item else _with_antecedent(sentence.words, last, last_kept, false_ends)
        last = words or sentence.words
        while false := [at for at, word in enumerate(words) if word.end in false_ends]:
            words = cut_out(words, false[0]) or []
        if not words and not gone_item and sentence.marker.strip("#> \t"):
            gone_item = sentence
        last_kept = words
        yield words


def _is_within(sentence: Sentence, item: Sentence) -> bool:
    return sentence.line == item.line or sentence.indent > item.indent


def _with_antecedent(
    words: Sequence[Word], last: Sequence[Word], last_kept: list[Word], false_ends: set[int]
) -> list[Word]:
    """Where a pronoun may stand for what was just cut, it is spelt out or its sentence goes."""
    pronoun = first_pronoun(words)
    if not pronoun or last_kept == list(last):
        return list(words)
    false = [word for word in last if word.end in false_ends]
    subject = _subject(last)
    stands = bool(subject) and subject[-1].end not in false_ends
    if pronoun.lower in _SINGULAR:
        return list(words) if last_kept and all(map(is_plural, false)) else []
    if pronoun.lower not in _PERSONAL:
        is_several = stands and (is_plural(subject[-1]) or subject[-1].lower == "they")
        stands = is_several and not any(map(is_plural, false))
    if stands and (last_kept or not subject[-1].is_noun):
        return list(words)
    if stands and pronoun == words[0] and pronoun.lower in ("he", "she", "they"):
        return [*subject, *words[1:]]
    return []


def _subject(words: Sequence[Word]) -> list[Word]:
    """The pronoun that a sentence starts with, or else the first object that it names."""
    if words[0].lower in ("he", "she", "they"):
        return [words[0]]
    named = (words[each.start : each.end] for each in noun_phrases(words))
    return list(next((each for each in named if names_object(each[-1].lower)), ()))


def _written(words: list[Word], sentence: Sentence) -> str:
    first = words[0]
    if sentence.words[0].text[0].isupper():
        first = replace(first, text=first.text[0].upper() + first.text[1:])
    text = "".join(word.before + word.text + word.after for word in (first, *words[1:])).lstrip()
    is_cut = tuple(words) != sentence.words
    return (
        text.replace("*", "") if is_cut and (text.count("**") % 2 or text.count("*") % 2) else text
    )
