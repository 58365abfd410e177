"""Reads yes or no: from the word itself, or else from what the reply says of the question."""

import re
from functools import lru_cache

from volcano_ray.core.extraction.statements import claims_in, undercuts
from volcano_ray.core.extraction.text import (
    BLINDNESS,
    CONCLUSION,
    CONTRAST,
    CORRECTION,
    DOUBT,
    any_of,
    is_asserted,
    mentioned,
    sentences,
    settled,
    since_correction,
    spoken,
    words,
)

_IDIOM = re.compile(
    r"\b(?:no|without(?: a| any)?) (?:doubt|question)(?: about it)?\b|\bnot only\b"
    r"|\b(?:no (?:problem|worries)|if (?:you|i) look \w+|as far as i can (?:tell|see))\b"
    r"|^(?:yes|sure|of course),? i (?:can|will) (?:help|answer|check|look)\b[^.!\n]*"
)
_BOTH = re.compile(r"\b(?:yes\W+(?:(?:or|and) \W?)?no|no\W+(?:(?:or|and) \W?)?yes)\b(?! \w)")
# "No" is a verdict only where it is not the start of "no dog".
_WORD = (
    r"(yes(?!\w)(?! or)|no(?= ?(?:[^\w\s'-]|-\s|$)| (?:there|it|the|this|that|i|they|s?he|an?|"
    r"because|since|as|not)\b))(?!\W*\?)"
)
_STATED = re.compile(
    rf"\banswer\b(?: to .*?)?(?: is| would be| must be|\W*:)(?: an?| clear| definite\w*)*\W*{_WORD}"
)
_OPENING = re.compile(rf"^\W*{_WORD}")
_INSIDE = re.compile(
    rf"(?:[,:;—]|\s-|\b(?:say(?: that)?|so|but|actually|wait|probably|likely)) ?\W?{_WORD}"
)
_RETRACTION = re.compile(r"\b(?:it|that) (?:is (?:actually|really|only|just|in fact)|turns out)")
_ALIKE = re.compile(r"\b(?:are|is|be|have|has)(?: of)?(?: the)? (?:same|equal|identical)\b")
_HEADING = any_of(CONCLUSION.pattern, "answer|verdict|result|response|assistant|summary|a")
_AGREEMENT = {
    "yes": "yeah|yep|yup|correct|true|affirmative|indeed|absolutely|definitely"
    "|i (?:think|believe) so"
    "|that is (?:right|correct|true)|(?:it|there|they|s?he|i) (?:\\w+ly |sure )?(?:is|are|do|does)",
    "no": "nope|nah|false|incorrect|negative|none|i do not (?:think|believe) so|\\w+ly not"
    "|not (?:at all|really|quite|exactly|visible|present|here|that i can see|in this \\w+)"
    "|that is (?:not \\w+|incorrect|false)|(?:it|there|they|s?he|i) (?:is|are|do|does) not",
}


@lru_cache(maxsize=1024)
def read_yes_no(answer: str | None, question: str = "") -> str | None:
    """None for a refusal, a doubt, a contradiction, or a reply about something else."""
    text = _IDIOM.sub("", spoken(answer or "").casefold())
    said = [each for each in since_correction(sentences(text)) if not _BOTH.search(each)]
    verdicts = [(each, word) for each in said if (word := _verdict(each, question))]
    before_verdict = text.partition(verdicts[0][0])[:2] if verdicts else [text]
    if any(map(BLINDNESS.search, before_verdict)):
        return None
    claims = [(each, claim) for each in said for claim in claims_in(each, question)]
    if not verdicts:
        return _implied(said, claims)
    if re.search(r"(?:er|more \w+) than", question) and any(
        word == "yes" and _ALIKE.search(each) and "than" not in each for each, word in verdicts
    ):
        return None  # "Yes, both are the same length", to "Is one longer than the other?"
    if any((each, word) not in claims and each in dict(claims) for each, word in verdicts):
        return None  # "Yes, there is no dog."
    first = said.index(verdicts[0][0])
    later = [(each, claim) for each, claim in claims if each in said[first + 1 :]]
    word = settled(sorted(verdicts + later, key=lambda each: said.index(each[0])))
    last = verdicts[-1][0]
    # A yes may go on to describe other things, so only its own sentence can undercut it.
    grounds = [last] if word == "yes" else said[said.index(last) :]
    if word and any(
        (each, word) not in claims and undercuts(each, word, question) for each in grounds
    ):
        return None
    # Reasoning that ends against the verdict is a contradiction, unless it owns up to the change.
    is_owned = word in dict(verdicts).values() or any(CORRECTION.search(each) for each, _ in later)
    return word if is_owned else None


def _verdict(sentence: str, question: str) -> str | None:
    found = _STATED.search(sentence) or _OPENING.search(sentence) or _INSIDE.search(sentence)
    if not found:
        return None
    before, after = sentence[: found.start(1)], sentence[found.end() :]
    label = re.fullmatch(r"\W*(\w+(?: \w+)?): ?", before)
    if (
        label
        and not _HEADING.search(label[1])
        and not mentioned(label[1], dict(enumerate(words(question))))
    ):
        return None  # "Cats: yes" in a list of what is there
    if not is_asserted(re.split(CONTRAST, before.rstrip(": "))[-1]):
        return None
    if DOUBT.search(re.split(CONTRAST, after)[0]) or re.match(r"\W*(?:if|maybe)\b", after):
        return None  # "No, I can't tell."
    changed = _INSIDE.search(after)
    if changed and changed[1] != found[1]:
        return changed[1] if CONCLUSION.search(after[: changed.end()]) else None
    return found[1]


def _implied(said: list[str], claims: list[tuple[str, str]]) -> str | None:
    for word, pattern in _AGREEMENT.items():
        if said and re.match(rf"\W*(?:answer\W+|indeed )?(?:{pattern})(?:[.,!:;]|$)", said[0]):
            claims = [(said[0], word), *claims]
    if not claims:
        return None
    last = claims[-1][0]
    closing = [re.split(CONTRAST, last)[-1], *said[said.index(last) + 1 :]]
    if any(map(DOUBT.search, closing)) or (
        claims[-1][1] == "yes" and _RETRACTION.search(" ".join(closing))
    ):
        return None
    return settled(claims)
