"""Reads an open question's answer against the short answers that it is scored by."""

import re
from collections.abc import Mapping

from volcano_ray.core.extraction.text import (
    BLINDNESS,
    CONTRAST,
    DOUBT,
    NEGATION,
    is_asserted,
    mentioned,
    sentences,
    spoken,
    words,
)

_DENIED = re.compile(rf"(?:{NEGATION.pattern}|rather than|instead of)[^,]*", re.IGNORECASE)


def read_phrases[Key](reply: str, phrases: Mapping[Key, str]) -> set[Key] | None:
    """The keys of the phrases that the reply asserts. None if it is empty or declines."""
    text, found = spoken(reply), set[Key]()
    # An answer may hold a negation of its own: "no parking".
    keeps_denials = any(NEGATION.search(phrase) for phrase in phrases.values())
    for sentence in sentences(text):
        for clause in filter(is_asserted, re.split(CONTRAST, sentence)):
            found |= mentioned(clause if keeps_denials else _DENIED.sub("", clause), phrases)
    declines = BLINDNESS.search(text) or (DOUBT.search(text) and not found)
    return None if declines or not words(text) else found
