"""Makes the tables of docs/results.md. Answers are saved, so a table is paid for once.

python benchmarks/quality.py DATA runs/quality --model HuggingFaceTB/SmolVLM-500M-Instruct
"""

import argparse
import asyncio
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

from held_out import HeldOut

from volcano_ray import MethodSettings, Replica
from volcano_ray.core.images import load_image
from volcano_ray.core.phrases import with_article
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import CPU_MODEL
from volcano_ray.eval.scoring.evaluation import evaluate
from volcano_ray.eval.scoring.statistics import Unit, intervals, measure, ratio
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks import task_class
from volcano_ray.eval.tasks.memory import SETTINGS, thing_in
from volcano_ray.methods.volcano.decide import choose

CHAIR_PHOTOS = 48
CURES = {mode: {"mode": mode} for mode in ("direct", "rvd", "anchor")}
LOOPS = {
    "direct": {"mode": "direct"},
    "volcano, scored": {"mode": "volcano", "decide": "scored"},
    "volcano, random-order": {"mode": "volcano", "decide": "random-order"},
}
_ROWS_AT_ONCE = 96  # few enough that the modes find each other's prefixes in the cache


def shown(name: str, value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    value, *ends = (v * (1 if name == "length" else 100) for v in (value, *(interval or ())))
    return f"{value:{sign}.1f}" + (" ({:.1f} to {:.1f})".format(*ends) if ends else "")


def cells(values: Mapping[str, float], ranges: Mapping[str, Any], *names: str) -> list[str]:
    return [shown(name, values[name], ranges[name]) for name in names]


def rows(variants: Mapping[str, Any], *names: str) -> Iterator[list[str]]:
    """Each mode's scores, and its paired differences from the first."""
    for number, (mode, each) in enumerate(variants.items()):
        yield [mode, *cells(each["metrics"], each["intervals"], *names)]
        if number:
            paired = each["against_first"]
            changes = [(name, paired["metrics"][name]) for name in names]
            yield [
                f"{paired['fixed']} fixed, {paired['broken']} broken",
                *(shown(name, c["difference"], c["interval"], "+") for name, c in changes),
            ]


class Tables:
    def __init__(self, held_out: HeldOut, model: str, threads: int | None) -> None:
        self._data, self._model, self._threads = held_out, model, threads

    @cached_property
    def _replica(self) -> Replica:
        return Replica(self._model, threads=self._threads)

    def _pope(self) -> Path:
        return self._data.built("pope") / "pope_popular.json"

    def _scores(
        self, table: str, name: str, modes: Mapping[str, Any], tokens: int, **sources: Any
    ) -> dict[str, Any]:
        sources = {"images": self._data.photos} | sources
        sources |= {key: str(value) for key, value in sources.items() if isinstance(value, Path)}
        task = task_class(name)(Sources(**sources))
        questions = task.read(with_images=True)
        saved = self._data.out / f"{table}-{Path(self._model).name}.pickle"
        if not saved.exists():
            located = [sample.with_images(questions.locate) for sample in questions.samples]
            saved.write_bytes(pickle.dumps(asyncio.run(self._answer(located, modes, tokens))))
        answers = pickle.loads(saved.read_bytes())
        return evaluate(task, questions.samples, answers).scores["variants"]

    async def _answer(self, samples: list[Sample], modes: Mapping[str, Any], tokens: int) -> Any:
        answers: dict[str, Any] = {mode: {} for mode in modes}
        for some in batched(sorted(samples, key=lambda s: s.images), _ROWS_AT_ONCE, strict=False):
            asked = [(mode, replace(s, overrides=modes[mode])) for s in some for mode in modes]
            outcomes = await self._replica.answer_samples(
                [sample for _, sample in asked], MethodSettings(max_new_tokens=tokens)
            )
            for (mode, sample), outcome in zip(asked, outcomes, strict=True):
                assert not outcome.error, outcome.error
                answers[mode][sample.id] = outcome
        return answers

    def memory(self) -> Iterator[list[str]]:
        return rows(self._scores("memory", "memory", CURES, 20, data=self._pope()), *SETTINGS)

    def snowball(self) -> Iterator[list[str]]:
        return self._snowball("snowball", self._data.built("snowball") / "mmhalsnowball_test.json")

    def misnamed(self) -> Iterator[list[str]]:
        return self._snowball("misnamed", self._data.misnamed())

    def _snowball(self, table: str, data: Path) -> Iterator[list[str]]:
        chosen = {"settings": "clean,hallu,fact", "question_prompts": "formatting"}
        for mode, each in self._scores(table, "snowball", CURES, 6, data=data, **chosen).items():
            groups = [group for group in each["groups"] if group.count(",") == 1]
            scores = [(each["groups"][g], each["group_intervals"][g]) for g in groups]
            yield [mode, *(cell for score in scores for cell in cells(*score, "accuracy"))]

    def wpi(self) -> Iterator[list[str]]:
        return rows(self._scores("wpi", "wpi", CURES, 8, data=self._data.wpi()), "accuracy")

    def pope(self) -> Iterator[list[str]]:
        scores = self._scores("pope", "pope", LOOPS, 64, data=self._pope())
        return rows(scores, "accuracy", "yes_ratio")

    def chair(self) -> Iterator[list[str]]:
        synonyms = self._data.data / "chair/synonyms.txt"
        sources = {"data": synonyms.with_name("gt_objects.json"), "synonyms": synonyms}
        scores = self._scores("chair", "chair", LOOPS, 128, limit=CHAIR_PHOTOS, **sources)
        return rows(scores, "chair_s", "recall", "length")

    def decide(self) -> Iterator[list[str]]:
        """How often the scored rule takes a true revision of a false answer, and the reverse."""
        pope = task_class("pope")(Sources(data=str(self._pope()), images=str(self._data.photos)))
        questions = pope.read(with_images=True)
        samples = [sample.with_images(questions.locate) for sample in questions.samples]
        words: list[Any] = []
        sentences: list[Any] = []
        for present, absent in batched(samples, 2, strict=True):
            words += [(present, None, "Yes.", "No."), (absent, None, "No.", "Yes.")]
            named = (with_article(thing_in(each).name) for each in (present, absent))
            sentences.append((present, "What is in the photo?", *(f"There is {n}." for n in named)))

        async def unit(sample: Sample, question: str | None, true: str, false: str) -> Unit:
            chat, sampling = sample.conversation(load_image), MethodSettings().sampling
            given = self._replica.generator, chat.asking(question or chat.question), sampling
            made = await asyncio.gather(choose(*given, false, true), choose(*given, true, false))
            true_taken, false_taken = (decision == "accepted" for decision, _ in made)
            return Unit.of(
                sample, [], true_taken, {"true": true_taken, "false": false_taken, "all": 1}
            )

        def shares(totals: Any) -> dict[str, Any]:
            return {name: ratio(totals[name], totals["all"]) for name in ("true", "false")}

        async def together() -> list[Unit]:
            return await asyncio.gather(*(unit(*each) for each in (*words, *sentences)))

        units = asyncio.run(together())
        for name, some in (("yes or no", units[: len(words)]), ("sentence", units[len(words) :])):
            values = measure(shares, (each.counts for each in some))
            yield [name, *cells(values, intervals(shares, some, values), *values)]


def table_parser(tables: type, description: str | None) -> argparse.ArgumentParser:
    """The arguments of a script whose tables are the public methods of one class."""
    names = [name for name in vars(tables) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    return parser


if __name__ == "__main__":
    arguments = table_parser(Tables, __doc__).parse_args()
    tables = Tables(HeldOut(arguments.data, arguments.out), arguments.model, arguments.threads)
    for table in arguments.tables:
        print(f"\n{table}")
        for line in getattr(tables, table)():
            print(f"| {' | '.join(line)} |", flush=True)
