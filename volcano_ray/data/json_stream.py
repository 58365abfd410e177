"""JSON values one at a time, so that a large array is never in memory whole.

The standard decoder does the parsing. This feeds it, and keeps line numbers for messages.
ijson gives neither those nor a position to resume from, and refuses the NaN that Python writes.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

_GAP = re.compile(r"[\s\ufeff]*")
_READ = 2**16  # characters
_DEEPEST = 100  # far less than would overflow the stack of whoever walks or pickles a row
_LONGEST_PROBED = 2**22  # a longer value is a whole data set, of which only known fields are read


class JsonStream:
    def __init__(self, file: TextIO, start: Sequence[int] = ()) -> None:
        """`start` is the mark of a value that an earlier reading of the same text gave."""
        self._file, self._decoder = file, json.JSONDecoder()
        self._passed, self._line, self._item = start or (0, 1, 0)  # no item outside an array
        self._text, self._at = "", 0
        for at in range(0, self._passed, _READ):
            file.read(min(_READ, self._passed - at))

    def items(self) -> Iterator[tuple[tuple[int, ...], str, Any]]:
        """Each value at the top, or each item of an array there, with its mark and place."""
        while self._peek() or self._item:
            if not self._item and self._text[self._at] == "[":
                self._at += 1
                self._item = 0 if self._skips("]") else 1
                continue
            place = f"item {self._item}" if self._item else f"line {self._line}"
            yield (self._passed + self._at, self._line, self._item), place, self._value()
            if self._item and self._skips(","):
                self._item += 1
            elif self._item and self._skips("]"):
                self._item = 0
            elif self._item:
                raise ValueError(f"line {self._line}: expected , or ] after item {self._item}")

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A fault with a whole line after it is not for want of more text.
                if self._text.find("\n", error.pos + 1) >= 0 or not self._read_more():
                    line = self._line + error.doc.count("\n", self._at, error.pos)
                    raise ValueError(f"line {line} column {error.colno}: {error.msg}") from error
            else:
                if 2 * _DEEPEST < end - self._at < _LONGEST_PROBED and _is_too_deep(value):
                    raise ValueError(f"line {self._line} is nested too deeply")
                self._move_to(end)
                return value

    def _skips(self, sign: str) -> bool:
        if found := self._peek() == sign:
            self._at += 1
        return found

    def _peek(self) -> str:
        while (gap := _GAP.match(self._text, self._at)) is not None:
            self._move_to(gap.end())
            if self._at < len(self._text) or not self._read_more():
                break
        return self._text[self._at : self._at + 1]

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Four times what is waiting, so that a large value is tried only a few times."""
        if more := self._file.read(max(_READ, 4 * (len(self._text) - self._at))):
            self._passed += self._at
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(_DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, list | dict)]):
            return False
    return True
