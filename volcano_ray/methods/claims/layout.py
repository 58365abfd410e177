"""Keeps paragraphs and Markdown lists in order when sentences go or come."""

from __future__ import annotations

import re

GONE = "\ufdd0"  # stands where a sentence was; Unicode keeps it for such private use

_ITEM = re.compile(r"([ \t]*)(?:(\d+)[.)]|[-*+•])[ \t]")
_EMPTIED = re.compile(rf"[ \t]*(?:(?:[-*+•>]|#+|\d+[.)])[ \t]+)*(?:{GONE}\s*)+")
_FULL_STOP = re.compile(r"(?<!\d)[.!?][\"”)*]*(?=\s|$)")


def closed_up(text: str) -> str:
    """Removes each `GONE`, and the lines, headings and item numbers that it leaves idle."""
    lines = text.split("\n")
    gone = [bool(_EMPTIED.fullmatch(line)) for line in lines]
    for at in reversed(range(len(lines))):
        under = _under(lines, at)
        if under and all(gone[each] for each in under):
            lines[at] = re.sub(r"(?:(?<=[.!?] )|^)(?:(?![.!?] ).)*$", GONE, lines[at], count=1)
            gone[at] = bool(_EMPTIED.fullmatch(lines[at]))

    kept: list[str] = []
    dropped: dict[str, int] = {}  # items so far of the numbered list at each indent
    follows_gap = False
    for line, is_gone in zip(lines, gone, strict=True):
        if (item := _ITEM.match(line)) and item[2]:
            indent, number = item[1], int(item[2])
            earlier = dropped.get(indent, 0) if number > 1 else 0
            dropped[indent] = earlier + is_gone
            line = f"{indent}{max(number - earlier, 0)}{line[item.end(2) :]}"
        if is_gone or (follows_gap and not line.strip() and not (kept and kept[-1].strip())):
            follows_gap = True
        else:
            kept.append(re.sub(rf"(?:[ \t]*{GONE})+(?=\s*$)|{GONE}[ \t]*", "", line))
            follows_gap = False
    return "\n".join(kept).rstrip()


def with_sentence(text: str, sentence: str) -> str:
    """Adds it to the last whole paragraph. An answer that was cut off keeps its end last."""
    lines = text.split("\n")
    prose = [at for at, line in enumerate(lines) if re.match(r"[^\W\d]", line)]
    if "```" not in text:
        for at in reversed(prose):
            stops = [stop.end() for stop in _FULL_STOP.finditer(lines[at])]
            if stops and (stops[-1] == len(lines[at].rstrip()) or at == prose[0]):
                lines[at] = f"{lines[at][: stops[-1]]} {sentence}{lines[at][stops[-1] :]}"
                return "\n".join(lines)
    if len(lines) == 1 and prose:  # a caption with no full stop
        return f"{text}. {sentence}"
    return f"{text}\n\n{sentence}".lstrip()


def _under(lines: list[str], at: int) -> list[int]:
    """The lines that a heading, or a line that ends with a colon, introduces."""
    is_heading, item = lines[at].startswith("#"), _ITEM.match(lines[at])
    if not (is_heading or lines[at].rstrip("* ").endswith(":")):
        return []
    under = []
    for index in range(at + 1, len(lines)):
        if lines[index].strip():
            inner = _ITEM.match(lines[index])
            is_inner = inner and (not item or len(inner[1]) > len(item[1]))
            if lines[index].startswith("#") or not (is_heading or is_inner):
                break
            under.append(index)
    return under
