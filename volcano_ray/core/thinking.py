"""Parts a thinking model's `<think>` text from its answer."""

from __future__ import annotations

from dataclasses import replace

from volcano_ray.core.chat import Token

OPEN, CLOSE = "<think>", "</think>"


def split(text: str) -> tuple[str, str]:
    """The thinking and the answer. One that was cut off while it thought has no answer."""
    if not (text := text.lstrip()).startswith(OPEN):
        return "", text
    thought, _, answer = text.removeprefix(OPEN).partition(CLOSE)
    return thought.strip(), answer.lstrip()


class AnswerFilter:
    """Takes a completion's tokens in order, and gives those of its answer."""

    def __init__(self, opening: str) -> None:
        self._text, self._is_answering = opening, False
        self._held: list[Token] = []  # while they may be the start of the tag

    def __call__(self, token: Token) -> list[Token]:
        self._text = "" if self._is_answering else (self._text + token.text).lstrip()
        if not self._text:
            return [token]
        if self._text.startswith(OPEN):
            _, closed, rest = self._text.partition(CLOSE)
            self._is_answering = bool(closed)
            return [replace(token, text=rest)] if rest else []
        self._held.append(token)
        self._is_answering = not OPEN.startswith(self._text)
        return self._held if self._is_answering else []
