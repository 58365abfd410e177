"""The kinds of answer that a user's row can have, and whether a reply gives it."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple
from unicodedata import normalize

from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import (
    as_number,
    read_number,
    read_option,
    read_phrases,
    read_yes_no,
    words,
)
from volcano_ray.core.phrases import plural
from volcano_ray.methods.claims.vocabulary import singulars

LETTERS = ascii_uppercase[:8]
LONGEST_PHRASE = 5  # words; a longer answer can be put in too many ways
_TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_MARKS = {"y": "yes", "n": "no", "1": "yes", "0": "no"}  # only of a question that is closed
_CLOSED = re.compile(
    r"(?is)(?!.*\b(?:how|count|number)\b)(?:.*[,.:] )?"
    r"(?:is|are|was|were|do|does|did|can|could|has|have|will|would)\b"
)
_INLINE_OPTION = re.compile(r"(?:^|\s)\(?([A-H](?=[.:]\s|\))|[a-h](?=\)))[.):]\s*")
_QUANTITY = re.compile(r"[$€£¥]?(-?[\d,]*\.?\d+) ?(%|°?[^\W\d]+|°)?")
_SYMBOLS = ((r"(?<=\d)\.(?=\d)", "point"), (r"(?<=[\w+])\+", "plus"), (r"(?<=\w)#", "sharp"))
_UNSPACED = re.compile("([\u3040-\u30ff\u4e00-\u9fff])")  # scripts with no gaps between words
_IRREGULAR = {"man": "men", "woman": "women", "child": "children", "foot": "feet"}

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
                return (
                    None if said is None else any(_is_equal(a, said, reply) for a in self.accepted)
                )
            case "phrase" if self.is_repeated_by(reply):
                return True
            case "phrase":
                forms = {form: form for each in self.accepted for form in _forms(each)}
                found = read_phrases(_spaced(reply), forms)
                return None if found is None else bool(found)
            case "judged":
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
        if len(items := _items(listed)) < 2:
            raise InputError("the options must be a list, or have | between them")
        texts = zip(ascii_uppercase, items, strict=False)
        return {letter: re.sub(rf"^\(?{letter}[.):]\s+", "", text) for letter, text in texts}
    cells = {re.sub(r"(?i)^(option|choice).?", "", k).upper(): cell for k, cell in cells.items()}
    options = {k: str(cells[k]) for k in LETTERS if cells.get(k) not in (None, "")}
    return options if options.keys() >= {"A", "B"} else {}


def reference_of(answer: Any, question: str, options: Mapping[str, str]) -> Reference:
    if not (accepted := _items(answer)):
        raise InputError("the row has no `answer`")
    if options:
        return Reference("choice", [_letter(each, options) for each in accepted], options)
    inline = _inline_options(question)
    are_letters = all(re.fullmatch("[A-Za-z]", each) for each in accepted)
    if inline and (are_letters or all(read_option(each, inline) for each in accepted)):
        return Reference("choice", [_letter(each, inline) for each in accepted], inline)
    truths = _TRUTHS | _MARKS if _CLOSED.match(question) else _TRUTHS
    if all(_bare(each) in truths for each in accepted):
        return Reference("yes or no", [truths[_bare(each)] for each in accepted], {})
    if are_letters:  # as a phrase, "A" would be found in "a dog"
        return Reference(
            "choice", list(map(str.upper, accepted)), dict.fromkeys(ascii_uppercase, "")
        )
    if all(_quantity(each)[0] is not None for each in accepted):
        return Reference("number", accepted, {})
    is_short = any(len(each.split()) <= LONGEST_PHRASE for each in accepted)
    return Reference("phrase" if is_short else "judged", accepted, {})


def _items(cell: Any) -> list[str]:
    """A list, a list as JSON or as pandas saves one, or texts with | between them."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip()) if re.match(r"\s*\['", cell) else json.loads(cell)
    items = cell if isinstance(cell, list) else [] if cell is None else str(cell).split("|")
    # A workbook's dates and times come with their zeros.
    texts = (re.sub(r"(?<=-\d\d) 00:00:00$|(?<=^\d\d:\d\d):00$", "", str(each)) for each in items)
    return list(filter(None, map(str.strip, texts)))


def _quantity(text: str) -> tuple[Decimal | None, str]:
    """Its value and unit."""
    found = _QUANTITY.fullmatch(text)
    return (as_number(found[1]), found[2] or "") if found else (as_number(text), "")


def _is_equal(reference: str, said: Decimal, reply: str) -> bool:
    """A reply may leave the unit out, but not give another."""
    value, unit = _quantity(reference)
    if not unit:
        return value == said or ("%" in reply and value == said / 100)  # as a workbook stores it
    stem = "(%|per ?cent)" if unit == "%" else re.escape(unit.removesuffix("s"))
    has_unit = re.search(rf"(?i)(?<![a-z]){stem}(e?s)?(?![a-z])", reply)
    return value == said and bool(has_unit or as_number(_bare(reply)) is not None)


def _inline_options(question: str) -> dict[str, str]:
    _, *parts = _INLINE_OPTION.split(question)
    options = {
        letter.upper(): text.split("\n")[0].strip(" ,;?")
        for letter, text in zip(parts[::2], parts[1::2], strict=True)
    }
    return options if len(options) > 1 and LETTERS.startswith("".join(options)) else {}


def _letter(answer: str, options: Mapping[str, str]) -> str:
    if letter := read_option(answer, options):
        return letter
    raise InputError(f"the answer {answer!r:.60} is not the letter or the text of one option")


def _bare(text: str) -> str:
    return " ".join(normalize("NFC", text).casefold().split()).removesuffix(".")


def _spaced(text: str) -> str:
    """Text whose words keep the signs that tell them apart."""
    for pattern, name in _SYMBOLS:
        text = re.sub(pattern, name, text)
    return _UNSPACED.sub(r" \1 ", normalize("NFC", text))


def _forms(phrase: str) -> Iterator[str]:
    """Singular and plural, and without its article, which a reply may change."""
    parts = words(_spaced(phrase)) or [""]
    *start, last = parts[1:] if parts[1:] and parts[0] in ("a", "an", "the") else parts
    others = {one for one, many in _IRREGULAR.items() if many == last} | {
        _IRREGULAR.get(last, last)
    }
    if len(last) > 2:
        others |= {plural(last), *(each for each in singulars(last) if len(each) > 2)}
    return (" ".join([*start, each]) for each in sorted(others))
