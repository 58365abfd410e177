"""A run's answers as one flat table."""

import json
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.trace import Trace, checks_in, initial_in, loop_in
from volcano_ray.data.writers import WRITERS
from volcano_ray.report.source import SavedRun
from volcano_ray.runs.folder import utf8

_OURS = (
    "answer",
    "initial_answer",
    "verdict",
    "unsupported_claims",
    "least_support",
    "mean_logprob",
    "logprobs",
    "truncated",
    "error",
)
_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
}
_SCORED = {True: "right", False: "wrong", None: "unscored"}

type Columns = dict[str, list[Any]]


def export(location: str, file: str) -> int:
    """Writes the table in the format of the file's suffix, and gives its number of rows."""
    run, file = SavedRun(location), storage.absolute(file)
    if not (write := WRITERS.get(os.path.splitext(file)[1].lower())):
        raise InputError(f"{file} must end in one of {', '.join(WRITERS)}")
    run.check_not_its_own(file)
    kinds: dict[str, set[type]] = defaultdict(set)
    rows = 0
    # Any row may bring a new column or type, so all are flattened before the first is written.
    with TemporaryFile() as spool:
        for batch in run.answer_batches():
            columns = _flattened(batch, run)
            for name, cells in columns.items():
                kinds[name] |= _kinds(cells)
            pickle.dump(columns, spool)
            rows += len(batch)
        names = [name for name in kinds if name not in _OURS]
        names += [name for name in _OURS if kinds[name] or name in ("answer", "error")]
        types = {name: _TYPES.get(frozenset(kinds[name]), pa.string()) for name in names}
        schema = pa.schema((utf8(name).decode(), kind) for name, kind in types.items())

        def batches() -> Iterator[pa.RecordBatch]:
            spool.seek(0)
            while spool.peek(1):
                columns = pickle.load(spool)
                absent = [None] * len(columns["answer"])
                arrays = [_array(columns.get(name, absent), kind) for name, kind in types.items()]
                yield pa.record_batch(arrays, schema)

        with storage.writing(file) as stream:
            write(stream, schema, batches())
    return rows


def _flattened(rows: list[dict[str, Any]], run: SavedRun) -> Columns:
    columns: Columns = {}
    names = dict.fromkeys(name for row in rows for name in row)
    for name in (name for name in names if name != "trace"):
        free = name
        if name in _OURS[1:-1]:  # the user's own, since `answer` and `error` are renamed already
            while free in _OURS or free in names:
                free = f"input_{free}"
        columns[free] = [row.get(name) for row in rows]
    found = [_findings(row["trace"] or {}, run.mark_of(row)) for row in rows]
    for name in {name for each in found for name in each}:
        columns[name] = [each.get(name) for each in found]
    return columns


def _findings(trace: Trace, mark: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"truncated": bool(trace["truncated"])} if trace else {}
    if (initial := initial_in(trace)) is not None:
        found["initial_answer"] = initial
        if loop := loop_in(trace):
            is_revised = any(each["decision"] == "accepted" for each in loop["rounds"])
            found["verdict"] = "revised" if is_revised else "kept"
        if checks := checks_in(trace):
            claims = checks["claims"]
            false = dict.fromkeys(each["text"] for each in claims if not each["supported"])
            otherwise = "unchecked" if checks["unchecked"] else "supported"
            found["verdict"] = "unsupported" if false else otherwise
            found["unsupported_claims"] = "; ".join(false)
            found["least_support"] = min((each["support"] for each in claims), default=None)
    match trace.get("logprobs"):
        case [[str(), float()], *_] as pairs:
            found |= {"mean_logprob": fmean(logprob for _, logprob in pairs), "logprobs": pairs}
    if mark:
        found["verdict"] = _SCORED[mark["right"][-1]]
    return found


def _kinds(cells: list[Any]) -> set[type]:
    kinds = set(map(type, cells)) - {type(None)}
    is_too_large = int in kinds and any(type(c) is int and abs(c) > 2**53 for c in cells)
    return kinds | {str} if is_too_large else kinds


def _array(cells: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(cells, kind)
    except pa.ArrowTypeError, UnicodeEncodeError:  # lists and mixed types become JSON text
        texts = (
            c if c is None or type(c) is str else json.dumps(c, ensure_ascii=False) for c in cells
        )
        return pa.array([text and utf8(text).decode() for text in texts], kind)
