"""What the readers share: a reply's sentences, and the signs that one asserts nothing."""

import re
from collections.abc import Mapping


def any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})(?!\w)", re.IGNORECASE)


NEGATION = any_of("no|not|none|never|neither|nor|nothing|nowhere|without|zero")
# Supposes, asks or reports someone else's view.
SUPPOSITION = any_of(
    "if|whether|unless|might|may|maybe|perhaps|possibly|possible|either|suppos(?:e|ing)|assum\\w+",
    "could|at first|first (?:glance|sight)|initially|thought|tempting|mistaken? for",
    "you (?:ask|mention|said|say|think|claim|want)\\w*|ask(?:s|ed|ing)",
    "(?<!your )(?<!to the )question (?:is|about)|please|upload|for saying|i (?:\\w+ )?said",
    "(?:look|search|check|scan)(?:ing)? (?:\\w+ ){0,2}for|let me|let's|need to",
    "^to (?:find|locate|spot|see|check|identify|determine)",
)
DOUBT = any_of(
    "(?:not|unable|hard|difficult|impossible|no way|too \\w+)(?: \\w+){0,3} (?:tell|say|know|"
    "determine|confirm|verify|answer(?= )|decide|"
    "choose|pick|judge|help|assist|rule out|discuss|comment)",
    "too \\w+(?: \\w+){0,3} to (?:count|read|see|identify|distinguish|measure|make out)",
    "not (?:allowed|permitted)|i (?:will not|must decline|refuse)",
    "not (?:\\w+ ){0,2}(?:sure|certain|confident|enough|sufficient)|not clear|no (?:idea|clue)",
    "unclear|unsure|uncertain|unknown|ambiguous|insufficient|inconclusive|depends",
    "not be (?:determined|answered|confirmed|ruled out)",
    "(?:no|not (?:have|give|provide)(?: \\w+){0,2}) (?:information|data|answer|mention)",
)
PICTURE = "(?:image|picture|photo|photograph|scene|frame|attachment)s?"
BLINDNESS = any_of(
    f"(?:not|unable)(?: \\w+){{0,4}} (?:see|view|look at|access|open|process"
    "|analy[sz]e|receive)"
    f"(?: (?:to|the|an|any|your|this|attached|or \\w+))* {PICTURE}",
    f"no {PICTURE}|{PICTURE} (?:\\w+ )?(?:not|failed to) (?:load|come through|attached|provided)",
    "text[- ](?:only|based|model)",
)
CORRECTION = any_of(
    "actually|wait|correction|on reflection|second (?:look|thought)|closer|more closely"
)
CONCLUSION = any_of(
    "^\\W*(?:so|thus|hence|therefore|overall|in (?:conclusion|summary|short))|conclusion",
    "final",
    CORRECTION.pattern,
)
CONTRAST = r"[;:]|\s[-–—]\s|—|\b(?:but|however|although|though|while|whereas|because|since|yet)\b"  # noqa: RUF001

_STOP = re.compile(r"(?i)\W*(?:(?:actually|but|oh|no),? )?(?:wait|correction)[,:.!]")
_THOUGHTS = re.compile(r"(?is)^.*</think(?:ing)?>|<think(?:ing)?>.*")
_NEXT_TURN = re.compile(r"(?is)(?<=\S)\s*\n\s*(?:question|user|human|q):.*")
_REWRITES = (
    (r"\\boxed\{(?:\\\w+\{)?([^{}]*)\}+|<answer>\s*", r"Final answer: \1"),
    (r"</answer>", "\n"),
    (r"[*`$#]|(?<!\w)_+|_+(?!\w)|</?\w+>|\\[()\[\]]", ""),
    ("\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    (r"\bcan(?:not|'t)\b|\bcould(?: not|n't)\b", "can not"),
    (r"\bwon't\b", "will not"),
    (r"n't\b", " not"),
    (r"\b(there|it|that)'s\b", r"\1 is"),
    (r"\bstep \d+|(?<=\n)\d+\.(?= \w)|^1\.(?= \w)", ""),
    (r"\banswer *\n", "answer: "),
    (r"(:|\bis)\s*\n\s*", r"\1 "),
    (r"[ \t]+", " "),
)


def spoken(reply: str) -> str:
    """The reply without thoughts, markup or a made-up next turn, and with "not" spelt out."""
    text = _NEXT_TURN.sub("", _THOUGHTS.sub("", reply).strip())
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text.strip()


def sentences(text: str) -> list[str]:
    return [each.strip() for each in re.split(r"(?<=[.!?])\s+|\n", text) if words(each)]


def is_asserted(clause: str) -> bool:
    return not ("?" in clause or SUPPOSITION.search(clause) or DOUBT.search(clause))


def settled(claims: list[tuple[str, str]]) -> str | None:
    """What (sentence, claim) pairs agree on. Where they differ, a closing conclusion holds."""
    if not claims:
        return None
    last, said = claims[-1]
    rivals = [sentence for sentence, other in claims if other != said]
    return said if not rivals or (CONCLUSION.search(last) and last not in rivals) else None


def since_correction(said: list[str]) -> list[str]:
    """A reply that stops itself and then names its answer has withdrawn what came before."""
    stops = [at for at, each in enumerate(said[:-1]) if _STOP.match(each)]
    return said[stops[-1] :] if stops and "answer is" in said[-1] else said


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


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
