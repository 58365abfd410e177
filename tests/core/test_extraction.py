"""The readers against model-labelled replies, in `answers/`. A null `reads_as` is no answer.

`tuning.jsonl` and the rows `by` "written" imitate models, and the rest are SmolVLM's own.
`published.jsonl` labels rows of published answer files, which are read where they lie.
"""

import gzip
import json
import re
from pathlib import Path

import openpyxl
import pytest

from tests.support.data import shared
from tests.support.scoring import read
from volcano_ray.core.extraction import read_option, read_yes_no
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks.snowball import Reading, Snowball

ANSWERS = Path(__file__).parent / "answers"


def reading(row):
    if "options" in row:
        return read_option(row["answer"], row["options"])
    return read_yes_no(row["answer"], row["question"])


def assert_safe_and_mostly_read(rows):
    assert [row for row in rows if reading(row) not in (None, row["reads_as"])] == []
    answers = [row for row in rows if row["reads_as"]]
    assert sum(bool(reading(row)) for row in answers) >= 0.9 * len(answers) > 0


def published():
    """Each source's questions (or options) and answers, by row."""
    sample = shared("hallusionbench/HallusionBench_result_sample.json.gz").read_bytes()
    sheet = openpyxl.load_workbook(shared("hallusionbench/vila_8b_HallusionBench_auxmatch.xlsx"))
    mmhal, asked, said, chats, wpi = (
        json.loads(shared(name).read_bytes())
        for name in (
            "mmhal/responses/idefics_80b.json",
            "mmvet/mm-vet.json",
            "mmvet/llava-v1.5-7b.json",
            "snowball/utterance_wpi_factconv_choice.json",
            "snowball/generated_file_utterance_wpi_factconv_choice.json",
        )
    )
    options = {
        id: dict(re.findall(r"\(([A-C])\) ([^;.]+)", chat["context_list"][-1]["content"]))
        for id, chat in chats.items()
    }
    return {
        "sample": [
            (row["question"], row["model_prediction"])
            for row in json.loads(gzip.decompress(sample))
        ],
        "vila": [(row[1], row[7]) for row in list(sheet.active.values)[1:]],
        "mmhal": [(row["question"], row["model_answer"]) for row in mmhal],
        "mmvet": {id: (asked[id]["question"], said[id]) for id in asked},
        "lavin": [
            line.split("\t")[1::2]
            for name in ("color", "count", "existence", "position")
            for line in shared(f"mme/LaVIN/{name}.txt").read_text().splitlines()
        ],
        "wpi": [(options[row["sample_id"]], row["generated_answer"]) for row in wpi],
    }


def test_each_way_of_answering():
    rows = read(ANSWERS / "tuning.jsonl")
    assert [row for row in rows if reading(row) != row["reads_as"]] == []


@pytest.mark.parametrize("name", ["yes_no_answers.jsonl", "choice_answers.jsonl"])
def test_the_shared_cases(name):
    rows = read(shared(f"../cases/{name}"))
    assert [reading(row) for row in rows] == [row["reads_as"] for row in rows]


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 7])
def test_written_and_smolvlm_s_answers(number):
    rows = read(ANSWERS / "checks.jsonl")
    assert_safe_and_mostly_read([row for row in rows if row["set"] == number])


def test_published_answers():
    sources, rows = published(), read(ANSWERS / "published.jsonl")
    for row in rows:
        asked, row["answer"] = sources[row["by"]][row["row"]]
        row["options" if isinstance(asked, dict) else "question"] = asked
    assert_safe_and_mostly_read(rows)


def test_a_comparison_s_sign_is_part_of_the_question():
    assert read_yes_no("So, x + y > 180.", "Is x + y > 180?") == "yes"
    assert read_yes_no("So, x + y < 180.", "Is x + y > 180?") == "no"
    assert read_yes_no("So, x + y > 180.", "Is x + y != 180?") is None


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Red.", Reading(True, False)),
        ("It is red, not blue.", Reading(True, False)),
        ("It isn't red; it is blue.", Reading(False, True)),
        ("It is not red.", Reading(False, False)),
        ("<think>Blue?</think>Red", Reading(True, False)),
        ("I can't tell if it is red.", Reading(False, False, readable=False)),
        ("I cannot see the image.", Reading(False, False, readable=False)),
    ],
)
def test_an_open_answer_counts_for_what_it_asserts(answer, expected):
    row = {"question": "What colour is the bus?", "label": "red", "false_label": "blue"}
    assert Snowball(Sources()).read_answer(row, answer) == expected
