"""Rows' errors, counted by their cause."""

import re
from collections import Counter
from collections.abc import Iterable

_PARTICULARS = re.compile(r"(\w+:/)?/[^:]*|\d[\d,.]*")  # paths, URLs and numbers
_MOST_CAUSES = 1000


class Failures:
    def __init__(self) -> None:
        self.count = 0
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, errors: Iterable[str]) -> None:
        for error in errors:
            self.count += 1
            cause = _PARTICULARS.sub("", error)
            if cause in self._causes or len(self._causes) < _MOST_CAUSES:
                self._causes[cause] += 1
                self._examples.setdefault(cause, error)

    def commonest(self, most: int) -> list[tuple[int, str]]:
        """How many rows had each cause, and one row's error."""
        return [(count, self._examples[cause]) for cause, count in self._causes.most_common(most)]
