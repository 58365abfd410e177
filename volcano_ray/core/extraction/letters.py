"""Reads which of several lettered options a reply picks."""

import re
from collections.abc import Iterator, Mapping

from volcano_ray.core.extraction.text import (
    BLINDNESS,
    CONCLUSION,
    CONTRAST,
    DOUBT,
    NEGATION,
    any_of,
    is_asserted,
    sentences,
    settled,
    since_correction,
    spoken,
    words,
)

_ONLY_A_LETTER = re.compile(
    r"\W*(?:(?:the |final |correct )*(?:answer|option)(?: is)?\W+)?([a-z])\W*", re.IGNORECASE
)
# "A" is also an article, so it counts only before punctuation or a word that no article precedes.
_LETTER = re.compile(
    r"[(\[]?(?<![\w'<{-])([B-HJ-Z](?![\w'-])|(?<=[Oo]ption )A\b|(?<=\()[a-h](?=\))"
    r"|A(?= ?(?:[^\w\s'-]|-\s|\n|$)"
    r"| (?:is|was|seems|because|since|as|and|or|would|fits|matches|describes|has|over)\b))[)\]]?"
)
# Marked text has <B> for a letter, and {B} for that option's words.
_MARK = r"[<{]([A-Z])[>}]"
_STATEMENTS = (
    r"(?<!each )(?<!every )\b(?:answer|choice|option)(?: to .*?| here)?"
    r"(?: is| would be| must be| should be|\W*:)"
    rf"(?: \w+ly| therefore)?\W*?(?:(?:option|choice|letter|an?|the)\W+?)*{_MARK}",
    r"\b(?:choose|pick|select|go with|going with|prefer|say|leaves)"
    rf"\W+?(?:(?:option|an?|the) )?{_MARK}",
    rf"{_MARK},? (?:is|seems)(?: to be)? (?:the )?(?:most |more )?"
    r"(?:answer|correct|right(?! of| side| next)|best|better|accurate|likely)",
)
_REJECTION = any_of(
    NEGATION.pattern,
    "wrong|incorrect|false|worse|less|unlikely|absent|missing|inaccurate|hallucinat\\w+|lacks?",
    "rul\\w+ out|eliminat\\w+|exclud\\w+|reject\\w*|than|instead of|unlike",
    "as opposed to|except|error|mistake",
)
_CLAUSE = re.compile(
    rf"{CONTRAST}|(?=\b(?:rather than|instead of|as opposed to|than|unlike)\b)|,(?= not| so)"
)
_NONE_FITS = any_of(
    r"(?:not (?:\w+ )?(?:among|in|one of|any of)|none of) (?:the|these) (?:\w+ )?"
    r"(?:options|choices|answers)",
    "not (?:an option|a choice|listed)|no (?:option|choice)",
)
# A bound or a term of a sum is not the result: "at least 2", "35 + 45 = 80".
_NOT_A_RESULT = re.compile(
    r"(?i)(?:\bat (?:least|most)|\d\W? ?[+/\u00d7]) ?\{[A-Z]\}"
    r"|\{[A-Z]\}(?= or (?:more|fewer)|\W? ?[-+/\u00d7] ?\d)"
)
_REVIEW = any_of(
    r"(?:each|every) (?:\w+ ){0,2}(?:option|choice|one)|one by one|in turn|go(?:ing)? through",
    r"(?:options|choices)(?=:|\.)",
)


def read_letter(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter that the reply picks, by naming it or by repeating one option."""
    return _read(reply, options, r"<([A-Z])>")


def read_option(reply: str, options: Mapping[str, str]) -> str | None:
    """Also takes sentences that speak for just one option, in its words."""
    return _read(reply, options, _MARK)


def _read(reply: str, options: Mapping[str, str], mark: str) -> str | None:
    text = spoken(reply)
    if (only := _ONLY_A_LETTER.fullmatch(text)) and only[1].upper() in options:
        return only[1].upper()
    said = words(re.sub(r"(?i)^answer:", "", text))
    repeated = [letter for letter, option in options.items() if words(spoken(option)) == said]
    if said and repeated:
        return repeated[0] if len(repeated) == 1 else None
    marked = _marked(text, options)
    if BLINDNESS.search(marked):
        return None
    lines = since_correction(sentences(marked))
    if stated := [(line, letter) for line in lines for letter in _stated(line)]:
        return settled(stated) or None
    if letter := next(_opening(lines), None):
        return letter
    if _is_unfinished(lines, options) or any(map(_NONE_FITS.search, lines)):
        return None
    return _only_one_upheld([_NOT_A_RESULT.sub("~", line) for line in lines], mark)


def _marked(text: str, options: Mapping[str, str]) -> str:
    text = re.sub(r"[<>{}]", " ", text)
    names = {letter: words(spoken(option)) for letter, option in options.items()}
    # Longest first, and before the letters: "Solution B" holds a letter that is not a choice.
    for letter, name in sorted(names.items(), key=lambda each: -len(" ".join(each[1]))):
        core = name[1:] if len(name) > 1 and name[0] in ("a", "an", "the") else name
        if core and not re.fullmatch("[a-z]", " ".join(core)):
            phrase = r"[^\w\n]+".join(core)
            is_shared = list(names.values()).count(name) > 1
            pattern = rf"(?i)(?<![\w{{])(?:(?:an?|the) )?{phrase}(?:e?s)?(?![\w}}])"
            text = re.sub(pattern, "~" if is_shared else f"{{{letter}}}", text)
    text = _LETTER.sub(lambda f: f"<{f[1].upper()}>" if f[1].upper() in options else f[0], text)
    text = re.sub(r"<([A-Z])>[ .:,(-]*\{\1\}\)?", r"<\1>", text)
    text = re.sub(r"\{([A-Z])\}[ ,(]*(?:option )?<\1>\)?", r"<\1>", text)
    return re.sub(r"(?m)(^\W*<[A-Z]>)[.:](?= \S)|(<[A-Z]>)\.(?= \{[A-Z]\}\W*$)", r"\1\2", text)


def _is_alone(after: str) -> bool:
    """Not "B or C", nor a letter followed by another option's words."""
    return not re.match(
        r"(?:[ ,/&]|\b(?:or|and|maybe|possibly|option)\b)*[<{][A-Z][>}](?! is)", after
    )


def _stated(line: str) -> Iterator[str]:
    """An empty letter stands for a statement that names several."""
    found = (each for pattern in _STATEMENTS for each in re.finditer(pattern, line, re.IGNORECASE))
    for each in sorted(found, key=lambda each: each.start()):
        lead = re.split(CONTRAST, line[: each.start()])[-1] + each[0]
        after = line[each.end() :]
        if is_asserted(lead) and not NEGATION.search(lead.split(",")[-1]) and "?" not in after:
            is_paired = re.search(r"[>}],? (?:and|or) (?:option )?$", line[: each.start(1) - 1])
            if not re.match(r" (?:is )?(?:not|wrong|incorrect)", after):
                yield each[1] if _is_alone(after) and not is_paired else ""


def _opening(lines: list[str]) -> Iterator[str]:
    """A letter at the start is the pick, unless it starts a review of the options."""
    heads = [re.match(r"(?i)\W*?(?:option |choice )?<([A-Z])>(.*)", line) for line in lines]
    if not heads or not heads[0] or any(CONCLUSION.search(line) for line in lines[1:]):
        return
    letter, rest = heads[0].groups()
    is_review = any(head and head[1] != letter for head in heads[1:])
    if is_review and (words(rest) or (heads[1] and not _REJECTION.search(lines[1]))):
        return
    remark = _CLAUSE.split(rest)[0] or rest
    is_alone = _is_alone(rest) and set(re.findall("<([A-Z])>", remark)) <= {letter}
    if is_alone and is_asserted(remark) and not _REJECTION.search(remark):
        yield letter


def _is_unfinished(lines: list[str], options: Mapping[str, str]) -> bool:
    """An option that came up before the reasoning broke off was only being weighed."""
    if any(CONCLUSION.search(line) and re.search(_MARK, line) for line in lines):
        return False
    text = "\n".join(lines)
    is_review = _REVIEW.search(text) and re.search(r"<[A-Z]>\W+\w", text)
    if is_review or re.search(r"(?im)^\W*(?:option )?<[A-Z]>[^\w\n]+\w", text):
        return set(re.findall(_MARK, text)) != set(options)
    return len(lines) > 1 and not lines[-1].endswith((".", "!")) and not re.search(_MARK, lines[-1])


def _only_one_upheld(lines: list[str], mark: str) -> str | None:
    upheld, rejected = [], set()
    for line in lines:
        for clause in _CLAUSE.split(re.sub(r"([>}]) ?[:-]", r"\1", line)):
            if DOUBT.search(clause) or (not is_asserted(clause) and re.search(_MARK, clause)):
                upheld.append((line, ""))
            elif _REJECTION.search(clause):
                rejected |= set(re.findall(_MARK, clause))
            else:
                upheld += [(line, letter) for letter in re.findall(mark, clause)]
    letter = settled(upheld)
    return letter if letter and letter not in rejected else None
