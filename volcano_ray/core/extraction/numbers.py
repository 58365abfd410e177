"""Reads the number that a reply gives."""

import re
from collections.abc import Iterator
from decimal import Decimal

from volcano_ray.core.extraction.text import (
    BLINDNESS,
    CONTRAST,
    is_asserted,
    sentences,
    settled,
    since_correction,
    spoken,
)

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_VALUES = {word: n for n, word in enumerate(_SMALL)} | {w: 10 * n for n, w in enumerate(_TENS, 2)}
_VALUES |= {"single": 1, "none": 0, "no": 0, "dozen": 12}
_DIGITS = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
_NUMBER = re.compile(
    rf"(?<![\w.]){_DIGITS}(?!\d|st\b|nd\b|rd\b|th\b)"
    rf"|\b(?:(?:{'|'.join(_TENS)})[ -](?:{'|'.join(_SMALL[1:10])})"
    rf"|(?!no\b(?! \w))(?:{'|'.join(_VALUES)}))\b"
)
_BOUND = re.compile(
    r"\b(?:not|at (?:least|most)|(?:more|less|fewer) than|over|under|up to|between)\s*$"
)
_UNREAD_WORDS = re.compile(r"\b(?:hundred|thousand|million|billion|half(?!-))")
_COUNTED = re.compile(
    r"how many (?!of )(?:\w+ )??(\w+)(?= (?:is|are|was|were|do|does|can|in|on|at|have)\b|\?|$)"
)
_STATEMENT = r"\b(?:answer|total)\b"
_RANGE = r"\d ?(?:-|to) ?\d|\bor\b"
_NOT_A_COUNT = re.compile(r"\bno (?=(?:\w+ )?(?:view|way|other)\b)")
_EXPLANATION = re.compile(r":\s(?=\D)|\(|,? \b(?:including|with|of which|each)\b|, (?=one\b)")


def as_number(text: str) -> Decimal | None:
    """The text's value, if it is a number and nothing else."""
    found = _NUMBER.fullmatch(text.strip().lower())
    return _value(found[0]) if found and found[0] != "none" else None


def read_number(reply: str, question: str = "") -> Decimal | None:
    """None for a refusal, a bound, a range, or several numbers with no conclusion."""
    text = re.sub(r"\bnot (?:\w+ )?(?:a single|any)\b", "no", spoken(reply).lower())
    if BLINDNESS.search(text) or _UNREAD_WORDS.search(text):
        return None
    said, given = since_correction(sentences(text)), set(_numbers(question.lower()))
    counted = _COUNTED.search(question.lower())
    thing = counted and rf"(?: [\w-]+){{0,1}}? {re.escape(re.sub('(ie|e)?s$', '', counted[1]))}"
    # "One shelf with four bottles": a number beside the thing that is asked about comes first.
    claims = [(s, str(v)) for s in said if thing and is_asserted(s) for v in _numbers(s, thing)]
    if not settled(claims) or re.search(f"{_STATEMENT}|{_RANGE}", text):
        plain = [_NOT_A_COUNT.sub("", each) if thing else each for each in said]
        claims = [(each, str(value)) for each in plain for value in _claimed(each, given)]
    stated = [claim for claim in claims if re.search(_STATEMENT, claim[0])]
    # A reply that opens with its number goes on to describe things, with numbers of their own.
    opening = [claim for claim in claims if claim[0] == claims[0][0]]
    found = settled(stated) or settled(claims) or settled(opening)
    return None if found in (None, "None") else Decimal(str(found))


def _claimed(sentence: str, given: set[Decimal | None]) -> list[Decimal | None]:
    """The numbers of its first clause that has any. Those of the question count only alone."""
    sentence = sentence.rpartition("=")[2]
    for clause in re.split(rf"{_EXPLANATION.pattern}|{CONTRAST}", sentence):
        if is_asserted(clause) and (found := list(_numbers(clause))):
            return [value for value in found if value not in given] or found
    return []


def _numbers(text: str, before: str = "") -> Iterator[Decimal | None]:
    """Those that stand `before` that pattern. None stands for a bound."""
    for found in _NUMBER.finditer(text):
        if not re.match(before, text[found.end() :]):
            continue
        is_bound = _BOUND.search(text[: found.start()]) or re.match(
            " or (more|less|fewer)", text[found.end() :]
        )
        yield None if is_bound else _value(found[0])


def _value(text: str) -> Decimal:
    if text[-1].isdigit():
        return Decimal(text.replace(",", "")).normalize()
    return Decimal(sum(_VALUES[word] for word in re.split("[ -]", text))).normalize()
