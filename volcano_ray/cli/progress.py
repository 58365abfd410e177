"""Progress: a bar on a terminal, and a line now and then in a log."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import progress

from volcano_ray.cli import printing
from volcano_ray.cli.printing import note, notes
from volcano_ray.core.errors import VolcanoError
from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def watching(*, resumes: bool = True) -> Iterator[Progress]:
    """Shows progress while a long command runs, and turns Ctrl-C into advice."""
    printing.reserve_output()
    watcher = Progress()
    try:
        yield watcher
    except KeyboardInterrupt:
        advice = " Run the same command again to resume." if resumes else ""
        raise VolcanoError(f"interrupted.{advice}") from None
    finally:
        watcher.close()


class Progress:
    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            console=notes,
            refresh_per_second=1,
            redirect_stdout=False,
            disable=not notes.is_terminal,
        )

    def announce(
        self, location: str, model: ModelSettings | None, method: MethodSettings | None = None
    ) -> None:
        if model:
            printing.announce(model, method)
        note(f"Run folder: {location}")

    def begin(self, units: str, done: int, total: int, *, is_rough: bool = False) -> None:
        if done:
            note(f"Resuming: {done:,} of {'about ' * is_rough}{total:,} {units} are already done.")
        self._units, self._first, self._total = units, done, total
        self._began, self._last_line = time.monotonic(), -math.inf
        self._task = self._bar.add_task(f"{units}: starting", total=total, completed=done)
        if done < total and not self._bar.disable:
            self._bar.start()

    def advance(
        self, done: int, per_second: float | None = None, remark: str = "", total: int | None = None
    ) -> None:
        self._total = max(total or self._total, done)
        per_second = per_second or max(done - self._first, 1) / (time.monotonic() - self._began)
        left = timedelta(seconds=round((self._total - done) / per_second))
        speed = f"{per_second:.{1 if per_second >= 1 else 3}f} {self._units}/s"
        pace = ", ".join(filter(None, [speed, f"{left} left", remark]))
        self._bar.update(self._task, completed=done, total=self._total, description=pace)
        is_due = done == self._total or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES
        if self._bar.disable and is_due:
            note(f"{done}/{self._total} {pace}")
            self._last_line = time.monotonic()

    def account(self, tally: Mapping[str, Any]) -> None:
        for reason, count in tally["dropped"].items():
            note(f"Dropped {count:,} of {tally['samples']:,}: {reason}. See dropped.jsonl.")
        if tally.get("shortened"):
            note(f"Cut {tally['shortened']:,} at --max-length. See dropped.jsonl.")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
