"""The kinds of answer that a user's row can have, and whether a reply gives it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import (
    as_number,
    read_number,
    read_option,
    read_phrases,
    read_yes_no,
    words,
)

LETTERS = ascii_uppercase[:8]
LONGEST_PHRASE = 5  # words; a longer answer can be put in too many ways
_TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_MARKS = {"y": "yes", "n": "no", "1": "yes", "0": "no"}  # only of a question that is closed
_CLOSED = re.compile(r"(?i)\s*(is|are|was|were|do|does|did|can|could|has|have|will|would)\b")
_INLINE_OPTION = re.compile(r"(?:^|\s)\(?([A-H])[.):]\s+")
_UNSPACED = re.compile("([\u3040-\u30ff\u4e00-\u9fff])")  # scripts with no gaps between words

type Kind = Literal["yes or no", "choice", "number", "phrase", "judged"]


class Reference(NamedTuple):
    kind: Kind
    accepted: list[str]  # any one is right
    options: Mapping[str, str]

    def is_given_by(self, reply: str, question: str) -> bool | None:
        """None if the reply cannot be read, or only a judge can tell."""
        said: object
        match self.kind:
            case "yes or no":
                said = read_yes_no(reply, question)
            case "choice":
                said = read_option(reply, self.options)
            case "number":
                said = read_number(reply, question)
                return None if said is None else said in map(as_number, self.accepted)
            case _ if self.is_repeated_by(reply):
                return True
            case "phrase":
                found = read_phrases(_spaced(reply), dict(enumerate(map(_core, self.accepted))))
                return None if found is None else bool(found)
            case _:
                return None
        return None if said is None else said in self.accepted

    def is_repeated_by(self, reply: str) -> bool:
        return _bare(reply) in map(_bare, self.accepted)


def listed_options(cells: Mapping[str, Any]) -> dict[str, str]:
    """From columns A, B and so on, or from a list in `options` or `choices`."""
    listed = cells.get("options") or cells.get("choices")
    if isinstance(listed, Mapping):
        return {str(letter).upper(): str(text) for letter, text in listed.items()}
    if listed:
        texts = zip(ascii_uppercase, _items(listed), strict=False)
        return {letter: re.sub(rf"^\(?{letter}[.):]\s+", "", text) for letter, text in texts}
    options = {
        letter: str(cells[letter]) for letter in LETTERS if cells.get(letter) not in (None, "")
    }
    return options if options.keys() >= {"A", "B"} else {}


def reference_of(answer: Any, question: str, options: Mapping[str, str]) -> Reference:
    if not (accepted := _items(answer)):
        raise InputError("the row has no `answer`")
    if options:
        return Reference("choice", [_letter(each, options) for each in accepted], options)
    inline = _inline_options(question)
    if inline and all(read_option(each, inline) for each in accepted):
        return Reference("choice", [_letter(each, inline) for each in accepted], inline)
    truths = _TRUTHS | _MARKS if _CLOSED.match(question) else _TRUTHS
    if all(_bare(each) in truths for each in accepted):
        return Reference("yes or no", [truths[_bare(each)] for each in accepted], {})
    if all(as_number(each) is not None for each in accepted):
        return Reference("number", accepted, {})
    is_short = any(len(each.split()) <= LONGEST_PHRASE for each in accepted)
    return Reference("phrase" if is_short else "judged", accepted, {})


def _items(cell: Any) -> list[str]:
    """A list, a list as JSON, or texts with | between them."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell)
    items = cell if isinstance(cell, list) else [] if cell is None else str(cell).split("|")
    return [text for each in items if (text := str(each).strip())]


def _inline_options(question: str) -> dict[str, str]:
    _, *parts = _INLINE_OPTION.split(question)
    options = {
        letter: text.split("\n")[0].strip(" ,;?")
        for letter, text in zip(parts[::2], parts[1::2], strict=True)
    }
    return options if len(options) > 1 and LETTERS.startswith("".join(options)) else {}


def _letter(answer: str, options: Mapping[str, str]) -> str:
    if letter := read_option(answer, options):
        return letter
    raise InputError(f"the answer {answer!r:.60} is not the letter or the text of one option")


def _bare(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \1 ", text)


def _core(phrase: str) -> str:
    """Without its article, which a reply may change."""
    first, *rest = words(_spaced(phrase)) or [""]
    return " ".join(rest if rest and first in ("a", "an", "the") else [first, *rest])
