"""Each workload's questions, from real files or generated."""

from __future__ import annotations

import json
import os
import random
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import numpy as np
import PIL.Image
from workloads import Question

from volcano_ray.core.phrases import DESCRIBE, SHORT_ANSWER, is_there

THINGS = (
    "person, car, chair, dining table, cup, bottle, bowl, handbag, truck, bench, backpack, book, "
    "sink, clock, dog, cat, knife, couch, bus, umbrella, tie, bed, train, vase, spoon, laptop"
).split(", ")
OPEN_QUESTIONS = (
    "Describe this image in detail.",
    "What is happening in this picture, and where was it taken?",
    "Which objects are in the foreground, and what colours do they have?",
    "How many people are there, and what are they doing?",
)
DESCRIPTION = (  # with its question and their markers, about 130 tokens
    "The image shows an everyday scene in soft light. There is a {thing} near the centre, clearly "
    "visible and turned a little to the left. Behind it stands a low wall with several small "
    "objects on top, and a window lets in the light from the right side. The ground is clean and "
    "even, with a few shadows across it. In the background there are some trees and a part of a "
    "building, which are not in focus. The colours are warm, and the whole picture gives a calm "
    "and friendly feeling of a quiet day in a small town."
)
_ROUNDS = (1, 2, 1, 2, 1, 1, 3, 1, 1, 2, 1, 3, 1, 1, 2, 1, 1, 3, 2, 1)  # 60, 25 and 15%
_POPE_IMAGES, _POPE_DISTINCT, _POPE_PER_IMAGE = 500, 5127, 18
_CHECKS_PER_IMAGE = 10


def generate_photos(folder: Path, count: int, seed: int = 0) -> list[str]:
    """Distinct 640x480 JPEGs, about as large on disk as photographs."""
    draw = np.random.default_rng(seed)
    paths = [str(folder / f"{seed}-{index}.jpg") for index in range(count)]
    for path in paths:
        coarse = PIL.Image.fromarray(draw.integers(0, 256, (60, 80, 3), dtype=np.uint8))
        coarse.resize((640, 480), PIL.Image.Resampling.BICUBIC).save(path, quality=90)
    return paths


def for_photos(workload: str, photos: list[str]) -> list[Question]:
    if workload == "pope-loop":
        return [each for index, photo in enumerate(photos) for each in _like_pope(index, photo)]
    if workload == "check":
        return [
            Question(photo, _is_there(thing))
            for index, photo in enumerate(photos)
            for thing in random.Random(index).sample(THINGS, _CHECKS_PER_IMAGE)
        ]
    if workload == "snowball":
        return [
            Question(photo, _is_there(thing), history=(DESCRIBE, DESCRIPTION.format(thing=thing)))
            for photo, thing in zip(photos, cycle(THINGS))
        ]
    return list(map(Question, photos, cycle(OPEN_QUESTIONS), cycle(_ROUNDS)))


def from_files(workload: str, data: str | None, images: str, count: int) -> list[Question]:
    """`data` is POPE's files for `pope-loop`, and MMHal-Bench's template for the open questions."""
    if data and workload == "pope-loop":
        from volcano_ray.eval.tasks.pope.question_files import read_questions

        read = read_questions(data, images=images)
        by_photo = defaultdict(list)
        for sample in read.samples:
            path = str(read.locate(sample.images[0]))
            by_photo[path].append(Question(path, sample.messages[-1].text))
        present = [group for path, group in by_photo.items() if os.path.exists(path)]
        return [question for group in present[:count] for question in group]
    if data and workload in ("open-loop", "single"):
        records = json.loads(Path(data).read_bytes())
        asked = [(Path(images, Path(r["image_src"]).name), r["question"]) for r in records]
        asked = [(path, text) for path, text in asked if path.exists()][:count]
        return [Question(str(p), text, n) for (p, text), n in zip(asked, cycle(_ROUNDS))]
    return for_photos(workload, [str(path) for path in sorted(Path(images).glob("*.jpg"))[:count]])


def _is_there(thing: str) -> str:
    return f"{is_there(thing)}\n{SHORT_ANSWER}"


def _like_pope(index: int, photo: str) -> list[Question]:
    """Eighteen questions, of which as many are distinct as in the published files."""
    distinct = (index + 1) * _POPE_DISTINCT // _POPE_IMAGES - index * _POPE_DISTINCT // _POPE_IMAGES
    things = cycle(random.Random(index).sample(THINGS, distinct))
    return [Question(photo, _is_there(next(things))) for _ in range(_POPE_PER_IMAGE)]
