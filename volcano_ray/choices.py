"""Reads what a model's reply chose: an option's letter, or yes or no."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

_ONLY_A_LETTER = re.compile(r"\W*(?:(?:answer|option)\W+)?([a-z])\W*", re.IGNORECASE)
_LEADING_LETTER = re.compile(
    r"\W*(?:(?i:(?:the )?(?:correct |best |better )?(?:answer|option|choice)(?: is)?)\W+)?"
    r"([A-H])(?:[.,:)\]*]|\s*\n|\s*$| is (?:the )?(?:better|best|correct|right|more accurate))"
)
_STATED_LETTER = re.compile(r"(?i:answer is)\W+([B-H]\b|A(?=[^\w ]|$| because))(?! or\b)")
# "A" is also an article, so it counts only before punctuation or a verb of judgement.
_NAMED_LETTER = re.compile(
    r"(?<![\w'-])([B-H](?![\w'-])|A(?=[.,:;!)\]*\"]|\s*$|\s*\n|\s(?:is|was|seems|because|and|or)\b))"
)
_REJECTION = re.compile(r"\b(not|wrong|incorrect|worse|neither)\b|n't", re.IGNORECASE)
_UNSURE = re.compile(r"\b(sure|certain|tell|know|determine|say|unclear|maybe|perhaps|possibly)\b")
_DENIAL = re.compile(r"\b(no|not|none|nope|never|cannot|without)\b|n't\b")
_SIGHTING = re.compile(r"\b(?:there (?:is|are)|there's|i (?:can )?see)\b(.*)")
_FILLER = set("a an the is are there in on of this it one image picture photo".split())


def read_letter(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter that the reply picks, by naming it or by repeating one option."""
    if (only := _ONLY_A_LETTER.fullmatch(reply)) and only[1].upper() in options:
        return only[1].upper()
    said = words(re.sub(r"(?i)^\s*answer:", "", reply))
    repeated = [letter for letter, text in options.items() if words(text) == said]
    if said and len(repeated) == 1:
        return repeated[0]
    if (leading := _LEADING_LETTER.match(reply)) and leading[1] in options:
        return leading[1]
    if (stated := _STATED_LETTER.search(reply)) and stated[1] in options:
        return stated[1]
    for text in sorted(options.values(), key=len, reverse=True):
        if len(text) > 2:  # an option such as "Solution B" holds a letter that is not a choice
            reply = re.sub(rf"(?i)\b{re.escape(text)}(?!\w)", "~", reply)
    named = options.keys() & _NAMED_LETTER.findall(reply)
    return named.pop() if len(named) == 1 and not _REJECTION.search(reply) else None


def read_option(reply: str, options: Mapping[str, str]) -> str | None:
    """Also takes a sentence that mentions just one option."""
    if letter := read_letter(reply, options):
        return letter
    found = mentioned(reply, options)
    return found.pop() if len(found) == 1 and not _REJECTION.search(reply) else None


def mentioned[Key](reply: str, phrases: Mapping[Key, str]) -> set[Key]:
    """The keys of the phrases that the reply holds as whole words, singular or plural.

    Longer phrases go first, so "old man" does not also count as "man".
    """
    text, found = f" {' '.join(words(reply))} ", set()
    for key, phrase in sorted(phrases.items(), key=lambda each: -len(each[1])):
        if spaced := " ".join(words(phrase)):
            plural = "(es)?" if spaced.endswith(("s", "x", "ch", "sh")) else "s?"
            text, count = re.subn(f" {spaced}{plural}(?= )", " |", text)
            found |= {key} if count else set()
    return found


@lru_cache(maxsize=1024)
def read_yes_no(answer: str | None, question: str = "") -> str | None:
    """Reads the first sentence. None if it says neither, or both."""
    text = (answer or "").casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = re.sub(r"^\W*(?:(?:the )?(?:final )?answer(?: is)?\W+)?", "", text)
    sentence = re.split(r"[.!\n]", text, maxsplit=1)[0]
    if re.search(r"\b(yes\W+(or |and )?no|no\W+(or |and )?yes)\W*$", sentence):
        return None
    if leading := re.match(r"(yes|no)\b(?! idea)", sentence):
        return leading[1]
    if _UNSURE.search(sentence) or "?" in sentence or "no idea" in sentence:
        return None
    if _DENIAL.search(sentence):
        return "no"
    if sighting := _SIGHTING.search(sentence):  # "There is a cat" is no yes to "Is there a dog?"
        seen = set(words(sighting[1])) - _FILLER
        if not seen or seen & set(words(question)):
            return "yes"
    return "yes" if "yes" in words(sentence) else None


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
