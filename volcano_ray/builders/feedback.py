"""Volcano's training data (Lee et al., 2024, section 3.2): critique, revise and decide records."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from volcano_ray.builders import descriptions, passages
from volcano_ray.builders.build import Build, building, digest
from volcano_ray.builders.coco import Annotations, Drop, Photo, Statistics
from volcano_ray.builders.critiques import Attempt, Item, gold_like
from volcano_ray.builders.descriptions import Case, Description
from volcano_ray.builders.questions import critiqued, first_turns, quiz_items
from volcano_ray.builders.sources import Sources
from volcano_ray.builders.student import Student
from volcano_ray.builders.teacher import SELF, Teacher
from volcano_ray.builders.truth import Categories, Truth
from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.data.conversations import LOSS_GROUP, one_turn, read_conversations
from volcano_ray.data.formats import read_text
from volcano_ray.data.photos import is_photo
from volcano_ray.eval.scoring.task import json_file
from volcano_ray.methods.volcano.decide import without_format_instruction
from volcano_ray.methods.volcano.prompts import StagePrompts
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runs.identity import run_location

_MIN_SUPPORT = 0.7  # under `verify`'s own, as a student's cuts take true objects with them
_SURE_BY = 0.15  # more support than that, for the true one of two twins
_GROUPED = "loss_groups"
_COMMON = 100  # so many of the student's commonest objects stand in for categories


@dataclass(frozen=True, kw_only=True)
class Lessons:
    """What to teach. None of it is part of a build's identity: it only rewrites the result."""

    by_self: bool = False
    descriptions: bool | None = None  # on, unless a model teaches
    decide: bool = True
    balance: bool = True
    synonyms: str | None = None
    min_support: float | None = None


class Topic(NamedTuple):
    """A question about a photo, with its right answer and the critiques of other answers."""

    kind: str
    image: str
    question: str
    gold: str
    cases: list[Case]


def build_feedback(
    sources: Sources, teacher: Teacher | None, student: Student, lessons: Lessons, out: str | None
) -> dict[str, Any]:
    drops: list[tuple[str, str]] = []
    synonyms = read_text(storage.absolute(lessons.synonyms)) if lessons.synonyms else ""
    items: dict[str, Item]
    if lessons.by_self:
        photos, statistics, items = _unlabelled(sources), Statistics.of((), ()), {}
    else:
        photos, statistics, items = _annotated(sources, teacher, lambda *drop: drops.append(drop))
    data = digest([SELF, photos] if lessons.by_self else items or photos)
    is_grouped = bool(lessons.descriptions) or not _is_from_00078d7(out)
    describes = is_grouped and not teacher if lessons.descriptions is None else lessons.descriptions
    chosen = {"data": data, "seed": sources.seed} | ({_GROUPED: True} if is_grouped else {})
    with building("build-feedback", chosen, drops, out, teacher, student.watcher) as build:
        shown = [image for image, photo in photos.items() if photo.things or lessons.by_self]
        asked = {
            image: Random(f"{sources.seed} {image}").choice(descriptions.WORDINGS)
            for image in (shown if describes else ())
        }
        described = student.descriptions(build, asked)
        least = _MIN_SUPPORT if lessons.min_support is None else lessons.min_support
        categories = Categories(statistics.categories, synonyms)
        if lessons.by_self:
            photos = {image: each.as_photo(image) for image, each in described.items()}
            seen = Counter(thing for photo in photos.values() for thing in photo.things)
            statistics = Statistics.of(photos.values(), dict(seen.most_common(_COMMON)))
            items = quiz_items(photos, statistics, sources)
        topics, counts = _on_questions(build, items, student, lessons, bool(teacher), sources.seed)
        counts.update(descriptions_right=0, descriptions_wrong=0)
        for image, description in described.items():
            photo = photos[image]
            if lessons.by_self:
                absent = categories.unlikely(statistics, photo, len(photos))
            else:
                absent = statistics.absent(photo)
            truth, draw = Truth(categories, photo, absent, least), Random(f"{sources.seed} {image}")
            cases = descriptions.on_own_text(description, truth, draw)
            cases += _exercises(description, truth, draw) if lessons.balance else []
            counts["descriptions_right" if cases[0]["is_right"] else "descriptions_wrong"] += 1
            topic = Topic("description", image, asked[image], cases[0]["revision"], cases)
            topics[f"{image}-description"] = topic
        files = _files(topics, counts, decide=lessons.decide, is_grouped=is_grouped)
        samples = len(items) + len(asked) + len(drops)
        return build.finish(samples, files, sources.image_folder, **counts)


def _is_from_00078d7(out: str | None) -> bool:
    """Such a folder keeps its records as they were, or a `train` on them could not resume."""
    saved = out and RunFolder(run_location(out, {}), "build").manifest()
    return bool(saved and _GROUPED not in saved["settings"])


def _unlabelled(sources: Sources) -> dict[str, Photo]:
    folder = sources.image_folder
    files = storage.list_files(folder, recursive=True) if storage.is_folder(folder) else ()
    visible = (file for file in files if not any(p.startswith(".") for p in file.split("/")))
    if not (names := sorted(filter(is_photo, visible))[: sources.limit]):
        raise InputError(f"{folder} is not a folder of photos")
    return {name: Photo(name) for name in names}


def _annotated(
    sources: Sources, teacher: Teacher | None, drop: Drop
) -> tuple[dict[str, Photo], Statistics, dict[str, Item]]:
    if sources.data_is_annotations():
        annotations = Annotations([sources.data, *sources.annotations])
        photos, turns = annotations.photos_in(sources.image_folder, sources.limit, drop), None
    elif sources.annotations:
        annotations = Annotations(sources.annotations)
        turns = first_turns(sources, annotations, drop, is_taught=bool(teacher))
        photos = {item.image: item.photo for item in turns.values()}
    else:
        next(read_conversations(sources.data, sources.image_column), None)  # is it of another kind?
        raise InputError("conversations need --annotations: their photos' objects or captions")
    statistics = annotations.statistics()
    if teacher and turns is not None:
        return photos, statistics, turns
    return photos, statistics, quiz_items(photos, statistics, sources)


def _on_questions(
    build: Build,
    items: Mapping[str, Item],
    student: Student,
    lessons: Lessons,
    is_taught: bool,
    seed: int,
) -> tuple[dict[str, Topic], Counter[str]]:
    attempts = {}
    # The student's own questions change when a failed description is made again.
    name = f"student-{digest(items)}" if lessons.by_self else "student"
    for id, answer in student.answers(build, name, items).items():
        item = items[id]
        if lessons.by_self and item.quiz and item.quiz.read(answer) != item.gold:
            build.drop(id, "the student's answer and its description disagree")
        else:
            attempts[id] = Attempt(item, answer)
    cases, counts = critiqued(build, attempts, seed, is_taught=is_taught, balance=lessons.balance)
    topics = {
        id: Topic("question", item.image, item.question, gold_like(item, answer), cases.get(id, []))
        for id, (item, answer, _) in attempts.items()
    }
    verdicts = Counter(case["is_right"] for each in cases.values() for case in each)
    return topics, Counter(gold=len(topics), right=verdicts[True], wrong=verdicts[False], **counts)


def _exercises(description: Description, truth: Truth, draw: Random) -> list[Case]:
    reading, supports = description.reading, description.support.items()
    sure = {thing.name for thing, each in supports if truth.holds(thing.name, each - _SURE_BY)}
    return [*passages.twins(reading, sure, truth.absent, draw), *passages.cuts(reading, draw)]


def _files(
    topics: Mapping[str, Topic], counts: Counter[str], *, decide: bool, is_grouped: bool
) -> dict[str, bytes]:
    """None, if there is no feedback. Each stage's records are added to `counts`."""
    files: dict[str, list[Any]] = {"feedback.json": [], "gold.json": [], "corrected.json": []}

    def grouped(record: dict[str, Any], group: str) -> dict[str, Any]:
        return record | {LOSS_GROUP: group} if is_grouped else record

    for id, topic in topics.items():
        plain = files["gold.json" if topic.kind == "question" else "corrected.json"]
        record = one_turn(id, topic.image, topic.question, topic.gold)
        plain.append(grouped(record, topic.kind))
        for index, case in enumerate(topic.cases):
            for stage, name, asked, answer in _stages(topic.question, case, StagePrompts()):
                if stage in case.get("stages", [stage]) and (decide or stage != "decide"):
                    counts[stage] += 1
                    record = one_turn(f"{id}-{index}-{name}", topic.image, asked, answer)
                    files["feedback.json"].append(grouped(record, f"{topic.kind} {stage}"))
    return {name: json_file(each) for name, each in files.items()} if files["feedback.json"] else {}


def _stages(
    question: str, case: Case, prompts: StagePrompts
) -> Iterator[tuple[str, str, str, str]]:
    """Each record's stage, name, question and answer."""
    texts = {"question": question, "best": case["initial"], "feedback": case["feedback"]}
    yield "critique", "critique", prompts.critique.format(**texts), case["feedback"]
    yield "revise", "revise", prompts.revise.format(**texts), case["revision"]
    if options := case["options"]:
        question = without_format_instruction(question)
        for letter, (one, other) in (("A", options), ("B", options[::-1])):
            asked = prompts.decide.format(question=question, one=one, other=other)
            yield "decide", f"decide-{letter}", asked, letter
