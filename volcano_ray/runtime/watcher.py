"""What long work tells whoever shows its progress."""

from collections.abc import Mapping
from typing import Any, Protocol

from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings


class Watcher(Protocol):
    def announce(
        self, location: str, model: ModelSettings | None, method: MethodSettings | None = None
    ) -> None: ...

    def begin(self, units: str, done: int, total: int, *, is_rough: bool = False) -> None:
        """A new stretch of work, of which `done` units were finished before."""

    def advance(
        self, done: int, per_second: float | None = None, remark: str = "", total: int | None = None
    ) -> None:
        """Reports the units done so far. `total` is a better estimate than the last."""

    def account(self, tally: Mapping[str, Any]) -> None:
        """What was dropped, and why."""
