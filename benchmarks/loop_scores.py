"""How well a model does each stage of the loop, on POPE-style questions about annotated photos."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from volcano_ray import Conversation, MethodSettings, Replica, Sampling, Turn
from volcano_ray.builders.coco import Annotations
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.images import load_image
from volcano_ray.eval.scoring.objects import ObjectFinder
from volcano_ray.eval.scoring.statistics import Totals, Unit, difference, intervals, measure, ratio
from volcano_ray.eval.tasks.pope.question_files import read_questions
from volcano_ray.methods.volcano.decide import choose

Answers = list[dict[str, Any]]
_OF_ASKED = ("initial", "final", "decide_A", "decide_B")
_SHARES = (*_OF_ASKED, "named_and_there")


def answers(
    model: str, folders: Sequence[Path], photos: Path, saved: Path, *, loop: bool
) -> Answers:
    """Each distinct question's trace, and the model's choices between `Yes.` and `No.`."""
    if not saved.exists():
        rows = [
            {"asked": sample.messages[0].text, **sample.columns}
            for folder in folders
            for sample in read_questions(str(folder), with_images=False).samples
        ]
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # its memory ends with it
            saved.write_text(process.submit(_answer, model, rows, photos, loop).result())
    return json.loads(saved.read_text())


def _answer(model: str, rows: Answers, photos: Path, loop: bool) -> str:
    replica = Replica(model)
    settings = MethodSettings(mode="volcano", max_rounds=3 * loop, max_new_tokens=64)
    short = Sampling(max_new_tokens=4)

    async def one(row: dict[str, Any]) -> dict[str, Any]:
        chat = Conversation((Turn("user", row["asked"], (load_image(photos / row["image"]),)),))
        right, wrong = ("Yes.", "No.") if row["label"] == "yes" else ("No.", "Yes.")
        answer, (_, votes) = await asyncio.gather(
            replica.answer(chat, settings),
            choose(replica.generator, chat, short, wrong, right, "both-orders"),
        )
        picks = {f"decide_{v['revision_is']}": v["choice"] == v["revision_is"] for v in votes}
        return row | answer.trace | {"final": answer.text, "picks": picks}

    async def everything() -> Answers:
        return await asyncio.gather(*map(one, sorted(rows, key=lambda row: row["image"])))

    return json.dumps(asyncio.run(everything()))


class Scorer:
    def __init__(self, data: Path) -> None:
        self._annotations = Annotations([str(data / "coco/instances_subset.json")])
        self._finder = ObjectFinder((data / "chair/synonyms.txt").read_text(), official=False)

    def scores(self, rows: Answers) -> dict[str, Any]:
        units = [_unit(row, self._counts(row)) for row in rows]
        values = measure(_metrics, (u.counts for u in units))
        ranges = intervals(_metrics, units, _SHARES)
        sizes = {"questions": len(rows), "photos": len({row["image"] for row in rows})}
        return sizes | {name: [value, *(ranges[name] or ())] for name, value in values.items()}

    def _counts(self, row: Mapping[str, Any]) -> dict[str, float]:
        counts = {"asked": 1, **{key: _is_right(row, key) for key in ("initial", "final")}}
        if row["rounds"]:
            photo = self._annotations.find(row["image"])
            assert photo
            claims = re.sub(r"[^.]*\b(no|not)\b[^.]*", "", row["rounds"][0]["feedback"])
            named = set(self._finder.find(claims))
            counts |= {"critiques": 1, "named": len(named), "there": len(named & {*photo.things})}
        return counts | row["picks"]


def merit(scores: Mapping[str, Any]) -> float:
    """Final accuracy, and decide's in its worse position."""
    return scores["final"][0] + min(scores["decide_A"][0], scores["decide_B"][0])


def gain(before: Answers, after: Answers) -> dict[str, Any]:
    """The final answers of `after` against the initial ones of `before`."""
    old, new = (
        [_unit(row, {"asked": 1, "final": _is_right(row, key)}) for row in rows]
        for rows, key in ((before, "initial"), (after, "final"))
    )
    compared = difference(_metrics, old, new, _SHARES)
    return compared | {"metrics": compared["metrics"]["final"]}


def _is_right(row: Mapping[str, Any], key: str) -> bool:
    return read_yes_no(row[key], row["question"]) == row["label"]


def _unit(row: Mapping[str, Any], counts: Mapping[str, float]) -> Unit:
    return Unit("", row["image"], row["question"], (), bool(counts["final"]), counts)


def _metrics(totals: Totals) -> dict[str, Any]:
    return {name: ratio(totals[name], totals["asked"]) for name in _OF_ASKED} | {
        "objects_named": ratio(totals["named"], totals["critiques"]),
        "named_and_there": ratio(totals["there"], totals["named"]),
    }
