"""The runs' answers side by side, and what became of each against its baseline."""

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from volcano_ray.core.trace import Checks, by_kind, checks_in, loop_in
from volcano_ray.eval.scoring.cuts import was_cut
from volcano_ray.eval.scoring.statistics import turn
from volcano_ray.report.source import SavedRun, sample_id

MOST_ROWS, SAMPLED_ROWS = 20_000, 2_000  # a longer run's page has a sample
SUPPORT_STEPS = 100
_REFERENCES = ("label", "gt_answer", "reference", "input_answer")

type Row = Mapping[str, Any]
type Key = tuple[str, ...]


@dataclass
class Column:
    """One run's answers, or those of one of its variants. Its counts are of all its rows."""

    name: str
    run: SavedRun
    variant: str | None
    counts: Counter[str] = field(default_factory=Counter)
    usage: Counter[str] = field(default_factory=Counter)
    rounds: Counter[int] = field(default_factory=Counter)
    # By steps of support: each claim, and each text by its least supported one.
    claims: list[int] = field(default_factory=lambda: [0] * (SUPPORT_STEPS + 1))
    texts: list[int] = field(default_factory=lambda: [0] * (SUPPORT_STEPS + 1))
    marks: dict[Key, Row] = field(default_factory=dict)  # of each unit that is scored
    flags: dict[Key, set[str]] = field(default_factory=lambda: defaultdict(set))  # the same

    @property
    def scores(self) -> Row:
        summary = self.run.summary
        return summary.get("variants", {}).get(self.variant) or summary

    def add(self, row: Row, mark: Row) -> list[str]:
        """Counts a row, and gives what is amiss with it."""
        trace = row["trace"] or {}
        amiss = {
            "failed": row["error"] is not None,
            "unreadable": mark.get("unreadable"),
            "cut": trace.get("truncated") and was_cut(row["answer"], trace),
        }
        flags = [name for name, is_so in amiss.items() if is_so]
        self.counts["rows"] += 1
        if not mark:
            self.counts.update(["questions", *flags])
        for name, amount in trace.get("usage", {}).items():
            self.usage[name] += amount
        if loop := loop_in(trace):
            self.rounds[len(loop["rounds"])] += 1
        if checks := checks_in(trace):
            self._add_claims(checks)
        return flags

    def _add_claims(self, checks: Checks) -> None:
        supports = (min(max(claim["support"], 0), 1) for claim in checks["claims"])
        steps = [int(round(support * SUPPORT_STEPS, 6)) for support in supports]
        for step in steps:
            self.claims[step] += 1
        if steps or not checks["unchecked"]:
            self.texts[min(steps, default=SUPPORT_STEPS)] += 1


class Cases:
    """A case is a unit of scoring: usually one row, and in MMBench all rotations of a question."""

    def __init__(self, runs: Sequence[SavedRun]) -> None:
        self.columns: list[Column] = []
        self.by_key: dict[Key, dict[str, Any]] = {}
        longest = max(run.summary["samples"] for run in runs)
        self.share = 1.0 if longest <= MOST_ROWS else SAMPLED_ROWS / longest
        for run, name in zip(runs, names_of(runs), strict=True):
            self._read(run, name, is_alone=len(runs) == 1)
        for number, column in enumerate(self.columns):
            self._settle(number, column)

    def baseline_of(self, column: Column, key: Key) -> bool | None:
        """Whether a unit was right in the first column or, if there is no other, initially."""
        if len(self.columns) == 1:
            each = rights(column.marks[key])
            return each[0] if len(each) > 1 else None
        first = self.columns[0]
        return rights(first.marks[key])[-1] if column is not first and key in first.marks else None

    def _read(self, run: SavedRun, name: str, *, is_alone: bool) -> None:
        numbers: dict[str | None, int] = {}
        has_variants = run.summary["task"] not in ("run", "check")
        for row in (row for batch in run.answer_batches() for row in batch):
            variant = row.get("variant") if has_variants else None
            if variant not in numbers:
                numbers[variant], short = len(self.columns), (variant or "").removeprefix("mode=")
                called = short if is_alone and short else ", ".join(filter(None, (name, short)))
                self.columns.append(Column(called, run, variant))
            column, mark = self.columns[numbers[variant]], run.mark_of(row)
            flags, id = column.add(row, mark), sample_id(row) if has_variants else str(row["id"])
            unit = mark.get("unit", id)
            # By its id alone, so that every run gives the same sample.
            is_shown = zlib.crc32(ascii(unit).encode()) < self.share * 2**32
            if not (mark or is_shown):
                continue
            key = (unit, str(row.get("image")), str(row.get("question")))
            if mark:
                column.marks[key] = mark
                column.flags[key].update(flags)
            if is_shown:
                case = self.by_key.setdefault(key, {"id": unit, "rows": {}, "states": {}})
                case["groups"] = case.get("groups") or mark.get("groups", [])
                shown = case["rows"].setdefault(id, _shown(id, row))
                shown["answers"][numbers[variant]] = _answer(row, mark) | {"flags": flags}

    def _settle(self, number: int, column: Column) -> None:
        for key, mark in column.marks.items():
            # What the headline scores leave out is neither fixed nor broken.
            before = self.baseline_of(column, key) if mark.get("headline", True) else None
            state = turn(before, rights(mark)[-1]) or "unscored"
            column.counts.update(["questions", state, *column.flags[key]])
            if key in self.by_key:
                self.by_key[key]["states"][number] = state


def rights(mark: Row) -> list[bool | None]:
    return mark.get("unit_right") or mark["right"]


def _shown(id: str, row: Row) -> dict[str, Any]:
    reference = next((row[name] for name in _REFERENCES if row.get(name) not in (None, "")), "")
    text = ", ".join(map(str, reference)) if isinstance(reference, list) else str(reference)
    asked = {"image": row.get("image"), "question": row.get("question")}
    return {"id": id, **asked, "reference": text, "history": [], "photos": [], "answers": {}}


def _answer(row: Row, mark: Row) -> dict[str, Any]:
    trace, own = by_kind(row["trace"] or {})
    found = {key: row[key] for key in ("answer", "error") if row[key] is not None}
    right = mark["right"][-1] if mark else None
    return found | {"trace": trace, "own": own, "right": right, "reason": mark.get("reason")}


def names_of(runs: Sequence[SavedRun]) -> list[str]:
    names = [os.path.basename(run.folder.location) for run in runs]
    is_clear = len(set(names)) == len(names)
    return [name if is_clear else f"{number}: {name}" for number, name in enumerate(names, 1)]
