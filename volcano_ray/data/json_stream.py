"""JSON values one at a time, so that a large array is never in memory whole.

The standard decoder does the parsing. This feeds it, and keeps line numbers for messages.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_GAP = re.compile(r"[\s\ufeff]*")
_READ = 2**20  # characters


class JsonStream:
    def __init__(self, file: TextIO) -> None:
        self._file, self._decoder = file, json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each value at the top, or each item of an array there, with its place."""
        while self._peek():
            if not self._skips("["):
                yield f"line {self._line}", self._value()
                continue
            number = 0
            while not self._skips("]"):
                if number and not self._skips(","):
                    raise ValueError(f"line {self._line}: expected , or ] after item {number}")
                number += 1
                yield f"item {number}", self._value()

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A fault with a whole line after it is not for want of more text.
                if self._text.find("\n", error.pos + 1) >= 0 or not self._read_more():
                    line = self._line + error.doc.count("\n", self._at, error.pos)
                    raise ValueError(f"line {line} column {error.colno}: {error.msg}") from error
            else:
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
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
