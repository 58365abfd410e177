"""Tests a model that was trained for the loop, beside the untuned one. Replies are saved.

python benchmarks/loop_scores.py DATA runs/small-volcano/model runs/small-volcano/scores
"""

import argparse
import asyncio
import json
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from small_volcano import TOKENS
from swapped_captions import captions
from verify import SavedReplies, cells, for_each, relative, share

from volcano_ray import Conversation, Generator, Replica, Sampling, Turn
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.images import load_image
from volcano_ray.core.settings import CPU_MODEL
from volcano_ray.eval.scoring.statistics import Unit, measure
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks.chair import QUESTION, Chair
from volcano_ray.eval.tasks.pope.question_files import read_questions
from volcano_ray.methods import BUILT_IN
from volcano_ray.methods.volcano.decide import choose

Result = dict[str, Any]


class Photo(NamedTuple):
    """With all that is asked about it, so that it is encoded once."""

    file: Path
    twins: list[tuple[str, str]]  # a true caption, and the same with one object swapped
    labels: dict[str, str]  # by POPE's question


async def answers(model: Generator, photo: Photo, rule: str | None) -> Result:
    """With no `rule`, there is no loop."""
    image, sampling = load_image(str(photo.file)), Sampling(max_new_tokens=TOKENS)

    def chat(question: str) -> Conversation:
        return Conversation((Turn("user", question, (image,)),))

    async def looped(question: str) -> Result:
        initial = await BUILT_IN["direct"].function(model, chat(question), sampling)
        options = {"decide": rule} if rule else {"max_rounds": 0}
        final = await BUILT_IN["volcano"].function(
            model, chat(question), sampling, initial, **options
        )
        return final.trace | {"final": final.text}

    async def picks(true: str, false: str) -> dict[str, bool]:
        short = Sampling(max_new_tokens=4)
        _, votes = await choose(model, chat(QUESTION), short, false, true, "both-orders")
        return {vote["revision_is"]: vote["choice"] == vote["revision_is"] for vote in votes}

    description, pope, decided = await asyncio.gather(
        looped(QUESTION),
        asyncio.gather(*map(looped, photo.labels)),
        asyncio.gather(*(picks(*twins) for twins in photo.twins)),
    )
    return {"description": description, "pope": pope, "picks": decided}


class Scores:
    def __init__(self, data: Path, *, validation: int | None) -> None:
        """`validation` takes so many of train2017's last photos, in place of val2014's."""
        folder = data / ("coco/train2017" if validation else "coco/val2014")
        truth = data / ("coco/train2017_objects.json" if validation else "chair/gt_objects.json")
        synonyms = str(data / "chair/synonyms.txt")
        self._task = Chair(Sources(data=str(truth), images=str(folder), synonyms=synonyms))
        samples = sorted(self._task.read(with_images=True).samples, key=lambda each: each.images)
        self._samples = samples[-(validation or 0) :]
        self.photos = [Photo(folder / str(each.images[0]), [], {}) for each in self._samples]
        if not validation:
            by_name = {photo.file.name: photo for photo in self.photos}
            for true, twin in pairwise(captions(data, tuning=False)):
                if twin.swapped:
                    by_name[twin.photo.name].twins.append((true.text, twin.text))
            for each in read_questions(str(data / "pope/with_images"), with_images=False).samples:
                by_name[each.columns["image"]].labels[each.messages[0].text] = each.columns["label"]

    def chair(self, untuned: Sequence[Result], tuned: Sequence[Result]) -> Iterator[list[str]]:
        """descriptions | CHAIRs | CHAIRi | recall | words"""

        def texts(results: Sequence[Result], key: str) -> dict[Any, str]:
            pairs = zip(self._samples, results, strict=True)
            return {sample.id: each["description"][key] for sample, each in pairs}

        def units(answers: dict[Any, Any]) -> list[Unit]:
            return list(self._task.units(self._samples, answers, {}))

        final = units(texts(tuned, "final"))
        recall = measure(Chair.metrics, (unit.counts for unit in final))["recall"]
        cut = self._task.cut_short(self._samples, texts(untuned, "initial"), recall)
        controls = {
            "untuned": units(texts(untuned, "initial")),
            "untuned, cut to the final recall": units(dict(cut)),
            "initial": units(texts(tuned, "initial")),
        }
        for name, each in (controls | {"final": final}).items():
            yield [name, *cells(Chair.metrics, each)]
        for name, each in controls.items():
            yield [f"final, % of {name}", *relative(final, each)]

    def short(self, untuned: Sequence[Result], tuned: Sequence[Result]) -> Iterator[list[str]]:
        """model | decide, A | decide, B | POPE, initial | POPE, final"""
        for name, results in (("untuned", untuned), ("tuned", tuned)):
            pairs = list(zip(self.photos, results, strict=True))
            picks = [(photo.file, pick) for photo, each in pairs for pick in each["picks"]]
            asked = [
                (photo.file, question, label, said)
                for photo, each in pairs
                for (question, label), said in zip(photo.labels.items(), each["pope"], strict=True)
            ]
            row = [share([(file, pick[letter]) for file, pick in picks]) for letter in "AB"]
            for key in ("initial", "final"):
                row.append(
                    share([(f, read_yes_no(s[key], q) == right) for f, q, right, s in asked])
                )
            yield [name, *row]


def main(options: argparse.Namespace) -> None:
    scores = Scores(options.data, validation=options.validation)
    options.out.mkdir(parents=True, exist_ok=True)

    def results(model: str, rule: str | None) -> list[Result]:
        load = cache(lambda: Replica(model).generator)
        saved = SavedReplies(options.out / f"{Path(model).name}.jsonl", load)
        return for_each(scores.photos, lambda photo: answers(saved, photo, rule))

    untuned, tuned = results(CPU_MODEL, None), results(options.model, options.decide)
    (options.out / f"{Path(options.model).name}-{options.decide}.json").write_text(
        json.dumps(tuned)
    )
    for table in (scores.chair,) if options.validation else (scores.chair, scores.short):
        print(f"\n| {table.__doc__} |")
        for line in table(untuned, tuned):
            print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--decide", default="random-order", help="the loop's rule")
    parser.add_argument("--validation", type=int, help="use the last N photos of train2017")
    main(parser.parse_args())
