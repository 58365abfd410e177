"""The driver's side of a run: it takes the replicas' reports, and carries no rows."""

import logging
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from volcano_ray.batch.saving import Report
from volcano_ray.core.errors import VolcanoError
from volcano_ray.data.chunks import Source
from volcano_ray.runs.failures import Failures
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runs.parts import merge_parts
from volcano_ray.runtime.tasks import beside_the_driver
from volcano_ray.runtime.watcher import Watcher

_HOPELESS_ROWS = 300


class Totals:
    """Adds up the replicas' reports, for the progress bar and the summary."""

    def __init__(self, resumed: int, watcher: Watcher, *, keep_going: bool) -> None:
        self.resumed, self._watcher = resumed, watcher
        self.least_replicas = 0
        self._rows: Counter[str] = Counter()  # by replica
        self._latest: dict[str, Report] = {}  # by process
        self._failures = Failures()
        self._outlook = None if keep_going else _Outlook()

    @property
    def seconds(self) -> float:
        return max((report.busy_seconds for report in self._latest.values()), default=0.0)

    def add(self, report: Report) -> None:
        for warning in report.warnings:
            logging.getLogger(__name__).warning(warning)
        self._rows[report.replica] += report.rows
        self._failures.add(report.errors)
        earlier = self._latest.get(report.process, report)
        self._latest[report.process] = max(report, earlier, key=lambda each: each.busy_seconds)
        rows, failed, total = self._rows.total(), self._failures.count, report.label.total
        remark = f"{failed:,} failed" if failed else ""
        self._watcher.advance(self.resumed + rows, rows / self.seconds, remark, total)
        if self._outlook and self._outlook.is_hopeless(report) and self.resumed + rows < total:
            ((count, example),) = self._failures.commonest(1)
            raise VolcanoError(
                f"the first {failed:,} rows tried all failed, {count:,} of them like this: "
                f"{example}\n"
                "Mend that and run the same command again, or go on regardless with --keep-going."
            )

    def summary(self) -> dict[str, Any]:
        counters: Counter[str] = Counter()
        for report in self._latest.values():
            counters.update(report.counters)
        idle = [0] * (self.least_replicas - len(self._rows))
        return {
            "resumed": self.resumed,
            "replicas": len(self._rows),
            "rows_by_replica": sorted([*self._rows.values(), *idle], reverse=True),
            "counters": dict(counters),
        }


class _Outlook:
    """Detects a run whose first rows all fail.

    Goes by the order in which blocks were sent, since failures come back soonest.
    """

    def __init__(self) -> None:
        self._has_hope, self._next, self._failed = False, 0, 0
        self._early: dict[int, int] = {}

    def is_hopeless(self, report: Report) -> bool:
        self._has_hope |= len(report.errors) < report.rows
        if self._has_hope or report.label.is_retry:
            return False
        self._early[report.label.number] = report.rows
        while self._next in self._early:
            self._failed += self._early.pop(self._next)
            self._next += 1
        return self._failed >= _HOPELESS_ROWS


class Bookkeeping:
    """Keeps the run folder in step with the reports.

    For a `large` input, of several chunks, it also merges their parts and takes the input's digest.
    """

    def __init__(
        self, folder: RunFolder, manifest: dict[str, Any], large: Source | None = None
    ) -> None:
        self._folder, self._manifest, self._large = folder, manifest, large
        self._reported: Counter[tuple[int, bool]] = Counter()
        self._merging: Future[None] | None = None
        self._hashing: threading.Thread | None = None
        self._digest: str | None = None

    def add(self, report: Report) -> None:
        dtype, recorded = report.settings.dtype, self._manifest["dtypes"]
        if not report.settings.endpoint and dtype not in recorded:
            if recorded:  # only a `serve` has replicas that choose for themselves
                raise VolcanoError(
                    f"a replica answered in {dtype}, and this run is in {recorded[0]}. "
                    f"Start `serve` with --dtype {recorded[0]}, and run the same command again."
                )
            recorded.append(dtype)
            self._folder.write_manifest(self._manifest)
        if report.unsaved:
            name, content = report.unsaved
            self._folder.write(name, [content])
        if not self._large:
            return
        label, known = report.label, self._manifest["input"]
        self._reported[label.chunk, label.is_retry] += 1
        if self._reported[label.chunk, label.is_retry] == label.siblings:
            self.finish()
            self._merging = beside_the_driver(
                partial(merge_parts, self._folder.location, label.chunk)
            )
        if not known.get("digest") and not self._hashing:  # only now: start-up needs the cores
            self._hashing = threading.Thread(target=self._hash, args=[self._large], daemon=True)
            self._hashing.start()
        elif self._digest and not known.get("digest"):
            known["digest"] = self._digest
            self._folder.write_manifest(self._manifest)

    def finish(self) -> None:
        """Waits for the merge that it has begun."""
        if self._merging:
            self._merging.result()

    def _hash(self, source: Source) -> None:
        with suppress(OSError, VolcanoError):  # without it, rows are compared one by one
            self._digest = source.digest()
