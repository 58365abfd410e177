"""Joins the parts into answers.jsonl, a chunk at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from volcano_ray.core.errors import VolcanoError
from volcano_ray.core.sample import Outcome
from volcano_ray.core.trace import checks_in, loop_in
from volcano_ray.runs.claims import ClaimTally
from volcano_ray.runs.failures import Failures
from volcano_ray.runs.folder import RunFolder, json_line
from volcano_ray.runs.index import Index
from volcano_ray.runs.parts import parts_by_chunk, read_parts

_ROWS_AT_ONCE = 4096


class Tally:
    """What a summary says of the answers."""

    def __init__(self) -> None:
        self.failures = Failures()
        self.outcomes: list[Outcome] = []  # of an input of one chunk
        self._samples = self._truncated = self._revised = 0
        self._usage: Counter[str] = Counter()
        self._stops: Counter[str] = Counter()
        self._claims = ClaimTally()

    def add(self, error: str | None, trace: dict[str, Any]) -> None:
        self._samples += 1
        if error is not None:
            self.failures.add([error])
            return
        self._truncated += bool(trace["truncated"])
        for name, amount in trace["usage"].items():
            self._usage[name] += amount
        if checks := checks_in(trace):
            self._claims.add(checks)
        if loop := loop_in(trace):
            self._revised += any(each["decision"] == "accepted" for each in loop["rounds"])
            self._stops[loop["stop"]] += 1

    def summary(self) -> dict[str, Any]:
        loop = {"revised": self._revised, "stops": dict(self._stops)}
        return {
            "samples": self._samples,
            "failed": self.failures.count,
            "truncated": self._truncated,
            "usage": dict(self._usage),
            **({"loop": loop} if self._stops else {}),
            **({"claims": self._claims.summary()} if self._claims.rows else {}),
        }


def write_answers(location: str) -> Tally:
    folder, tally = RunFolder(location), Tally()
    index = Index.saved_in(folder)

    def lines() -> Iterator[bytes]:
        for carried, answer, error, text in _rows(folder, index):
            tally.add(error, trace := text and json.loads(text))
            if len(index.spans) == 1:
                tally.outcomes.append(Outcome(answer, error, trace))
            result = json_line({"answer": answer, "error": error, "trace": trace})
            yield b"%s, %s" % (carried.encode()[:-2], result[1:])  # two objects as one

    folder.write("answers.jsonl", lines())
    return tally


def _rows(folder: RunFolder, index: Index) -> Iterator[tuple[Any, ...]]:
    parts = parts_by_chunk(folder)
    for span in index.spans:
        table = read_parts(folder, parts[span.start.row], "answer", "trace")
        if len(table) != span.rows:
            raise VolcanoError(
                f"{folder.location} has lost the answers of {span.rows - len(table):,} rows. "
                "Run the same command again to make them."
            )
        table = table.append_column("carried", index.column(span, "carried"))
        for batch in table.select(["carried", "answer", "error", "trace"]).to_batches(
            _ROWS_AT_ONCE
        ):
            yield from zip(*batch.to_pydict().values(), strict=True)
