"""Prints scores and comparisons."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from rich import box
from rich.table import Table

from volcano_ray.cli.printing import note, output, plain, show_claims

Shares = Collection[str]
_NO_INTERVAL = "A figure has no interval if it rests on too few photos, or if they all score alike."
_COSTS = {"calls": "calls", "prompt_tokens": "tokens in", "new_tokens": "tokens out"}
_CUT = "captions were cut off, and are scored as they stand"


def show_scores(summary: Mapping[str, Any], shares: Shares) -> None:
    if not summary["metrics"]:
        _show_counts(summary)
        return
    names = list(
        dict.fromkeys([*summary["metrics"], *(n for g in summary["groups"].values() for n in g)])
    )
    table = Table("", *names, box=box.SIMPLE, pad_edge=False, collapse_padding=True)

    def add(label: str, values: Mapping[str, Any], style: str = "") -> None:
        table.add_row(
            plain(label), *(_number(values.get(n), n in shares) for n in names), style=style
        )

    for name, metrics in summary["groups"].items():
        add(name, metrics)
    table.add_section()
    if "initial" in summary:
        add("initial answers", summary["initial"]["metrics"])
    variants = summary.get("variants", {})
    overall = (
        "final answers"
        if "initial" in summary
        else next(iter(variants), "overall").removeprefix("mode=")
    )
    add(overall, summary["metrics"], "bold")
    ranges = summary["intervals"]
    for end, label in enumerate(("  95% interval from", "  to") if any(ranges.values()) else ()):
        add(label, {name: ends and ends[end] for name, ends in ranges.items()}, "dim")
    if summary["official"]:
        add("official rule", summary["official"])
    for name, control in summary.get("controls", {}).items():
        add(name, control["metrics"])
    output.print(table)
    if variants:
        _show_variants(variants, shares)
    if not all(all(each["intervals"].values()) for each in (summary, *variants.values())):
        output.print(_NO_INTERVAL)
    _show_counts(summary)


def show_comparison(compared: Mapping[str, Any], shares: Shares) -> None:
    output.print(plain(f"Baseline: {compared['baseline']['run']}"), soft_wrap=True)
    _show_run(compared["baseline"])
    for run in compared["runs"]:
        output.print(plain(f"\n{run['run']}", "bold"), soft_wrap=True)
        _show_run(run)
        table = Table("", "baseline", "this run", "difference", "95% interval", "p", box=box.SIMPLE)
        for name, each in run["metrics"].items():
            values = (each[key] for key in ("before", "after", "difference", "interval"))
            table.add_row(
                name, *(_number(v, name in shares) for v in values), f"{each['p_value']:.3f}"
            )
        output.print(table)
        if not all(each["interval"] for each in run["metrics"].values()):
            output.print(_NO_INTERVAL)
        output.print(
            f"{run['compared']:,} answers, {run['fixed']:,} fixed and {run['broken']:,} broken."
        )


def note_limits(compared: Mapping[str, Any]) -> None:
    for run in (compared["baseline"], *compared["runs"]):
        if run["variant"]:
            note(f"{run['run']} is a sweep: {run['variant']} is compared, and the cost is of all.")
    for run in compared["runs"]:
        if any(run["left_out"]):
            note(
                f"{run['run']}: only the overlap, {run['compared']:,} samples, is compared. "
                "{:,} of the baseline's and {:,} of its own are left out.".format(*run["left_out"])
            )
        if not run["same_judge"]:
            note(f"{run['run']} had another judge or prompt than the baseline, which moves scores.")


def _show_run(run: Mapping[str, Any]) -> None:
    output.print(f"  {_cost(run['cost'])}")
    if run["cut"]:
        output.print(f"  {run['cut']:,} {_CUT}.")


def _show_variants(variants: Mapping[str, Any], shares: Shares) -> None:
    """Prints a row for each variant, paired with the first on the first metric."""
    first, *others = list(next(iter(variants.values()))["metrics"])[:4] or [""]
    plain_table = partial(Table, box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    table = plain_table("", first, "95% interval", *others)
    costs = [name for name in _COSTS if name in next(iter(variants.values())).get("usage", {})]
    paired = plain_table(
        "", "change", "95% interval", "p", "fixed", "broken", *(_COSTS[name] for name in costs)
    )

    paired.columns[2].no_wrap = True

    def figures(each: Mapping[str, Any]) -> list[str]:
        pair = (_number(each[key].get(first), first in shares) for key in ("metrics", "intervals"))
        return [*pair, *(_number(each["metrics"].get(name), name in shares) for name in others)]

    for number, (label, each) in enumerate(variants.items()):
        name, against = plain(label.removeprefix("mode=")), each["against_first"]
        table.add_row(name, *figures(each))
        for called, control in each.get("controls", {}).items():
            table.add_row(plain(f"  {called}"), *figures(control), style="dim")
        effect = [""] * 5
        if number and (change := against["metrics"].get(first)):
            effect = [_number(change[key], first in shares) for key in ("difference", "interval")]
            effect += f"{change['p_value']:.3f}", str(against["fixed"]), str(against["broken"])
        paired.add_row(name, *effect, *(f"{each['usage'].get(cost, 0):,}" for cost in costs))
    output.print(table)
    output.print(f"{first}, paired with the first row's:", paired)


def _show_counts(summary: Mapping[str, Any]) -> None:
    if "missing" in summary:
        # A run's `samples` counts each question once for every variant.
        copies = len(summary["variants"]) if summary.get("variant") and "settings" in summary else 1
        output.print(
            f"{summary['samples'] // copies:,} questions. {summary['missing']:,} missing and "
            f"{summary['unreadable']:,} unreadable answers count as wrong."
        )
    sets = {"final answers": summary, "initial answers": summary.get("initial", {})}
    for name, each in (sets | summary.get("variants", {})).items():
        if each.get("unscored"):
            output.print(f"{name}: no judge's grade for {each['unscored']:,}, left out.")
        if each.get("cut"):
            output.print(f"{name}: {each['cut']:,} {_CUT}.")
    if summary.get("unmatched"):
        output.print(f"{summary['unmatched']:,} answers are to other questions, and are left out.")
    if caveat := summary.get("caveat"):
        output.print(caveat)
    if judge := summary.get("judge"):
        said = judge.get("grades") or f"{judge['model']}, with the prompt {judge['prompt']}"
        output.print(plain(f"Judge: {said}."))
    show_claims(summary)
    if effect := summary.get("loop_effect"):
        who = "Checking" if "claims" in summary else "The loop"
        output.print(f"{who} fixed {effect['fixed']:,} answers and broke {effect['broken']:,}.")
    if loop := summary.get("loop"):
        stops = ", ".join(f"{count:,} {reason}" for reason, count in loop["stops"].items())
        output.print(f"It revised {loop['revised']:,}. Stops: {stops}.")


def _number(value: float | list[float] | None, is_share: bool) -> str:
    if isinstance(value, list):
        return " to ".join(_number(each, is_share) for each in value)
    return "" if value is None else f"{100 * value:.1f}" if is_share else f"{value:.2f}"


def _cost(cost: Mapping[str, float]) -> str:
    tokens = f"{cost.get('prompt_tokens', 0):,} prompt and {cost.get('new_tokens', 0):,} new tokens"
    return f"{cost['samples']:,} questions, {tokens}, {cost['seconds']:.1f} s"
