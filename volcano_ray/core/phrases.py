"""The benchmarks' fixed questions, and a little English about objects."""

import re
from collections.abc import Sequence

SHORT_ANSWER = "Answer the question using a single word or phrase."
PICK_A_LETTER = "Answer with the option's letter from the given choices directly."
DESCRIBE = "Please describe the given image in detail."

_FORMAT_INSTRUCTION = re.compile(
    r"(?i)(please )?answer (the question using a single word or phrase|yes or no"
    r"|this question with one word)\.?"
)
_VOWEL_SOUND = re.compile("[aeio]|u(?!ni|ten|s)", re.IGNORECASE)
_PLURALS = {"person": "people", "mouse": "mice", "knife": "knives"}
_UNCHANGED = ("sheep", "broccoli", "fish", "deer")


def without_instruction(question: str) -> str:
    """A benchmark's question as every harness has it: on one line, with no word on the format."""
    return " ".join(_FORMAT_INSTRUCTION.sub("", question.replace("<image>", "")).split())


def with_article(thing: str) -> str:
    return f"{'an' if _VOWEL_SOUND.match(thing) else 'a'} {thing}"


def is_there(thing: str) -> str:
    return f"Is there {with_article(thing)} in the image?"


def plural(thing: str) -> str:
    if thing in _UNCHANGED or (thing.endswith("s") and not thing.endswith(("ss", "us"))):
        return thing
    if thing.endswith("y") and thing[-2:-1] not in "aeou":
        return f"{thing[:-1]}ies"
    return _PLURALS.get(thing, thing + ("es" if thing.endswith(("s", "x", "ch", "sh")) else "s"))


def listed(items: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def leading_to(name: str, text: str) -> str:
    """The text, with a last "a" or "an" made to suit the name that will follow it."""
    article = with_article(name).split()[0]
    return re.sub(r"\b([Aa])n? $", rf"\g<1>{article[1:]} ", text)
