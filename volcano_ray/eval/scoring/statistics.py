"""Intervals and paired tests. Questions about one image go together, since they err together."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from volcano_ray.core.sample import Sample

type Totals = Mapping[str, Any]  # 0 for a count that no unit has
type Metrics = Callable[[Totals], dict[str, Any]]

_DRAWS, _DRAWS_AT_ONCE = 2000, 200
_Z = 1.959964  # the normal distribution's 97.5th percentile
_ROUNDING = 1e-9
FEWEST_PHOTOS = 10  # with fewer, their spread says too little about photos that were not seen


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


def turn(before: bool | None, after: bool | None) -> str | None:
    """What became of a unit, from its baseline to its final answer. None if it has no score."""
    if after is None:
        return None
    if before is None or before == after:
        return "right" if after else "wrong"
    return "fixed" if after else "broken"


def ratio(part: Any, whole: Any, empty: float = np.nan) -> Any:
    return np.where(np.asarray(whole) > 0, part / np.maximum(whole, 1e-300), empty)


def measure(metrics: Metrics, counts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The metrics of the summed counts. One with nothing to divide by is left out."""
    totals: dict[str, float] = defaultdict(float)
    for each in counts:
        for name, value in each.items():
            totals[name] += value
    return {name: float(v) for name, v in metrics(totals).items() if not np.isnan(v)}


def intervals(
    metrics: Metrics, units: Sequence[Unit], shares: Collection[str] = ()
) -> dict[str, list[float] | None]:
    """95% intervals, from images drawn with replacement. `shares` are the metrics from 0 to 1."""
    names, (table,) = _by_image(units)
    drawn = _over_draws(metrics, names, (weights @ table for weights in _resamples(len(table))))
    alone = _over_draws(metrics, names, [table])
    return {
        name: (_of_share if name in shares else _of_mean)(value, drawn[name], _known(alone[name]))
        for name, value in measure(metrics, (u.counts for u in units)).items()
    }


def difference(
    metrics: Metrics, before: Sequence[Unit], after: Sequence[Unit], shares: Collection[str] = ()
) -> dict[str, Any]:
    """Compares the same units. The p-value is two-sided, from swapping the runs image by image."""
    names, (one, other) = _by_image(before, after)
    old, new = (measure(metrics, (unit.counts for unit in run)) for run in (before, after))
    resampled = [
        _over_draws(metrics, names, (w @ t for w in _resamples(len(t)))) for t in (one, other)
    ]
    alone = [_over_draws(metrics, names, [table]) for table in (one, other)]
    moved = [swaps @ (other - one) for swaps in _swaps(len(one))]
    swapped_old = _over_draws(metrics, names, (one.sum(0) + each for each in moved))
    swapped_new = _over_draws(metrics, names, (other.sum(0) - each for each in moved))
    compared = {}
    for name in (name for name in old if name in new):
        change = new[name] - old[name]
        as_large = ~(np.abs(swapped_new[name] - swapped_old[name]) < abs(change) - 1e-12)
        drawn, changes = (each[1][name] - each[0][name] for each in (resampled, alone))
        compared[name] = {
            "before": old[name],
            "after": new[name],
            "difference": change,
            "interval": _of_change(change, drawn, _known(changes), name in shares),
            "p_value": float(as_large.sum() + 1) / (_DRAWS + 1),
        }
    turns = [turn(a.right, b.right) for a, b in zip(before, after, strict=True)]
    return {
        "metrics": compared,
        "fixed": turns.count("fixed"),
        "broken": turns.count("broken"),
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
    rows = np.concatenate(list(sums))
    return metrics(defaultdict(lambda: np.zeros(len(rows)), zip(names, rows.T, strict=True)))


def _known(values: np.ndarray) -> np.ndarray:
    """Leaves out the images that give a metric nothing to divide by."""
    return values[~np.isnan(values)]


def _of_share(value: float, drawn: np.ndarray, alone: np.ndarray) -> list[float] | None:
    """Wilson's interval, for as many independent answers as would vary as the resamples do.

    `alone` has each image's own figure. Where they all agree, each image counts as one answer.
    """
    spread, variance = value * (1 - value), float(np.nanvar(drawn))
    all_agree = min(spread, variance) < _ROUNDING**2
    images = int((abs(alone - value) < _ROUNDING).sum()) if all_agree else len(alone)
    if images < FEWEST_PHOTOS:
        return None
    doubt = _Z**2 / images if all_agree else _errors(images) ** 2 * variance / spread
    margin = (doubt * spread + doubt**2 / 4) ** 0.5
    low, high = ((value + doubt / 2 + each) / (1 + doubt) for each in (-margin, margin))
    return [max(0.0, min(low, value)), min(1.0, max(high, value))]


def _of_mean(value: float, drawn: np.ndarray, alone: np.ndarray) -> list[float] | None:
    """Student's interval. If all images agree, nothing says how far another might differ."""
    if len(alone) < FEWEST_PHOTOS or np.ptp(alone) < _ROUNDING:
        return None
    margin = _errors(len(alone)) * float(np.nanstd(drawn))
    seen = [value, *alone.tolist()]  # the scale's ends are unknown, and these lie within them
    return [max(min(seen), value - margin), min(max(seen), value + margin)]


def _of_change(
    change: float, drawn: np.ndarray, alone: np.ndarray, is_share: bool
) -> list[float] | None:
    """Student's interval, as if one more image had gained and one had lost (Bonett and Price).

    Those two move as far as any image did, or by a whole share if none moved.
    """
    if len(alone) < FEWEST_PHOTOS:
        return None
    step = float(abs(alone).max()) or float(is_share)
    if not step:
        return None
    margin = _errors(len(alone)) * (float(np.nanvar(drawn)) + 2 * (step / len(alone)) ** 2) ** 0.5
    end = 1.0 if is_share else np.inf
    return [max(-end, change - margin), min(end, change + margin)]


def _errors(images: int) -> float:
    """How many of the resamples' standard deviations cover 95%.

    Student's t by Fisher's expansion, and Bessel's correction, which resampling lacks.
    """
    free = images - 1
    t = _Z + (_Z**3 + _Z) / (4 * free) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * free**2)
    return t * (images / free) ** 0.5
