"""Intervals and paired tests. Questions about one image go together, since they err together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from volcano_ray.sample import Sample

type Totals = Mapping[str, Any]  # 0 for a count that no unit has
type Metrics = Callable[[Totals], dict[str, Any]]

_DRAWS, _DRAWS_AT_ONCE = 2000, 200


class Unit(NamedTuple):
    """What is scored as one: usually an answer, and in MMBench all rotations of a question."""

    id: str
    image: str
    question: str
    groups: Sequence[str]
    right: bool | None  # None if it could not be scored
    counts: Mapping[str, float]  # `missing`, `unreadable` and `unscored` are also reported
    official: Mapping[str, float] | None = None  # the same under the published script's rule
    headline: bool = True  # whether it counts in the overall metrics

    @classmethod
    def of(cls, sample: Sample, *rest: Any, **named: Any) -> Unit:
        return cls(
            str(sample.id), str(sample.columns["image"]), sample.columns["question"], *rest, **named
        )


def ratio(part: Any, whole: Any, empty: float = np.nan) -> Any:
    return np.where(np.asarray(whole) > 0, part / np.maximum(whole, 1e-300), empty)


def measure(metrics: Metrics, counts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """A metric with nothing to divide by is left out."""
    totals: dict[str, float] = defaultdict(float)
    for each in counts:
        for name, value in each.items():
            totals[name] += value
    return {name: float(v) for name, v in metrics(totals).items() if not np.isnan(v)}


def intervals(metrics: Metrics, units: Sequence[Unit]) -> dict[str, list[float] | None]:
    """95% intervals: percentiles of the metrics over images drawn with replacement."""
    names, (table,) = _by_image(units)
    drawn = _over_draws(metrics, names, (weights @ table for weights in _resamples(len(table))))
    return {
        name: _middle(drawn[name], len(table))
        for name in measure(metrics, (u.counts for u in units))
    }


def difference(metrics: Metrics, before: Sequence[Unit], after: Sequence[Unit]) -> dict[str, Any]:
    """Compares the same units. The p-value is two-sided, from swapping the runs image by image."""
    names, (one, other) = _by_image(before, after)
    old, new = (measure(metrics, (unit.counts for unit in run)) for run in (before, after))
    resampled = [
        _over_draws(metrics, names, (w @ t for w in _resamples(len(t)))) for t in (one, other)
    ]
    moved = [swaps @ (other - one) for swaps in _swaps(len(one))]
    swapped_old = _over_draws(metrics, names, (one.sum(0) + each for each in moved))
    swapped_new = _over_draws(metrics, names, (other.sum(0) - each for each in moved))
    compared = {}
    for name in (name for name in old if name in new):
        change = new[name] - old[name]
        as_large = ~(np.abs(swapped_new[name] - swapped_old[name]) < abs(change) - 1e-12)
        compared[name] = {
            "before": old[name],
            "after": new[name],
            "difference": change,
            "interval": _middle(resampled[1][name] - resampled[0][name], len(one)),
            "p_value": float(as_large.sum() + 1) / (_DRAWS + 1),
        }
    turns = [(a.right, b.right) for a, b in zip(before, after, strict=True)]
    return {
        "metrics": compared,
        "fixed": turns.count((False, True)),
        "broken": turns.count((True, False)),
    }


def _by_image(*runs: Sequence[Unit]) -> tuple[list[str], list[np.ndarray]]:
    """The counts' names, and each run's sums [images, names], whatever the units' order."""
    names = sorted({name for run in runs for unit in run for name in unit.counts})
    columns = {name: index for index, name in enumerate(names)}
    rows = {image: index for index, image in enumerate(sorted({unit.image for unit in runs[0]}))}
    tables = [np.zeros((len(rows), len(names))) for _ in runs]
    for table, run in zip(tables, runs, strict=True):
        for unit in run:
            for name, value in unit.counts.items():
                table[rows[unit.image], columns[name]] += value
    return names, tables


def _resamples(images: int) -> Iterator[np.ndarray]:
    """How often each image is drawn. The same on every call, which pairs two runs' draws."""
    draw = np.random.default_rng(0)
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        picks = draw.integers(images, size=(_DRAWS_AT_ONCE, images))
        yield np.array([np.bincount(each, minlength=images) for each in picks], float)


def _swaps(images: int) -> Iterator[np.ndarray]:
    draw = np.random.default_rng(1)
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        yield draw.integers(2, size=(_DRAWS_AT_ONCE, images)).astype(float)


def _over_draws(metrics: Metrics, names: list[str], sums: Iterable[np.ndarray]) -> dict[str, Any]:
    totals = dict(zip(names, np.concatenate(list(sums)).T, strict=True))
    return metrics(defaultdict(lambda: np.zeros(_DRAWS), totals))


def _middle(values: np.ndarray, images: int) -> list[float] | None:
    return np.nanpercentile(values, [2.5, 97.5]).tolist() if images > 1 else None
