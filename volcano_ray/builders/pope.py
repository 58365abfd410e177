"""POPE's three splits (Li et al., EMNLP 2023) for any annotated photos."""

import random
from functools import partial
from typing import Any

from volcano_ray.builders.build import building, digest
from volcano_ray.builders.coco import Annotations, Photo, Statistics
from volcano_ray.builders.sources import Sources
from volcano_ray.builders.teacher import Dropped
from volcano_ray.core import phrases
from volcano_ray.eval.scoring.task import json_lines
from volcano_ray.eval.tasks.pope.question_files import SPLITS
from volcano_ray.runtime.watcher import Watcher


def build_pope(sources: Sources, out: str | None, watcher: Watcher) -> dict[str, Any]:
    annotations = Annotations([sources.data, *sources.annotations])
    drops: dict[str, str] = {}
    photos = annotations.photos_in(sources.image_folder, sources.limit, drops.__setitem__)
    statistics, pairs = annotations.statistics(), sources.pairs
    chosen = {"data": digest([photos, statistics]), "pairs": pairs, "seed": sources.seed}
    with building("build-pope", chosen, drops.items(), out, None, watcher) as build:
        made = build.make("photos", partial(_choose, statistics, pairs, sources.seed), photos)
        files = {}
        for split in SPLITS if made else ():
            asked = [
                {"image": file, "text": phrases.is_there(thing), "label": label}
                for file, things in made.items()
                for pair in zip(things["present"], things[split], strict=True)
                for thing, label in zip(pair, ("yes", "no"), strict=True)
            ]
            rows = ({"question_id": number, **row} for number, row in enumerate(asked, 1))
            files[f"pope_{split}.json"] = json_lines(rows)
        questions = 2 * len(SPLITS) * sum(len(things["present"]) for things in made.values())
        return build.finish(len(photos) + len(drops), files, photos=len(made), questions=questions)


async def _choose(
    statistics: Statistics, pairs: int, seed: int, photo: Photo, _: object
) -> dict[str, list[str]]:
    """Picks a photo's objects for each split.

    As many absent objects as present ones, so that half of the answers are yes.
    """
    absent = statistics.absent(photo)
    if not absent:
        raise Dropped("every category is in the photo")
    draw = random.Random(f"{seed} {photo.file}")
    present = draw.sample(photo.things, min(pairs, len(photo.things), len(absent)))
    adversarial: list[str] = []
    for thing in present:
        companions = statistics.companions(thing, absent)
        adversarial.append(next(other for other in companions if other not in adversarial))
    return {
        "present": present,
        "random": draw.sample(absent, len(present)),
        "popular": absent[: len(present)],
        "adversarial": adversarial,
    }
