"""Makes the tables on `verify` and `check`. Replies are saved, so each is paid for once.

python benchmarks/verify.py DATA runs/verify --model HuggingFaceTB/SmolVLM-500M-Instruct
"""

import argparse
import asyncio
import hashlib
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import hardware
from quality import shown, table_parser
from swapped_captions import Caption, captions

from volcano_ray import Replica
from volcano_ray.core.chat import Completion, Conversation, Generator, Request, Sampling, Turn
from volcano_ray.core.images import load_image
from volcano_ray.core.trace import Claim
from volcano_ray.eval.scoring.objects import ObjectFinder
from volcano_ray.eval.scoring.statistics import Metrics, Unit, intervals, measure, ratio
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks.chair import QUESTION, Chair
from volcano_ray.methods import BUILT_IN
from volcano_ray.methods.claims import (
    CHECK_MIN_SUPPORT,
    VERIFY_MIN_SUPPORT,
    Checked,
    check_text,
    verify_text,
)

THRESHOLDS = sorted({0.3, 0.7, 0.9, CHECK_MIN_SUPPORT, VERIFY_MIN_SUPPORT})
_TOKENS, _PHOTOS_AT_ONCE = 200, 24
_BINS = (0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.01)


async def describe(model: Generator, photo: Path, mode: str = "direct") -> str:
    sampling = Sampling(max_new_tokens=_TOKENS)
    return (await BUILT_IN[mode].function(model, _chat(photo, QUESTION), sampling)).text


async def verify(model: Generator, photo: Path, min_support: float = VERIFY_MIN_SUPPORT) -> Checked:
    text = await describe(model, photo)
    return await verify_text(model, _chat(photo, QUESTION), text, min_support=min_support)


async def check(model: Generator, caption: Caption) -> Checked:
    return await check_text(model, _chat(caption.photo, ""), caption.text)


def _chat(photo: Path, question: str) -> Conversation:
    return Conversation((Turn("user", question, (load_image(str(photo)),)),))


def for_each[T, R](items: Sequence[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
    async def together() -> list[R]:
        room = asyncio.Semaphore(_PHOTOS_AT_ONCE)

        async def one(item: T) -> R:
            async with room:
                return await work(item)

        return await asyncio.gather(*map(one, items))

    return asyncio.run(together())


class SavedReplies:
    """A Generator that loads the model only for a request that its file does not answer."""

    def __init__(self, file: Path, load: Callable[[], Generator]) -> None:
        self._file, self._load = file, load
        self._saved = dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}

    async def generate(self, request: Request) -> Completion:
        asked = [(chat.question, *(i.digest for i in chat.images)) for chat in request.contexts]
        material = ascii((asked, request.sampling.max_new_tokens, request.continuations))
        if (key := hashlib.sha256(material.encode()).hexdigest()) not in self._saved:
            done = await self._load().generate(request)
            self._saved[key] = done.text, done.finish, done.scores
            with self._file.open("a") as file:
                print(json.dumps([key, self._saved[key]]), file=file)
        text, finish, scores = self._saved[key]
        return Completion(text, finish, 0, 0, scores=tuple(scores))


def cells(metrics: Metrics, units: Sequence[Unit]) -> list[str]:
    values = measure(metrics, (unit.counts for unit in units))
    ranges = intervals(metrics, units, set(values) - {"length"})
    return [shown(name, value, ranges[name]) for name, value in values.items()]


def share(outcomes: Sequence[tuple[Path, bool]]) -> str:
    units = [Unit("", str(photo), "", (), ok, {"ok": ok, "all": 1}) for photo, ok in outcomes]
    return "".join(cells(lambda totals: {"ok": ratio(totals["ok"], totals["all"])}, units))


def relative(units: Sequence[Unit], baseline: Sequence[Unit]) -> list[str]:
    """Each metric as a percentage of the baseline's, with photos drawn again in pairs.

    The product's intervals stay within single photos' figures, which a ratio can exceed.
    """
    draws = np.random.default_rng(0).integers(len(units), size=(2000, len(units)))

    def cell(count: str) -> str:
        ours, theirs = (np.array([u.counts[count] for u in run]) for run in (units, baseline))
        drawn = ratio(ours[draws].sum(1), theirs[draws].sum(1))
        ends = np.nanpercentile(drawn, [2.5, 97.5]).tolist()
        return shown(count, float(ratio(ours.sum(), theirs.sum())), ends)

    return [cell("with_false"), "", cell("found"), cell("words")]


class Tables:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, data = options, options.data
        self._load = cache(lambda: Replica(options.model, threads=options.threads).generator)
        options.out.mkdir(parents=True, exist_ok=True)
        self._model = SavedReplies(options.out / f"{Path(options.model).name}.jsonl", self._load)
        folder = data / ("coco/train2017" if options.tuning else "coco/val2014")
        truth = data / (
            "coco/train2017_objects.json" if options.tuning else "chair/gt_objects.json"
        )
        synonyms = data / "chair/synonyms.txt"
        self._task = Chair(Sources(data=str(truth), images=str(folder), synonyms=str(synonyms)))
        samples = self._task.read(with_images=True).samples
        self._samples = sorted(samples, key=lambda each: int(each.id))[: options.photos]
        self._photos = [folder / str(sample.images[0]) for sample in self._samples]
        self._truth: Mapping[str, list[str]] = json.loads(truth.read_text())
        self._finder = ObjectFinder(synonyms.read_text(), official=False)

    def _units(self, texts: Sequence[str]) -> list[Unit]:
        answers = {sample.id: text for sample, text in zip(self._samples, texts, strict=True)}
        return list(self._task.units(self._samples, answers, {}))

    def _described(self, mode: str = "direct") -> list[str]:
        return for_each(self._photos, lambda photo: describe(self._model, photo, mode))

    def _verified(self, min_support: float = VERIFY_MIN_SUPPORT) -> list[Checked]:
        return for_each(self._photos, lambda photo: verify(self._model, photo, min_support))

    def _cut_short(self, like: Sequence[Unit]) -> list[Unit]:
        """`direct`'s captions, cut to the recall of `like`."""
        answers = {s.id: text for s, text in zip(self._samples, self._described(), strict=True)}
        recall = measure(Chair.metrics, (unit.counts for unit in like))["recall"]
        cut = self._task.cut_short(self._samples, answers, recall)
        return list(self._task.units(self._samples, cut, {}))

    @cached_property
    def _checked(self) -> list[tuple[Caption, list[Claim]]]:
        """Of a swapped caption, only the claims that name the absent object."""
        asked = captions(self._options.data, tuning=self._options.tuning)
        found = []
        checked = for_each(asked, lambda caption: check(self._model, caption))
        for caption, each in zip(asked, checked, strict=True):
            start, end = caption.swapped or (0, len(caption.text))
            found.append(
                (caption, [c for c in each.claims if c["start"] < end and c["end"] > start])
            )
        return found

    def chair(self) -> Iterator[list[str]]:
        """mode | CHAIRs | CHAIRi | recall | words"""
        direct, ours = (
            self._units(self._described()),
            self._units([c.text for c in self._verified()]),
        )
        controls = {
            "direct": direct,
            "direct, cut to verify's recall": self._cut_short(ours),
        }
        for name, units in (controls | {"verify": ours}).items():
            yield [name, *cells(Chair.metrics, units)]
        for name, units in controls.items():
            yield [f"verify, % of {name}", *relative(ours, units)]

    def vcd(self) -> Iterator[list[str]]:
        """mode | CHAIRs | CHAIRi | recall | words"""
        direct, vcd = (self._units(self._described(mode)) for mode in ("direct", "vcd"))
        yield ["vcd", *cells(Chair.metrics, vcd)]
        yield ["vcd, % of direct", *relative(vcd, direct)]

    def trade(self) -> Iterator[list[str]]:
        """--min-support | CHAIRs | CHAIRi | recall | words"""
        for threshold in THRESHOLDS:
            units = self._units([each.text for each in self._verified(threshold)])
            yield [str(threshold), *cells(Chair.metrics, units)]

    def check(self) -> Iterator[list[str]]:
        """--min-support | swapped object flagged | true captions with nothing flagged"""
        for threshold in THRESHOLDS:
            flags = [(c, any(x["support"] < threshold for x in cs)) for c, cs in self._checked]
            yield [
                str(threshold),
                share([(each.photo, flagged) for each, flagged in flags if each.swapped]),
                share([(each.photo, not flagged) for each, flagged in flags if not each.swapped]),
            ]

    def calibration(self) -> Iterator[list[str]]:
        """text | support | objects | mean support | share that are there"""
        own = {
            (photo, claim["support"], named[0]): set(named) <= set(self._truth[str(sample.id)])
            for photo, sample, each in zip(
                self._photos, self._samples, self._verified(), strict=True
            )
            for claim in each.claims
            if (named := self._finder.find(claim["text"]))
        }
        labelled = {
            "own descriptions": [(photo, support, ok) for (photo, support, _), ok in own.items()],
            "COCO's captions": [
                (caption.photo, claim["support"], not caption.swapped)
                for caption, claims in self._checked
                for claim in claims
            ],
        }
        for name, objects in labelled.items():
            for low, high in pairwise(_BINS):
                if some := [each for each in objects if low <= each[1] < high]:
                    mean = sum(support for _, support, _ in some) / len(some)
                    there = share([(photo, ok) for photo, _, ok in some])
                    span = f"{low} to {min(high, 1)}"
                    yield [name, span, str(len(some)), f"{100 * mean:.1f}", there]

    def time(self) -> Iterator[list[str]]:
        """machine | photos | direct, seconds | verify, seconds | ratio"""
        engine: Any = self._load()
        photos = self._photos[: self._options.timed_photos]
        for_each(self._photos[-1:], lambda photo: verify(engine, photo))  # to warm up

        def seconds(work: Callable[[Generator, Path], Awaitable[Any]]) -> float:
            engine.clear_caches()
            started = time.perf_counter()
            for_each(photos, lambda photo: work(engine, photo))
            return time.perf_counter() - started

        direct, ours = seconds(describe), seconds(verify)
        machine = hardware(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        yield [machine, str(len(photos)), f"{direct:.1f}", f"{ours:.1f}", f"{ours / direct:.2f}"]


def main() -> None:
    parser = table_parser(Tables, __doc__)
    parser.add_argument("--tuning", action="store_true", help="use the photos that were tuned on")
    parser.add_argument("--photos", type=int, default=120)
    parser.add_argument("--timed-photos", type=int, default=24)
    options = parser.parse_args()
    tables = Tables(options)
    for name in options.tables:
        table = getattr(tables, name)
        print(f"\n{name}\n| {table.__doc__} |")
        for line in table():
            print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
