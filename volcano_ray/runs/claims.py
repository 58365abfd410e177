"""What a summary says of the claims that `verify` and `check` judged."""

from collections import Counter
from typing import Any

from volcano_ray.core.trace import Checks

_COMMONEST = 20
_MOST_KEPT = 100_000  # distinct texts; beyond it the rarer half are forgotten


class ClaimTally:
    def __init__(self) -> None:
        self.rows = self._unchecked = self._flagged = 0
        self._texts: Counter[str] = Counter()

    def add(self, checks: Checks) -> None:
        unsupported = {c["text"].lower(): 1 for c in checks["claims"] if not c["supported"]}
        self.rows += 1
        self._unchecked += bool(checks["unchecked"]) and not checks["claims"]
        self._flagged += bool(unsupported)
        self._texts.update(unsupported)
        if len(self._texts) > _MOST_KEPT:
            self._texts = Counter(dict(self._texts.most_common(_MOST_KEPT // 2)))

    def summary(self) -> dict[str, Any]:
        checked = self.rows - self._unchecked
        return {
            "checked": checked,
            "unchecked": self._unchecked,
            "with_unsupported": self._flagged,
            "unsupported_share": self._flagged / checked if checked else None,
            "commonest": dict(self._texts.most_common(_COMMONEST)),
        }
