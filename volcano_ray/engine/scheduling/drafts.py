"""Speculative decoding by prompt lookup: guesses a greedy sequence's next tokens from its text.

Critiques and revisions copy much of their prompt. A wrong guess costs a row and changes nothing.
"""

from itertools import takewhile

_MATCHED = 3  # a guess continues the last place where this many tokens were the same
_LONGEST = 12


class Drafter:
    def __init__(self) -> None:
        self._continuations: dict[tuple[int, ...], int] = {}
        self._indexed = _MATCHED
        self._length = 2

    def guess(self, keys: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(keys)):
            if keys[end] >= 0:  # not an image's position
                self._continuations[tuple(keys[end - _MATCHED : end])] = end
        self._indexed = max(self._indexed, len(keys))
        start = self._continuations.get(tuple(keys[-_MATCHED:]), len(keys))
        return list(takewhile(lambda key: key >= 0, keys[start : start + min(most, self._length)]))

    def learn(self, guessed: int, right: int) -> None:
        """Guesses grow while they hold, and start again when one fails."""
        self._length = min(2 * self._length, _LONGEST) if right == guessed else 2
