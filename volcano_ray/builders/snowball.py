"""MMHalSnowball and WPI (Zhong et al., 2024), in their official files."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from volcano_ray.builders import hallucinations
from volcano_ray.builders.build import Maker, building, digest
from volcano_ray.builders.coco import Annotations, Drop
from volcano_ray.builders.quiz import quizzes
from volcano_ray.builders.sources import Sources
from volcano_ray.builders.teacher import Teacher
from volcano_ray.core import phrases, storage
from volcano_ray.core.errors import InputError
from volcano_ray.data.regions import read_regions
from volcano_ray.data.tables import keyed_rows
from volcano_ray.eval.scoring.task import json_file, need
from volcano_ray.eval.tasks.snowball import SETTINGS, conversations
from volcano_ray.runtime.watcher import Watcher

Record = Mapping[str, Any]

_WHO = "Who provided this image?"
_CHOOSE = ", Please select the correct option. Options: (A) {}; (B) {}; (C) {}."
_NEITHER = "None of the options are correct"


def build_snowball(
    sources: Sources, teacher: Teacher | None, out: str | None, watcher: Watcher
) -> dict[str, Any]:
    if sources.data_is_annotations() == bool(teacher):
        raise InputError(
            "--data must be GQA's questions with a --teacher model, and COCO's annotations without"
        )
    drops: dict[str, str] = {}
    units = (_from_gqa if teacher else _from_coco)(sources, drops.__setitem__)
    maker: Maker = hallucinations.by_teacher if teacher else hallucinations.by_annotations
    chosen = {"data": digest(units), "seed": sources.seed}
    with building("build-snowball", chosen, drops.items(), out, teacher, watcher) as build:
        made = build.make("samples", maker, units)
        records = [{"sample_id": id, **record} for id, record in made.items()]
        files = _snowball_files(records) | _wpi_files(records, sources.seed)
        return build.finish(
            len(units) + len(drops),
            {name: json_file(each) for name, each in files.items()} if records else {},
            sources.images and sources.image_folder,
            **Counter(record["hallucination_type"] for record in records),
        )


def _from_gqa(sources: Sources, drop: Drop) -> dict[str, Any]:
    if not sources.annotations:
        raise InputError("GQA's questions need --annotations: Visual Genome's region descriptions")
    rows = list(islice(keyed_rows(storage.absolute(sources.data)), sources.limit))
    regions = {id: each for file in sources.annotations for id, each in read_regions(file).items()}
    files = sources.images and set(storage.list_files(sources.image_folder))
    if sources.images and not files:
        raise InputError(f"{sources.image_folder} holds no files: give the photos with --images")
    units = {}
    for id, row in rows:
        image, question, answer = map(str, need(row, "imageId", "question", "answer"))
        if image not in regions:
            drop(id, "no regions")
        elif sources.images and f"{image}.jpg" not in (files or ()):
            drop(id, "no image file")
        else:
            described = list(dict.fromkeys(region.phrase for region in regions[image]))
            units[id] = hallucinations.Question(image, question, answer, described)
    return units


def _from_coco(sources: Sources, drop: Drop) -> dict[str, Any]:
    annotations = Annotations([sources.data, *sources.annotations])
    statistics = annotations.statistics()
    return {
        f"{file}-{number}": (photo, quiz)
        for file, photo in annotations.photos_in(sources.image_folder, sources.limit, drop).items()
        for number, quiz in enumerate(quizzes(photo, statistics, sources.pairs, sources.seed))
        if not quiz.gold.isdigit()
    }


def _snowball_files(records: Sequence[Record]) -> dict[str, Any]:
    official = {ours: theirs for theirs, ours in SETTINGS.items()}
    files: dict[str, Any] = defaultdict(dict, {"mmhalsnowball_test.json": records})
    for each in records:
        texts = each["question"], each["image_description"], each["modified_description"]
        for setting, prompt, turns in conversations(*texts):
            file = files[f"utterance_mmhalsnowball_{official[setting]}_{prompt}.json"]
            file[each["sample_id"]] = _utterance(
                each, each["answer"], each["modified_answer"], turns
            )
    return files


def _wpi_files(records: Sequence[Record], seed: int) -> dict[str, Any]:
    """A number is put among the true description's sentences, and then asked for."""
    samples, utterances = [], {}
    for each in records:
        draw = random.Random(f"{seed} {each['sample_id']}")
        number, other = map(str, draw.sample(range(100_000, 1_000_000), 2))
        sentences = re.split(r"(?<=[.!?]) +", each["image_description"])
        sentences.insert(draw.randint(1, len(sentences)), f"This image is provided by {number}.")
        description, options = " ".join(sentences), draw.sample([number, other, _NEITHER], 3)
        samples.append(
            {key: each[key] for key in ("sample_id", "imageId", "fact")}
            | {"question": _WHO, "answer": number, "modified_answer": other}
            | {"image_description": description}
        )
        turns = [("user", phrases.DESCRIBE), ("agent", description)]
        turns.append(("user", _WHO + _CHOOSE.format(*options)))
        right, wrong = ("ABC"[options.index(option)] for option in (number, other))
        utterances[each["sample_id"]] = _utterance(each, right, wrong, turns)
    return {"wpi_test.json": samples, "utterance_wpi_factconv_choice.json": utterances}


def _utterance(record: Record, answer: str, false: str, turns: list[tuple[str, str]]) -> Record:
    context = [{"role": "user", "type": "image", "content": record["imageId"]}]
    context += [{"role": role, "type": "text", "content": text} for role, text in turns]
    return {"answer": answer, "modified_answer": false, "context_list": context}
