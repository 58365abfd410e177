"""What each column changed against its baseline, in a sentence."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from volcano_ray.eval import demo, tasks
from volcano_ray.eval.scoring.evaluation import paired
from volcano_ray.eval.scoring.statistics import Totals, Unit, ratio
from volcano_ray.report.cases import Cases, Column, rights
from volcano_ray.runs.folder import SCORES_FILE

_SHARE_RIGHT = "the share that is right"
_NO_INTERVAL = "no interval, as too few photos differ"

type Effect = Mapping[str, Any]  # as `paired` gives it


def findings(cases: Cases, shares: Collection[str]) -> Iterator[str]:
    first, *later = cases.columns
    shares = *shares, _SHARE_RIGHT
    if first.run.summary["task"] == "demo":
        yield _of_demo(first.run.summary["groups"])
    elif not first.marks:
        yield from map(_of_unscored, cases.columns)
    elif later:
        yield from (_of_change(each, first, _effect(each, first), shares) for each in later)
    elif effect := first.run.summary.get("loop_effect"):
        yield _of_change(first, None, effect, shares)
    else:
        yield _of_scores(first, shares)


def _effect(column: Column, first: Column) -> Effect:
    if column.run is first.run:
        return column.scores["against_first"]
    summary = column.run.summary
    if summary["task"] in tasks.NAMES and column.variant == summary.get("variant"):
        task = tasks.task_class(summary["task"])
        units = ([Unit(**row) for row in c.run.rows(SCORES_FILE)] for c in (first, column))
        return paired(task.metrics, next(units), next(units), task.shares)
    # A run keeps the counts of only its first variant, and a user's task is not imported.
    return paired(_share_right, _plain_units(first), _plain_units(column), [_SHARE_RIGHT])


def _plain_units(column: Column) -> list[Unit]:
    def unit(key: tuple[str, ...], mark: Mapping[str, Any]) -> Unit:
        (id, image, question), right = key, rights(mark)[-1]
        counts = {"scored": 1, "right": bool(right)}
        return Unit(id, image, question, (), right, counts, headline=mark.get("headline", True))

    return [unit(*each) for each in column.marks.items()]


def _share_right(totals: Totals) -> dict[str, Any]:
    return {_SHARE_RIGHT: ratio(totals["right"], totals["scored"])}


def _of_change(
    column: Column, first: Column | None, effect: Effect, shares: Collection[str]
) -> str:
    name, against = (column.name, first.name) if first else (_mode(column), "its initial answers")
    if not effect["metrics"]:
        return f"{name} has no scored question in common with {against}."
    metric, change = next(iter(effect["metrics"].items()))
    before, after = (_figure(change[key], metric in shares) for key in ("before", "after"))
    size = _figure(change["difference"], metric in shares, "+") + " points" * (metric in shares)
    if not change["interval"]:
        is_same = not (change["difference"] or column.counts["fixed"] or column.counts["broken"])
        verdict, doubt = "No clear difference", "it did not move" if is_same else _NO_INTERVAL
    else:
        low, high = change["interval"]
        verdict = "A clear difference" if low > 0 or high < 0 else "No clear difference"
        doubt = "95% interval " + " to ".join(
            _figure(v, metric in shares, "+") for v in (low, high)
        )
    cost = _cost(column) + (f" ({against}: {_cost(first)})" if first else "")
    moved = (
        f"took {metric} from {before} to {after}"
        if before != after
        else f"left {metric} at {after}"
    )
    return (
        f"{verdict}: against {against}, {name} {moved} "
        f"({size}; {doubt}). It fixed {column.counts['fixed']:,} and broke "
        f"{column.counts['broken']:,} of {effect['compared']:,} questions, at {cost}."
    )


def _of_scores(column: Column, shares: Collection[str]) -> str:
    advice = "There is no baseline here: give `eval` several modes, or `report` several runs."
    for metric, value in column.scores["metrics"].items():
        ends = [_figure(v, metric in shares) for v in column.scores["intervals"].get(metric) or ()]
        doubt = f"95% interval {' to '.join(ends)}" if ends else _NO_INTERVAL
        score = f"{metric} {_figure(value, metric in shares)} ({doubt})"
        return f"{_mode(column)} scored {score}, at {_cost(column)}. {advice}"
    return _of_unscored(column)


def _of_unscored(column: Column) -> str:
    done = f"{column.counts['rows'] - column.counts['failed']:,} of {column.counts['rows']:,} rows"
    if (claims := column.run.summary.get("claims")) and claims["checked"] and not column.variant:
        return (
            f"{_mode(column)} found an unsupported claim in {claims['with_unsupported']:,} of "
            f"{claims['checked']:,} checked texts ({claims['unsupported_share']:.1%}), at "
            f"{_cost(column)}. That is the model's own doubt: there are no labels here."
        )
    return f"{_mode(column)} answered {done}, at {_cost(column)}. They are not scored."


def _of_demo(groups: Mapping[str, Mapping[str, float]]) -> str:
    (_, clean), *misled = ((name, f"{each['accuracy']:.0%}") for name, each in groups.items())
    after = ", ".join(f"{share} under {name}" for name, share in misled)
    return f"With no history, {clean} of the answers are right. After a false claim, {after}."


def explanation(task: str) -> tuple[str, ...]:
    return demo.EXPLANATION if task == "demo" else ()


def _mode(column: Column) -> str:
    return column.name if column.variant else column.run.summary["settings"]["mode"]


def _cost(column: Column) -> str:
    rows = max(column.counts["questions"] - column.counts["failed"], 1)
    calls, read, made = (column.usage[n] / rows for n in ("calls", "prompt_tokens", "new_tokens"))
    return f"{calls:.1f} calls, {read:,.0f} tokens in and {made:,.0f} out a question"


def _figure(value: float, is_share: bool, sign: str = "") -> str:
    return f"{100 * value:{sign}.1f}" if is_share else f"{value:{sign}.2f}"
