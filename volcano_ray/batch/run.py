"""A resumable run: from questions to a folder with every answer and a summary."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from volcano_ray.batch.blocks import Reader
from volcano_ray.batch.monitor import Bookkeeping, Totals
from volcano_ray.batch.pipeline import BadInput, stream_reports
from volcano_ray.batch.planning import Plan
from volcano_ray.batch.saving import Destination, Report
from volcano_ray.batch.single_process import answer_alone
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Outcome
from volcano_ray.core.settings import ModelSettings
from volcano_ray.data.chunks import Chunk, Source
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.runs import identity, resume
from volcano_ray.runs.answers import write_answers
from volcano_ray.runs.failures import Failures
from volcano_ray.runs.folder import CASES_FILE, REPORT_FILE, SCORES_FILE, SUMMARY_FORMAT, RunFolder
from volcano_ray.runs.migration import earlier_location, with_earlier_defaults
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.tasks import beside_the_driver
from volcano_ray.runtime.watcher import Watcher

type Scorer = Callable[[list[Outcome], RunFolder], dict[str, Any]]


@dataclass(frozen=True)
class Finished:
    summary: dict[str, Any]
    failures: Failures
    outcomes: list[Outcome]  # in input order, if the input was of one chunk


def run(
    task: str,
    source: Source,
    model: ModelSettings,
    method: MethodSettings,
    *,
    out: str | None,
    replicas: int | None,
    watcher: Watcher,
    head: Chunk | None = None,
    served: str | None = None,
    origin: Mapping[str, Any] | None = None,
    scorer: Scorer | None = None,
    before_answering: Callable[[], None] | None = None,
    keeps_judged: bool = False,
    keep_going: bool = False,
) -> Finished:
    """Answers the rows of `source` that have no answer yet, and writes the run's final files.

    `head` is the first chunk, if the caller has read it. `origin` goes into the summary.
    With `keeps_judged`, a whole run that has been judged since keeps its summary.
    """
    began, head = time.monotonic(), head or next(source.chunks())
    if out:
        method = with_earlier_defaults(method, RunFolder(identity.run_location(out, {})))
    plan = Plan(model, method, replicas, served)
    manifest = identity.describe(task, plan.model, plan.method, source, head)
    folder = RunFolder(folder_for(out, manifest, source, head))
    manifest["invocation"] = uuid.uuid4().hex[:12]
    with folder.locked():
        backlog = resume.reopen(folder, manifest, source, head)
        if backlog and manifest["dtypes"]:
            plan.keep_dtype(*manifest["dtypes"])
        names_mode = "mode" not in head.samples[0].overrides
        watcher.announce(folder.location, plan.model, plan.method if names_mode else None)
        total = max(head.total, backlog.index.rows + 1) if backlog.index.end else backlog.index.rows
        watcher.begin("questions", backlog.answered, total, is_rough=bool(backlog.index.end))
        totals = Totals(backlog.answered, watcher, keep_going=keep_going)
        if backlog:
            if before_answering:
                before_answering()
            _answer(folder, manifest, source, head, backlog, plan, total, totals)
        elif keeps_judged and (judged := _judged_summary(folder)):
            return Finished(judged | {"resumed": backlog.answered}, Failures(), [])
        writing = partial(write_answers, folder.location)
        tally = beside_the_driver(writing).result() if head.end else writing()
        summary: dict[str, Any] = {
            "format": SUMMARY_FORMAT,
            "task": task,
            "out": folder.location,
            **tally.summary(),
            "metrics": {},
            "groups": {},
            "official": None,
            "source": origin,
            "settings": manifest["settings"],
            "model_revision": plan.model.revision,
            "dtypes": manifest["dtypes"],
            **totals.summary(),
            "timings": {
                "total_seconds": time.monotonic() - began,
                "answering_seconds": totals.seconds,
                "run_seconds": backlog.seconds + totals.seconds,
            },
        }
        has_news = summary["samples"] - summary["failed"] > backlog.answered
        for stale in (SCORES_FILE, CASES_FILE, *[REPORT_FILE] * has_news):
            folder.remove(stale)
        folder.write_summary(summary)  # so that the run is whole even if its judge fails
        if scorer:
            summary |= scorer(tally.outcomes, folder)
            folder.write_summary(summary)
    return Finished(summary, tally.failures, tally.outcomes)


def folder_for(out: str | None, manifest: Mapping[str, Any], source: Source, head: Chunk) -> str:
    rows = "".join(head.digests) + (f" {source.extent()}" if head.end else "")
    location = identity.run_location(out, manifest, rows)
    return location if out else earlier_location(location, manifest, source, head)


def _answer(
    folder: RunFolder,
    manifest: dict[str, Any],
    source: Source,
    head: Chunk,
    backlog: resume.Backlog,
    plan: Plan,
    total: int,
    totals: Totals,
) -> None:
    reader = Reader(source, backlog, None if head.end else head)
    driver = socket.gethostname(), os.getpid()
    destination = Destination(folder.location, manifest["invocation"], backlog.seconds, driver)

    def reports() -> Iterator[Report]:
        if plan.may_do_without_ray and reader.whole:
            first, *more = islice(reader.blocks(plan.smallest_blocks), 2)
            if not more and (report := answer_alone(first, plan.model, plan.method, destination)):
                yield report
                return
        pool = plan.pool().sized_for(total - backlog.answered)
        totals.least_replicas = pool.least
        paths = SharedPaths.among(pool.model, (path for _, path in head.paths(source.roots)))
        yield from stream_reports(reader, pool, plan.method, paths, destination)

    books = Bookkeeping(folder, manifest, source if head.end else None)
    try:
        with closing(reports()) as arriving:  # type: ignore[type-var]
            for report in arriving:
                books.add(report)
                totals.add(report)
    except BadInput as error:
        books.finish()
        folder.write_manifest(manifest | {"input": {}})  # so that the unread rows may be mended
        raise InputError(
            f"{error}\nThe answers so far are saved. Mend that, and resume with --out "
            f"{folder.location}"
        ) from error
    books.finish()


def _judged_summary(folder: RunFolder) -> dict[str, Any] | None:
    summary = folder.summary() if folder.read("summary.json") else {}
    return summary if summary.get("judge") and not summary["failed"] else None
