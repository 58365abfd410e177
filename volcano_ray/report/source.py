"""A finished run, with the questions behind it. A run folder holds no photos, only their source."""

from collections.abc import Mapping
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
from volcano_ray.runs.folder import RunFolder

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

    def questions(self, flags: Mapping[str, Any]) -> Questions:
        """Reads the run's questions again. `flags` take the place of the recorded ones."""
        task, source = self.summary["task"], (self.summary.get("source") or {}) | recorded(flags)
        if task == "demo":
            from volcano_ray.eval import demo

            return demo.questions()
        if "data" not in source and self.summary.get("source") is None:
            raise InputError("the run does not record its input")
        if task in ("run", "check"):
            data = source.pop("data")
            return Questions.of(UserInput(*[data] if isinstance(data, str) else data, **source))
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
