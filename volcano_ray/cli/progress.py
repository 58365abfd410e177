"""A run's progress: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import math
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from rich import progress

from volcano_ray.cli.printing import announce, note, notes

if TYPE_CHECKING:
    from volcano_ray.batch.pool import Pool

_SECONDS_BETWEEN_LINES = 10
_WAITING = "waiting for a replica and its first answers"


class Progress:
    def __init__(self, *, names_mode: bool) -> None:
        self._names_mode = names_mode
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            console=notes,
            refresh_per_second=1,
            redirect_stdout=False,
            disable=not notes.is_terminal,
        )
        self._total, self._last_line = 0, -math.inf

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def start(self, location: str, pool: Pool, done: int, total: int) -> None:
        announce(pool.model, pool.method if self._names_mode else None)
        note(f"Run folder: {location}")
        if done:
            note(f"Resuming: {done:,} of {total:,} rows are already answered.")
        self._total = total
        self._task = self._bar.add_task(_WAITING, total=total, completed=done)
        if done < total:
            self._bar.start()

    def advance(self, done: int, per_second: float) -> None:
        left = timedelta(seconds=round((self._total - done) / per_second))
        pace = f"{per_second:.1f} questions/s, {left} left"
        self._bar.update(self._task, completed=done, description=pace)
        is_due = done == self._total or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES
        if self._bar.disable and is_due:
            note(f"{done}/{self._total} {pace}")
            self._last_line = time.monotonic()
