"""Results go to standard output, and everything else to standard error."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from volcano_ray.core.settings import ModelSettings
from volcano_ray.core.trace import (
    Checks,
    Trace,
    Vote,
    by_kind,
    checks_in,
    initial_in,
    loop_in,
    weights_in,
)
from volcano_ray.methods.settings import MethodSettings

output = Console(markup=False, emoji=False, highlight=False)
notes = Console(stderr=True, markup=False, emoji=False, highlight=False)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_DECISIONS = {
    "accepted": "the revision is taken",
    "kept": "the earlier answer is kept",
    "unreadable": "the reply names neither, so the earlier answer is kept",
    "unchanged": "the revision is the same as the answer",
    "empty": "the revision is empty, so the earlier answer is kept",
}


def plain(text: str, style: str = "") -> Text:
    """Makes text from a model or a file safe to print: it cannot steer the terminal."""
    return Text(_CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text), style)


def reserve_output() -> None:
    """From now on, what others print goes to standard error. Ray prints warnings until it exits."""
    output.file, sys.stdout = output.file, sys.stderr


def note(text: str) -> None:
    notes.print(plain(text), soft_wrap=True)


def complain(text: str) -> None:
    notes.print(Text("error: ", "bold red") + plain(text), soft_wrap=True)


def emit_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, indent=2), file=output.file, flush=True)


def announce(model: ModelSettings, method: MethodSettings | None) -> None:
    dtype = "" if model.dtype == "auto" else f" in {model.dtype}"
    dtype += f", with {model.quantize} weights" if model.quantize else ""
    dtype += ", through transformers" if model.backend == "transformers" else ""
    dtype += f", at up to {model.max_pixels:,} pixels an image" if model.max_pixels else ""
    note(
        f"Model: {model.model} on {model.endpoint or model.device}{'' if model.endpoint else dtype}"
    )
    if method:
        note(f"Mode: {method.mode}")


def show_answer(answer: str, trace: Trace) -> None:
    steps = Table.grid(padding=(0, 2))
    steps.add_column(style="dim", no_wrap=True)
    if (weights := weights_in(trace)) and any(weights["alpha"]):
        weighed = zip(weights["tokens"], weights["alpha"], strict=True)
        steps.add_row("alpha", plain(" ".join(f"{t.strip()}({a:.2f})" for t, a in weighed if t)))
    if checks := checks_in(trace):
        _add_checks(steps, checks)
    elif (initial := initial_in(trace)) is not None:
        steps.add_row("initial", plain(initial))
    if loop := loop_in(trace):
        for number, each in enumerate(loop["rounds"], 1):
            votes = "".join(f"{_vote(vote)}; " for vote in each["votes"])
            steps.add_row(f"critique {number}", plain(each["feedback"]))
            steps.add_row(f"revise {number}", plain(each["revision"]))
            steps.add_row(f"decide {number}", plain(votes + _DECISIONS.get(each["decision"], "")))
        steps.add_row("stop", plain(loop["stop"]))
    for key, value in by_kind(trace)[1].items():
        steps.add_row(plain(key), plain(json.dumps(value, ensure_ascii=False)))
    if steps.row_count:
        output.print(steps, "")
    output.print(plain(answer, "bold"), soft_wrap=True)
    if trace["truncated"]:
        note(f"Reached the token limit in: {', '.join(trace['truncated'])}.")


def _add_checks(steps: Table, checks: Checks) -> None:
    """Adds the checked text, with unsupported claims in brackets, and each one's support."""
    initial, marked, at = checks["initial"], Text(), 0
    unsupported = [claim for claim in checks["claims"] if not claim["supported"]]
    for claim in unsupported:
        marked += plain(initial[at : claim["start"]]) + plain(f"[{claim['text']}?]", "bold red")
        at = claim["end"]
    steps.add_row("initial", marked + plain(initial[at:]))
    for name, wanted in (("unsupported", False), ("supported", True)):
        some = (claim for claim in checks["claims"] if claim["supported"] == wanted)
        if listed := dict.fromkeys(f"{c['text'].lower()} {c['support']:.2f}" for c in some):
            steps.add_row(name, plain(", ".join(listed)))
    if checks["added"]:
        steps.add_row("added", plain(", ".join(map(str, checks["added"]))))
    if reason := checks["unchecked"]:
        steps.add_row("unchecked", plain(reason, "yellow"))


def show_claims(summary: Mapping[str, Any]) -> None:
    if not (claims := summary.get("claims")):
        return
    if claims["checked"]:
        output.print(
            f"{claims['with_unsupported']:,} of {claims['checked']:,} checked rows "
            f"({claims['unsupported_share']:.1%}) had an unsupported claim."
        )
    if commonest := [f"{text} ({rows:,})" for text, rows in claims["commonest"].items()]:
        output.print(plain(f"Commonest: {', '.join(commonest[:10])}"))
    if claims["unchecked"]:
        output.print(
            f"{claims['unchecked']:,} rows were not checked: see `unchecked` in the trace."
        )


def _vote(vote: Vote) -> str:
    if (log_odds := vote.get("log_odds")) is not None:
        return f"log-odds of {log_odds:+.1f} for the revision as {vote['revision_is']}"
    return f"{vote.get('reply', vote['choice'])!r} with the revision as {vote['revision_is']}"


def show_ending(summary: Mapping[str, Any], causes: Sequence[tuple[int, str]]) -> None:
    if summary["truncated"]:
        note(f"{summary['truncated']:,} rows reached the token limit (`truncated` in the trace).")
    if failed := summary["failed"]:
        note(f"{failed:,} of {summary['samples']:,} rows failed. The same command retries them.")
    for count, example in causes:
        note(f"  {count:,} {'like this' if count > 1 else 'with'}: {example}")
    note(f"Answers: {summary['out']}/answers.jsonl")
