"""What a benchmark provides."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import flag
from volcano_ray.data.formats import Row
from volcano_ray.data.questions import Questions
from volcano_ray.data.tables import Renaming, its_columns, read_rows
from volcano_ray.eval.scoring.harnesses import PREDICTION, plain_rows
from volcano_ray.eval.scoring.statistics import Totals, Unit
from volcano_ray.methods import PLAIN

_IN_ANSWER_FILES = "id index question_id image_id image category question prompt answer".split()

type Id = str | int
type Answers = Mapping[Id, str | None]


@dataclass(frozen=True, kw_only=True)
class Sources:
    """The command's flags that say what to read."""

    data: str | None = None
    images: str | None = None
    limit: int | None = None
    labels: str | None = None
    annotations: str | None = None
    synonyms: str | None = None
    settings: str | None = None
    question_prompts: str | None = None
    wordings: str | None = None
    subtasks: str | None = None
    id_column: str | None = None
    image_column: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    prediction_column: str | None = None  # of the answer file


class Verdict(NamedTuple):
    value: Any  # what `read_verdict` found, or None if no reply could be read
    replies: tuple[str, ...]
    is_official: bool  # the wording was not ours
    official_value: Any = None  # what the official script made of the replies, if it has run


type Verdicts = Mapping[Id, Verdict]


class Task(ABC):
    mode: ClassVar[str] = PLAIN
    max_new_tokens: ClassVar[int] = 1024
    takes: ClassVar[tuple[str, ...]] = ()  # of Sources, beyond data, images and limit
    # What its table calls `id`, `image`, `question` and `answer`. Each gets a --NAME-column flag.
    columns: ClassVar[Mapping[str, str]] = {}
    shares: ClassVar[tuple[str, ...]] = ("accuracy",)  # metrics that are printed as percentages
    answer_columns: ClassVar[tuple[str, ...]] = ()  # that hold the answer in published files
    judge_prompt: ClassVar[str | None] = None  # ours, with a {name} for each of `judge_fields`
    official_ending: ClassVar[str] = ""  # added to a --judge-prompt that has no placeholders
    needs_judge: ClassVar[bool] = False
    minds_cuts: ClassVar[bool] = False  # whether the scores say how many answers were cut off

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        if sources.limit is not None and sources.limit < 1:
            raise InputError("--limit must be at least 1")
        taken = *self.takes, "prediction_column", *(f"{usual}_column" for usual in self.columns)
        for field in fields(sources)[3:]:
            if getattr(sources, field.name) and field.name not in taken:
                raise InputError(f"this task has no use for {flag(field.name)}")

    @abstractmethod
    def read(self, with_images: bool) -> Questions:
        """Reads the questions. Each sample's columns must hold `image` (a name) and `question`."""

    @abstractmethod
    def units(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterable[Unit]:
        """Scores each answer as counts. A missing one is None or absent, and is wrong."""

    @staticmethod
    @abstractmethod
    def metrics(totals: Totals) -> dict[str, Any]:
        """The task's figures.

        From the units' summed counts, which are arrays when resampled. Divide with `ratio`.
        """

    def official_metrics(self, totals: Totals) -> dict[str, Any]:
        """As `metrics`, from the units' official counts."""
        return self.metrics(totals)

    def caveat(self, samples: Sequence[Sample]) -> str | None:
        """What a reader of these samples' scores must be told."""
        return None

    def export(self, samples: Sequence[Sample], answers: Answers) -> dict[str, bytes]:
        """The files that the official scorer or leaderboard takes, by name."""
        return {}

    def controls(
        self, samples: Sequence[Sample], answers: Answers, initial: Answers
    ) -> Mapping[str, Answers]:
        """Cheap answers that are scored beside these, by name. `initial` may be empty."""
        return {}

    def units_by_answer(
        self, samples: Sequence[Sample], answers: Answers, verdicts: Verdicts
    ) -> Iterable[Unit]:
        """As `units`, but one for each answer, also where a unit is of several."""
        return self.units(samples, answers, verdicts)

    def unit_of(self, sample: Sample) -> str:
        """The id of the unit that this sample's answer counts in."""
        return str(sample.id)

    def answer_rows(self, location: str) -> list[Row]:
        known = *_IN_ANSWER_FILES, *self.answer_columns, *(each.theirs for each in self.renamings)
        named = self.sources.prediction_column
        renamed = [Renaming("--prediction-column", named, PREDICTION)] if named else []
        return list(plain_rows(read_rows(location, known, renamed=renamed)))

    def holds_labels(self, answers: str) -> bool:
        """Whether this answer file can stand for --data."""
        return False

    def identify(self, samples: Sequence[Sample], rows: Sequence[Row]) -> Iterator[Sequence[Id]]:
        """For each row of a published answer file, the samples that it may answer."""
        raise InputError(f"{rows[0].place} needs `id` and `answer`. {its_columns(rows[0])}")

    def answered(self, samples: Sequence[Sample], answers: Answers) -> Sequence[Sample]:
        """The samples that `score` holds an answer file to."""
        return samples

    def judge_fields(self, sample: Sample, answer: str) -> dict[str, str] | None:
        """What the judge is shown, in the official prompt's order. None if it is not needed."""
        return None

    def read_verdict(self, sample: Sample, reply: str) -> Any:
        return None

    def read_grades(self, location: str, samples: Sequence[Sample]) -> Verdicts:
        raise InputError("this task has no official file of grades: drop --grades")

    @property
    def renamings(self) -> list[Renaming]:
        given = {usual: getattr(self.sources, f"{usual}_column") for usual in self.columns}
        return [
            Renaming(f"--{u}-column", name, self.columns[u]) for u, name in given.items() if name
        ]

    def rows(self, file: str, *known: str) -> Iterator[Row]:
        """A table's rows, under the column flags. `known` columns are found whatever their case."""
        rows = read_rows(file, (*self.columns.values(), *known), renamed=self.renamings)
        if (first := next(rows, None)) is None:
            raise InputError(f"{file} holds no rows")
        return chain([first], rows)

    def data_file(self, *names: str) -> str:
        """`--data`, or in that folder the first of the published `names`."""
        if not self.sources.data:
            raise InputError(f"this task needs --data: its {names[0]}")
        data = storage.absolute(self.sources.data)
        if not storage.is_folder(data):
            return data
        return file_in(data, *names)

    def image_folder(self, data_file: str) -> str:
        """`--images`, or `images` beside the data, or the data's own folder."""
        if self.sources.images:
            return storage.absolute(self.sources.images)
        folder = os.path.dirname(data_file)
        return f"{folder}/images" if storage.is_folder(f"{folder}/images") else folder


def file_in(folder: str, *names: str) -> str:
    """The first of these files that the folder holds, compressed or not."""
    paths = (f"{folder}/{name}{ending}" for name in names for ending in ("", ".gz"))
    if found := next(filter(storage.exists, paths), None):
        return found
    raise InputError(f"{folder} holds no {names[0]}")


def need(row: Row, *names: str) -> list[Any]:
    if lacking := [name for name in names if row.cells.get(name) is None]:
        said = f"{row.place} has no `{lacking[0]}`: is this the task's file?"
        raise InputError(f"{said} {its_columns(row)}")
    return [row.cells[name] for name in names]


def json_file(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def json_lines(rows: Iterable[object]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()  # ASCII, for any script
