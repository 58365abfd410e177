"""From the paths, folders and patterns that a user names to the files that they mean."""

import glob
import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.data.formats import TABLE_SUFFIXES, suffix
from volcano_ray.data.photos import is_photo

_RUN_MARK = "run.json"


class InputFile(NamedTuple):
    """A table, a photo, or a folder of photos."""

    location: str
    stamp: storage.Stamp | None  # as it was when it was found. A folder has none

    @property
    def is_folder(self) -> bool:
        return self.stamp is None

    @property
    def is_table(self) -> bool:
        return not self.is_folder and not is_photo(self.location)

    @property
    def folder(self) -> str:
        return self.location if self.is_folder else os.path.dirname(self.location)


def find_files(inputs: list[str], *, has_question: bool) -> list[InputFile]:
    found: dict[str, InputFile] = {}
    for location in (match for each in inputs for match in _matches(storage.absolute(each))):
        for file in _files_at(location, has_question):
            if file.location in found:
                raise InputError(f"{file.location} is among the inputs twice")
            found[file.location] = file
    return list(found.values())


def _matches(pattern: str) -> list[str]:
    if storage.exists(pattern):
        return [pattern]
    if not (wildcard := re.search(r"[*?\[]", pattern)):
        raise InputError(f"{pattern} does not exist")
    if "://" in pattern:
        folder = pattern[: wildcard.start()].rpartition("/")[0]
        rest = pattern[len(folder) + 1 :]
        names = storage.list_files(folder, recursive="/" in rest or "**" in rest)
        matches = [f"{folder}/{name}" for name in names if PurePosixPath(name).full_match(rest)]
    else:
        matches = sorted(glob.glob(pattern, recursive=True))
    if not matches:
        raise InputError(f"no file matches {pattern}")
    return matches


def _files_at(location: str, has_question: bool) -> list[InputFile]:
    if not storage.is_folder(location):
        if is_photo(location) and not has_question:
            raise InputError(f"{location} is an image: give the --question to ask of it")
        return [InputFile(location, storage.stamp(location))]
    if has_question and any(map(is_photo, storage.walk(location))):
        return [InputFile(location, None)]
    shards = [f"{location}/{name}" for name in _shards(location)]
    if not shards:
        raise InputError(
            f"{location} holds no images, and no files of questions"
            if has_question
            else f"{location} holds no files of questions: give the --question to ask of each image"
        )
    return [InputFile(shard, storage.stamp(shard)) for shard in shards]


def _shards(folder: str) -> list[str]:
    """A folder's table files, without our own runs and what Spark writes beside its shards."""
    names = [name for name in storage.walk(folder) if suffix(name) in TABLE_SUFFIXES]
    runs = tuple(name.removesuffix(_RUN_MARK) for name in names if name.endswith(f"/{_RUN_MARK}"))
    runs = tuple(run for run in runs if b'"volcano-ray"' in _start_of(f"{folder}/{run}{_RUN_MARK}"))
    names = [name for name in names if not name.startswith(runs) and "/_" not in f"/{name}"]
    if len(kinds := sorted(set(map(suffix, names)))) > 1:
        raise InputError(
            f"{folder} holds files of types {', '.join(kinds)}: name those with the questions, "
            f"as in '{folder}/*{kinds[-1]}'"
        )
    return names


def _start_of(location: str) -> bytes:
    with storage.open_file(location) as file:
        return file.read(100)
