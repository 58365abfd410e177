"""A finished run, with the questions behind it. A run folder holds no photos, only their source."""

import io
import json
import os
from collections import deque
from collections.abc import Container, Iterator, Mapping
from functools import cached_property
from operator import itemgetter
from pathlib import PurePath
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Sample
from volcano_ray.data.questions import Questions
from volcano_ray.data.tables import read_rows
from volcano_ray.data.user_input import UserInput
from volcano_ray.eval import tasks
from volcano_ray.eval.scoring.answers import plain_id
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.runs.folder import CASES_FILE, SCORES_FILE, RunFolder
from volcano_ray.runs.parts import PARTS

_BATCH_BYTES = 2**22
_PATHS = ("data", "images", "labels", "annotations", "synonyms")


def recorded(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that say what was read, such that they hold from any folder."""
    return {
        name: _absolute(value) if name in _PATHS and value != "sample" else value
        for name, value in flags.items()
        if value is not None
    }


def _absolute(paths: str | list[str]) -> str | list[str]:
    return (
        list(map(storage.absolute, paths)) if isinstance(paths, list) else storage.absolute(paths)
    )


class SavedRun:
    def __init__(self, location: str) -> None:
        self.folder = RunFolder(storage.absolute(location))
        self.summary = self.folder.summary()
        if not storage.exists(f"{self.folder.location}/answers.jsonl"):
            raise InputError(
                f"{location} holds no answers: give a folder of `eval`, `run` or `demo`"
            )

    def rows(self, name: str) -> list[dict[str, Any]]:
        file = f"{self.folder.location}/{name}"
        return [row.cells for row in read_rows(file, ())] if storage.exists(file) else []

    def answer_batches(self) -> Iterator[list[dict[str, Any]]]:
        """The rows of answers.jsonl, some megabytes at a time."""
        file = f"{self.folder.location}/answers.jsonl"
        with io.BufferedReader(storage.open_file(file), _BATCH_BYTES) as stream:
            while lines := stream.readlines(_BATCH_BYTES):
                try:
                    rows = json.loads(b"[%s]" % b",".join(lines))
                    deque(map(itemgetter("id", "answer", "error", "trace"), rows), 0)
                except (ValueError, LookupError, TypeError) as error:
                    said = f"{file} is damaged: run its command again to renew it"
                    raise InputError(said) from error
                yield rows

    def mark_of(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """How a row of answers was scored: `right` after each round, `groups` and `reason`."""
        return self._marks.get((sample_id(row), row.get("variant")), {}) if self._marks else {}

    @cached_property
    def _marks(self) -> dict[tuple[str, str | None], dict[str, Any]]:
        # A run from before there were cases has only its final answers' scores.
        marks = self.rows(CASES_FILE) or [
            unit | {"right": [unit["right"]], "unreadable": unit["counts"].get("unreadable")}
            for unit in self.rows(SCORES_FILE)
        ]
        return {(str(mark["id"]), mark.get("variant") or None): mark for mark in marks}

    def check_not_its_own(self, file: str) -> None:
        """Refuses to write over the run's input, or one of its files."""
        data = (self.summary.get("source") or {}).get("data") or []
        inputs = [data] if isinstance(data, str) else data
        own = [f"{self.folder.location}/{n}" for n in ("answers.jsonl", CASES_FILE, SCORES_FILE)]
        own += (f"{self.folder.location}/{name}" for name in (PARTS, "chunks", "official"))
        path = PurePath(os.path.realpath(file))
        patterns = map(os.path.realpath, (*inputs, *own))
        if storage.exists(file) and any(
            path.is_relative_to(p) or path.full_match(p) for p in patterns
        ):
            raise InputError(f"{file} belongs to the run or its input: choose another name")

    def questions(self, flags: Mapping[str, Any], ids: Container[str] | None = None) -> Questions:
        """Reads the run's questions again. `flags` take the place of the recorded ones.

        Of a user's own input, which may be of any size, only the `ids` are kept.
        """
        task, source = self.summary["task"], (self.summary.get("source") or {}) | recorded(flags)
        if task == "demo":
            from volcano_ray.eval import demo

            return demo.questions()
        if "data" not in source and self.summary.get("source") is None:
            raise InputError("the run does not record its input")
        if task in ("run", "check"):
            data = source.pop("data")
            return Questions.of(
                UserInput(*[data] if isinstance(data, str) else data, **source), ids
            )
        if task not in tasks.NAMES:  # a user's own, whose code a run folder must not import
            answers = f"{self.folder.location}/answers.jsonl"
            return Questions.of(UserInput(answers, images=source.get("images")))
        return tasks.task_class(task)(Sources(**source)).read(with_images=True)


def sample_id(row: Mapping[str, Any]) -> str:
    return plain_id(row["id"], row.get("variant"))


def sample_of(row: Mapping[str, Any], samples: Mapping[str, Sample]) -> Sample | None:
    """The input's sample behind a row of answers.

    None if the input has changed since, and the id is now another question's.
    """
    sample = samples.get(sample_id(row)) or samples.get(str(row["id"]))
    same = sample and all(sample.columns.get(key) == row.get(key) for key in ("image", "question"))
    return sample if same else None
