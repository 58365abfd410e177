"""A resumable run: from questions to a folder with every answer and a summary."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from volcano_ray.batch.pipeline import stream_reports
from volcano_ray.batch.pool import plan_pool, served_pool
from volcano_ray.batch.watcher import Watcher
from volcano_ray.batch.worker import Report
from volcano_ray.inputs.questions import Questions
from volcano_ray.runs import identity
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runtime.cluster import connect
from volcano_ray.sample import Outcome
from volcano_ray.scoring import CASES_FILE, REPORT_FILE, SCORES_FILE, SUMMARY_FORMAT
from volcano_ray.settings import MethodSettings, ModelSettings

Scorer = Callable[[list[Outcome], RunFolder], dict[str, Any]]


@dataclass(frozen=True)
class Finished:
    outcomes: list[Outcome]  # in input order
    summary: dict[str, Any]


def run(
    task: str,
    questions: Questions,
    model: ModelSettings,
    method: MethodSettings,
    *,
    out: str | None,
    replicas: int | None,
    watcher: Watcher,
    served: str | None = None,
    source: Mapping[str, Any] | None = None,
    scorer: Scorer | None = None,
    before_answering: Callable[[], None] | None = None,
    keeps_judged: bool = False,
) -> Finished:
    """With `keeps_judged`, a whole run that has been judged since keeps its summary."""
    began = time.monotonic()
    connect(served)
    pool = served_pool(served, method) if served else plan_pool(model, method, replicas)
    manifest = identity.describe(task, pool, questions)
    folder = RunFolder(identity.run_location(out, manifest))
    samples = questions.samples
    with folder.locked():
        done, earlier_seconds = identity.reopen(folder, manifest, questions)
        resumed = len(done)
        watcher.announce(folder.location, pool.model, pool.method)
        watcher.begin("questions", resumed, len(samples))
        pending = {row: sample for row, sample in enumerate(samples) if row not in done}
        if pending and before_answering:
            before_answering()
        seconds = 0.0
        latest: dict[str, Report] = {}
        for reports in stream_reports(pending, questions, pool) if pending else ():
            fresh = {row: each for report in reports for row, each in report.outcomes.items()}
            done |= fresh
            latest |= {r.replica: r for r in sorted([*latest.values(), *reports], key=_busy)}
            seconds = max(map(_busy, latest.values()))
            folder.write_part(samples, fresh, earlier_seconds + seconds)
            _record_dtype(folder, manifest, reports[0])
            watcher.advance(len(done), (len(done) - resumed) / seconds)
        outcomes = [done[row] for row in range(len(samples))]
        if keeps_judged and not pending and (judged := _judged_summary(folder)):
            return Finished(outcomes, judged | {"resumed": resumed})
        folder.write_answers(samples, outcomes)
        counters: Counter[str] = Counter()
        for report in latest.values():
            counters.update(report.counters)
        summary = {
            "format": SUMMARY_FORMAT,
            "task": task,
            "out": folder.location,
            **_tally(outcomes),
            "metrics": {},
            "groups": {},
            "official": None,
            "source": source,
            "settings": manifest["settings"],
            "model_revision": pool.model.revision,
            "dtypes": manifest["dtypes"],
            "resumed": resumed,
            "replicas": len(latest),
            "counters": dict(counters),
            "timings": {
                "total_seconds": time.monotonic() - began,
                "answering_seconds": seconds,
                "run_seconds": earlier_seconds + seconds,
            },
        }
        for stale in (SCORES_FILE, CASES_FILE, REPORT_FILE):
            folder.remove(stale)
        folder.write_summary(summary)  # so that the run is whole even if its judge fails
        if scorer:
            summary |= scorer(outcomes, folder)
            folder.write_summary(summary)
    return Finished(outcomes, summary)


def _judged_summary(folder: RunFolder) -> dict[str, Any] | None:
    summary = folder.summary() if folder.read("summary.json") else {}
    return summary if summary.get("judge") and not summary["failed"] else None


def _record_dtype(folder: RunFolder, manifest: dict[str, Any], report: Report) -> None:
    if not report.settings.endpoint and report.settings.dtype not in manifest["dtypes"]:
        manifest["dtypes"].append(report.settings.dtype)
        folder.write_manifest(manifest)


def _busy(report: Report) -> float:
    return report.busy_seconds


def _tally(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    traces = [outcome.trace for outcome in outcomes if outcome.trace]
    usage: Counter[str] = Counter()
    for trace in traces:
        usage.update(trace["usage"])
    tally = {
        "samples": len(outcomes),
        "failed": len(outcomes) - len(traces),
        "truncated": sum(bool(trace["truncated"]) for trace in traces),
        "usage": dict(usage),
    }
    if loops := [trace for trace in traces if "rounds" in trace]:
        accepted = sum(any(r["decision"] == "accepted" for r in t["rounds"]) for t in loops)
        tally["loop"] = {"revised": accepted, "stops": dict(Counter(t["stop"] for t in loops))}
    return tally
