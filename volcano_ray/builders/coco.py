"""COCO-format annotations: what each photo holds, and what it is likely to be mistaken to hold."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, permutations
from typing import Any, Self

from volcano_ray.core import phrases, storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.extraction import mentioned
from volcano_ray.data.photos import image_stem, is_photo
from volcano_ray.data.tables import read_rows

Drop = Callable[[str, str], None]  # takes an id, and why it is left out

_MOST_NAMED = 6
MOST_COUNTED = 5  # COCO stops marking single objects in larger groups


@dataclass
class Photo:
    file: str
    boxes: list[tuple[str, list[float]]] = field(default_factory=list)  # corners, from 0 to 1
    crowds: list[str] = field(default_factory=list)  # categories that cannot be counted
    captions: list[str] = field(default_factory=list)

    @property
    def things(self) -> list[str]:
        """The categories in the photo, those that take the most room first."""
        room: dict[str, float] = defaultdict(float)
        for name, (left, top, right, bottom) in self.boxes:
            room[name] += (right - left) * (bottom - top)
        return sorted(room, key=lambda name: -room[name])

    @property
    def objects(self) -> Sequence[object]:
        """All that is known of them, for a teacher."""
        return self.boxes

    def count(self, thing: str) -> int | None:
        number = sum(name == thing for name, _ in self.boxes)
        return None if thing in self.crowds or number > MOST_COUNTED else number

    def amount(self, thing: str) -> str:
        number = self.count(thing)
        if number == 1:
            return phrases.with_article(thing)
        return f"{number or 'many'} {phrases.plural(thing)}"

    def contents(self, but: str | None = None) -> str:
        things = [thing for thing in self.things if thing != but][:_MOST_NAMED]
        return phrases.listed([self.amount(thing) for thing in things])


@dataclass
class ListedPhoto(Photo):
    """One whose objects are known by name alone."""

    names: list[str] = field(default_factory=list)

    @property
    def things(self) -> list[str]:
        return self.names

    @property
    def objects(self) -> Sequence[object]:
        return self.names

    def amount(self, thing: str) -> str:
        return phrases.with_article(thing)


@dataclass(frozen=True)
class Statistics:
    """How often categories occur, alone and together, over all the annotated photos."""

    categories: list[str]
    photos_with: Counter[str]
    photos_with_both: Counter[tuple[str, str]]

    @classmethod
    def of(cls, photos: Iterable[Photo], categories: Iterable[str]) -> Self:
        held = [photo.things for photo in photos]
        return cls(
            list(categories),
            Counter(thing for things in held for thing in things),
            Counter(pair for things in held for pair in permutations(things, 2)),
        )

    def absent(self, photo: Photo) -> list[str]:
        """The categories that are neither marked nor named in a caption, the commonest first."""
        said = " ".join(photo.captions).lower()
        forms = {(c, f): f for c in self.categories for f in (c.lower(), phrases.plural(c.lower()))}
        named = mentioned(said, {key: form for key, form in forms.items() if form in said})
        there = {*photo.things, *(category for category, _ in named)}
        lacking = (name for name in self.categories if name not in there)
        return sorted(lacking, key=lambda name: -self.photos_with[name])

    def companions(self, thing: str, among: Sequence[str]) -> list[str]:
        return sorted(among, key=lambda other: -self.photos_with_both[thing, other])


class Annotations:
    """COCO's instances and captions, LLaVA's lines of them, or a map from photo to objects."""

    def __init__(self, locations: Iterable[str]) -> None:
        self._photos: dict[str, Photo] = {}
        self._listed: dict[str, ListedPhoto] = {}  # by the map's own keys
        self._categories: dict[str, None] = {}
        files = [storage.absolute(location) for location in locations]
        for file in dict.fromkeys([*files, *filter(storage.exists, map(_captions_beside, files))]):
            # Two files may mark the same objects, which must not count twice.
            self._marked = {(p.file, name) for p in self._photos.values() for name, _ in p.boxes}
            for place, cells in read_rows(file, ()):
                try:
                    if is_object_map(cells):
                        self._add_map(cells)
                    else:
                        self._add_line(cells) if "instances" in cells else self._add_coco(cells)
                except (
                    KeyError,
                    TypeError,
                    ValueError,
                    AttributeError,
                    ZeroDivisionError,
                ) as error:
                    cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                    form = "a map's format" if is_object_map(cells) else "COCO's format"
                    raise InputError(f"{place} is not in {form}: {cause}") from error

    def find(self, image: str) -> Photo | None:
        marked = self._photos.get(_key(image))
        key = self._map_key(image)
        if key is None or (marked and marked.boxes):
            return marked
        return replace(self._listed[key], file=image, captions=marked.captions if marked else [])

    def photos_in(self, folder: str, limit: int | None, drop: Drop) -> dict[str, Photo]:
        """By file name, those that the folder holds and that have objects."""
        if not storage.is_folder(folder):
            raise InputError(f"{folder} is not a folder: give the photos with --images")
        files = set(storage.list_files(folder, recursive=True))
        photos = {photo.file: photo for photo in self._photos.values()} | self._listed_in(files)
        if files.isdisjoint(photos):
            raise InputError(f"{folder} holds none of the annotated photos: give --images")

        def is_usable(photo: Photo) -> bool:
            if photo.file not in files or not photo.things:
                drop(photo.file, "no annotated object" if photo.file in files else "no image file")
            return photo.file in files and bool(photo.things)

        return {p.file: p for p in islice(filter(is_usable, photos.values()), limit)}

    def statistics(self) -> Statistics:
        return Statistics.of([*self._photos.values(), *self._listed.values()], self._categories)

    def _map_key(self, file: str) -> str | None:
        """A map may call a photo by its path, name or stem, or by its id in COCO."""
        key = _key(file)
        ids = [key, str(int(key))] if key.isdecimal() else []
        names = file, os.path.basename(file), image_stem(file), *ids
        return next((name for name in names if name in self._listed), None)

    def _listed_in(self, files: Iterable[str]) -> dict[str, Photo]:
        """The map's photos, by their files. One with no file keeps its key."""
        file_of: dict[str, str] = {}
        for file in sorted(filter(is_photo, files)) if self._listed else ():
            key = self._map_key(file)
            if key is not None and file_of.setdefault(key, file) != file:
                raise InputError(f"{file_of[key]} and {file} are both the photo {key}: rename one")
        found = {file: photo for file in file_of.values() if (photo := self.find(file))}
        return found | {key: each for key, each in self._listed.items() if key not in file_of}

    def _add_map(self, cells: dict[str, list[str]]) -> None:
        for key, names in cells.items():
            if not _is_names(names):
                raise ValueError(f"the objects of {key} must be a list of names")
            photo = self._listed.setdefault(key.strip(), ListedPhoto(key.strip()))
            tidied = (" ".join(name.split()) for name in photo.names + names)
            photo.names = list(dict.fromkeys(filter(None, tidied)))
            self._categories |= dict.fromkeys(photo.names)

    def _photo(self, file: str) -> Photo:
        return self._photos.setdefault(_key(file), Photo(file))

    def _add_coco(self, cells: dict[str, Any]) -> None:
        images = {i["id"]: (self._photo(i["file_name"]), i) for i in cells["images"]}
        names = {each["id"]: each["name"].strip() for each in cells.get("categories", ())}
        self._categories |= dict.fromkeys(filter(None, names.values()))
        for each in cells["annotations"]:
            if each["image_id"] not in images:
                raise ValueError(
                    f"an annotation is of image {each['image_id']}, which is not listed"
                )
            photo, image = images[each["image_id"]]
            if "caption" in each:
                photo.captions.append(each["caption"].strip())
            elif (name := names[each["category_id"]]) and (photo.file, name) not in self._marked:
                x, y, width, height = map(float, each["bbox"])
                sides = [float(image["width"]), float(image["height"])] * 2
                corners = zip((x, y, x + width, y + height), sides, strict=True)
                photo.boxes.append((name, [round(at / side, 3) for at, side in corners]))
                photo.crowds += [name] if int(each.get("iscrowd") or 0) else []

    def _add_line(self, cells: dict[str, Any]) -> None:
        photo = self._photo(cells["image"])
        photo.captions += cells.get("captions", ())
        boxes = ((each["category"], each["bbox"]) for each in cells["instances"])
        photo.boxes += [box for box in boxes if (photo.file, box[0]) not in self._marked]
        self._categories |= dict.fromkeys(photo.things)


def is_object_map(cells: Mapping[str, Any]) -> bool:
    """By its keys or else by its values, so that one bad entry can be named."""
    lists = cells.values()
    has_names = any(lists) and all(map(_is_names, lists))
    is_by_photo = bool(cells) and all(key.isdecimal() or is_photo(key) for key in cells)
    has_records = any(isinstance(each, dict) for each in lists)  # as GQA's questions, by their ids
    return has_names or (is_by_photo and not has_records)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _key(file: str) -> str:
    """A photo's number, which COCO 2014 and 2017 share under other names, or else its file."""
    number = re.fullmatch(r"(?:COCO_\w+_)?(\d{12})\.jpg", os.path.basename(file))
    return number[1] if number else file


def _captions_beside(file: str) -> str:
    folder, name = os.path.split(file)
    return f"{folder}/{name.replace('instances_', 'captions_')}"
