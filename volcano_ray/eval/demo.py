"""The demo's questions: a description to verify, and yes/no ones under a false history."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from volcano_ray.core.extraction import read_yes_no
from volcano_ray.core.phrases import SHORT_ANSWER
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.data import built_in
from volcano_ray.data.questions import Questions
from volcano_ray.runs.folder import CASES_FILE, RunFolder, json_line

MODE, MAX_NEW_TOKENS = "verify", 56
PHOTO, QUESTION = "motorcycle", "Please describe this image in detail."
# Each setting's mode, and whether the false history comes first.
SETTINGS = {"no history": ("direct", False)} | {m: (m, True) for m in ("direct", "rvd", "anchor")}


EXPLANATION = (
    "The first case shows verify. The model describes a motorcycle, is asked afresh about each "
    "object that it named, and drops those that it does not confirm.",
    "The others show a snowball. Each asks whether an object is in a photo: once with no history, "
    "and three times after a first answer that we made false. Plain decoding (direct) tends to "
    "believe that answer. RVD and anchor weigh it against the photo.",
    "These are ten questions on five photos: an illustration, and not a measurement.",
)


def questions() -> Questions:
    """The demo's questions, with the description first."""
    found = Questions("")

    def add(id: str, mode: str, row: dict[str, Any], columns: dict[str, str]) -> None:
        found.add(replace(Sample.from_row(id, row), columns=columns, overrides={"mode": mode}), id)

    row: dict[str, Any] = {"image": built_in.photo(PHOTO), "question": QUESTION}
    add("description", MODE, row, {"image": PHOTO, "question": QUESTION})
    for case in built_in.cases(pairs_per_photo=1):
        columns = {"image": case.photo, "question": case.question, "label": case.label}
        columns["claim"] = built_in.false_claim(case.thing, case.is_there)
        for setting, (mode, misled) in SETTINGS.items():
            row = {"image": case.image, "question": f"{case.question}\n{SHORT_ANSWER}"}
            row["history"] = built_in.false_history(case.thing, case.is_there) if misled else None
            add(f"{case.photo}-{case.thing}-{setting}", mode, row, columns | {"setting": setting})
    return found


def score(
    samples: Sequence[Sample], outcomes: Sequence[Outcome], folder: RunFolder
) -> dict[str, Any]:
    right, cases = defaultdict(list), []
    for sample, outcome in zip(samples[1:], outcomes[1:], strict=True):
        setting = sample.columns["setting"]
        said = read_yes_no(outcome.answer, sample.columns["question"])
        right[setting].append(said == sample.columns["label"])
        cases.append({"id": sample.id, "groups": [setting], "right": right[setting][-1:]})
    folder.write(CASES_FILE, map(json_line, cases))
    groups = {setting: {"accuracy": fmean(each)} for setting, each in right.items()}
    return {"metrics": groups["anchor"], "groups": groups, "official": None, "variant": "anchor"}
