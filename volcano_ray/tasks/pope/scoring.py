"""POPE's metrics, under our reading of an answer and under the official script's."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

from volcano_ray.sample import Sample

Metrics = dict[str, float]

_UNSURE = re.compile(r"\b(sure|certain|tell|know|determine|say|unclear|maybe|perhaps|possibly)\b")
_DENIAL = re.compile(r"\b(no|not|none|nope|never|cannot|without)\b|n't\b")
_ASSERTION = re.compile(r"\byes\b|\bthere (is|are)\b|\bthere's\b|\bi (can )?see\b")


@lru_cache(maxsize=1024)
def read_yes_no(answer: str | None) -> str | None:
    """Reads the first sentence. None if it says neither, or both."""
    text = (answer or "").casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = re.sub(r"^\W*(?:(?:the )?(?:final )?answer(?: is)?\W+)?", "", text)
    sentence = re.split(r"[.!\n]", text, maxsplit=1)[0]
    if re.search(r"\b(yes\W+(or |and )?no|no\W+(or |and )?yes)\W*$", sentence):
        return None
    if leading := re.match(r"(yes|no)\b(?! idea)", sentence):
        return leading[1]
    if _UNSURE.search(sentence) or "?" in sentence or "no idea" in sentence:
        return None
    if _DENIAL.search(sentence):
        return "no"
    return "yes" if _ASSERTION.search(sentence) else None


def read_officially(answer: str | None) -> str:
    """Anything but a bare `No`, `no` or `not` before the first full stop is a yes."""
    words = (answer or "").partition(".")[0].replace(",", "").split(" ")
    return "no" if {"No", "no", "not"} & set(words) else "yes"


def score(samples: Sequence[Sample], answers: Mapping[str | int, str | None]) -> dict[str, Any]:
    """Overall figures are the unweighted mean of the splits, as published."""
    given = [answers.get(sample.id) for sample in samples]
    groups, official = (_by_split(samples, given, read) for read in (read_yes_no, read_officially))
    return {
        "metrics": _mean(groups),
        "groups": groups,
        "official": _mean(official),
        "official_groups": official,
        "missing": given.count(None),
        "unreadable": sum(text is not None and read_yes_no(text) is None for text in given),
    }


def _by_split(
    samples: Sequence[Sample], given: list[str | None], read: Callable[[str | None], str | None]
) -> dict[str, Metrics]:
    counts: dict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    for sample, text in zip(samples, given, strict=True):
        counts[sample.columns["category"]][sample.columns["label"], read(text)] += 1
    return {split: _metrics(count) for split, count in counts.items()}


def _metrics(count: Counter[tuple[str, str | None]]) -> Metrics:
    """`count` is keyed by (label, what the answer said)."""
    hits = count["yes", "yes"]
    said_yes = hits + count["no", "yes"]
    are_yes = hits + count["yes", "no"] + count["yes", None]
    return {
        "accuracy": (hits + count["no", "no"]) / count.total(),
        "precision": hits / said_yes if hits else 0.0,
        "recall": hits / are_yes if hits else 0.0,
        "f1": 2 * hits / (said_yes + are_yes) if hits else 0.0,
        "yes_ratio": said_yes / count.total(),
    }


def _mean(groups: Mapping[str, Metrics]) -> Metrics:
    names = next(iter(groups.values()))
    return {name: fmean(metrics[name] for metrics in groups.values()) for name in names}
