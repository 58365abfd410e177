"""COCO's own captions, each with a twin in which one object is swapped for an absent one."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from volcano_ray.core.phrases import leading_to, plural
from volcano_ray.eval.scoring.objects import ObjectFinder


class Caption(NamedTuple):
    photo: Path
    text: str
    swapped: tuple[int, int] | None  # where the absent object is named; None in a true caption


def captions(data: Path, *, tuning: bool) -> list[Caption]:
    """Every third photo is for tuning, and the rest are for reporting."""
    finder = ObjectFinder((data / "chair/synonyms.txt").read_text(), official=False)
    objects: dict[str, list[str]] = json.loads((data / "chair/gt_objects.json").read_text())
    together: dict[str, Counter[str]] = defaultdict(Counter)
    for names in objects.values():
        for name in names:
            together[name].update(names)
    written = defaultdict(list)
    for each in json.loads((data / "coco/captions_subset.json").read_text())["annotations"]:
        written[each["image_id"]].append(" ".join(each["caption"].split()))

    found = []
    for number, photo in enumerate(sorted((data / "coco/val2014").iterdir())):
        id = int(photo.stem.rpartition("_")[2])
        there = set(objects[str(id)]).union(*map(finder.find, written[id]))
        for text in written[id] if (number % 3 == 0) == tuning else ():
            found.append(Caption(photo, text, None))
            if named := list(_named(text, finder)):
                start, end, name = random.Random(text).choice(named)
                absent = next(n for n, _ in together[name].most_common() if n not in there)
                found.append(_swapped(photo, text, start, end, absent))
    return found


def _named(text: str, finder: ObjectFinder) -> Iterator[tuple[int, int, str]]:
    """Each object's span and category."""
    words = list(re.finditer(r"[A-Za-z]+(?:-[A-Za-z]+)*", text))
    at = 0
    while at < len(words):
        pair = [word[0] for word in words[at : at + 2]]
        together, apart = finder.find(" ".join(pair)), [n for w in pair for n in finder.find(w)]
        length = 2 if together and together != apart else 1
        start, end = words[at].start(), words[at + length - 1].end()
        if names := finder.find(text[start:end]):
            yield start, end, names[0]
        at += length


def _swapped(photo: Path, text: str, start: int, end: int, absent: str) -> Caption:
    is_plural = re.search(r"(?i)(?:[^su]s|men|people|children)$", text[start:end])
    name = plural(absent) if is_plural else absent
    before = leading_to(name, text[:start])
    return Caption(photo, before + name + text[end:], (len(before), len(before + name)))
