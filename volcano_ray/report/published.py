"""The papers' rows, for runs whose data and scoring are the full official ones."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from volcano_ray.data.photos import image_stem
from volcano_ray.eval.tasks.pope.question_files import plain_question

_MODELS = ("LLaVA-1.5 7B", "LLaVA-1.5 13B", "Volcano 7B", "Volcano 13B")


class Published(NamedTuple):
    fingerprints: tuple[str, ...]  # of the official questions
    metrics: tuple[str, ...]
    rows: Mapping[str, tuple[float, ...]]
    judge: str | None = None


def _volcano_s(*rows: tuple[float, ...]) -> dict[str, tuple[float, ...]]:
    return {f"{model} (Lee et al., 2024)": row for model, row in zip(_MODELS, rows, strict=True)}


_PUBLISHED = {
    "pope": Published(
        ("fc3fc8de52490fc5", "db91b1e4605a503f"),
        ("accuracy", "f1"),
        _volcano_s((0.869, 0.859), (0.870, 0.859), (0.882, 0.877), (0.883, 0.877)),
    ),
    "mmhal": Published(
        ("2f6e39b544ed6dc5",),
        ("score", "hallucination_rate"),
        _volcano_s((2.42, 0.55), (2.54, 0.52), (2.60, 0.49), (2.64, 0.48)),
        judge="gpt-4-0314",
    ),
    "mmvet": Published(
        ("5318cc134e833e92",),
        ("score",),
        _volcano_s((31.2,), (36.1,), (32.0,), (38.0,)),
        "gpt-4-0613",
    ),
    "mmbench": Published(
        ("3eee41b7bcc8dbd3",), ("accuracy",), _volcano_s((0.599,), (0.677,), (0.623,), (0.694,))
    ),
    "snowball": Published(
        ("ec3446ed7918b85e",),
        ("accuracy", "flip_rate", "weak_flip_rate"),
        {"LLaVA-1.5 7B (Zhong et al., 2024)": (0.150, 0.782, 0.813)},
    ),
    "wpi": Published(
        ("58a0d5388a466782",), ("accuracy",), {"LLaVA-1.5 7B (Zhong et al., 2024)": (0.928,)}
    ),
}


def fingerprint(task: str, units: Iterable[Mapping[str, Any]]) -> str:
    """A digest of the questions, by which the full official set is known.

    MMBench's photos have no names, so its ids stand for them.
    """
    asked = sorted(
        (
            str(unit["id"]) if task == "mmbench" else image_stem(unit["image"]),
            plain_question(unit["question"]),
        )
        for unit in units
        if unit["headline"]
    )
    return hashlib.sha256(ascii(asked).encode()).hexdigest()[:16]


def published_rows(
    summary: Mapping[str, Any], units: Iterable[Mapping[str, Any]]
) -> dict[str, dict[str, float]]:
    known, judge = _PUBLISHED.get(summary["task"]), summary.get("judge") or {}
    if not known or not summary["official"] or known.judge not in (None, judge.get("model")):
        return {}
    is_whole = known.metrics[0] in summary["official"] and (
        summary["task"] != "snowball" or "flip_rate" in summary["official"]
    )
    if not is_whole or fingerprint(summary["task"], units) not in known.fingerprints:
        return {}
    return {name: dict(zip(known.metrics, row, strict=True)) for name, row in known.rows.items()}
