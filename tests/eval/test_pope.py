import random
from functools import partial

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support import scoring
from tests.support.data import photo, shared
from tests.support.scoring import read, write
from volcano_ray import InputError
from volcano_ray.core.extraction import read_yes_no
from volcano_ray.eval.tasks.pope.question_files import read_questions

# TP, FP, TN and FN of LLaVA-1.5 13B, which give its published figures.
PUBLISHED = {
    "random": (1182, 31, 1379, 318),
    "popular": (1182, 59, 1441, 318),
    "adversarial": (1182, 117, 1383, 318),
}


score = partial(scoring.score, "pope")


@pytest.fixture
def llava_answers():
    return read(shared("pope/answers_llava-v1.5-13b.jsonl"))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("data", ["pope/rev_e3e39262", "pope/llava_pope_test.jsonl"])
def test_the_published_figures(llava_answers, tmp_path, data, shuffled):
    if shuffled:
        random.Random(0).shuffle(llava_answers)
    summary = score(shared(data), write(tmp_path / "a.jsonl", llava_answers))
    for split, (tp, fp, tn, fn) in PUBLISHED.items():
        total = tp + fp + tn + fn
        expected = {
            "accuracy": (tp + tn) / total,
            "precision": tp / (tp + fp),
            "recall": tp / (tp + fn),
        }
        expected |= {"f1": 2 * tp / (2 * tp + fp + fn), "yes_ratio": (tp + fp) / total}
        assert (
            summary["groups"][split] == summary["official_groups"][split] == pytest.approx(expected)
        )
    for block in ("metrics", "official"):
        assert [round(summary[block][name], 4) for name in ("accuracy", "f1")] == [0.8698, 0.8595]
    assert [summary[key] for key in ("format", "samples", "failed", "status")] == [1, 8910, 0, 0]


def test_all_no(llava_answers, tmp_path):
    answers = write(tmp_path / "a.jsonl", [row | {"text": "No"} for row in llava_answers])
    summary = score(shared("pope/rev_e3e39262"), answers)
    assert summary["groups"]["popular"] == {
        "accuracy": 0.5,
        "precision": 0,
        "recall": 0,
        "f1": 0,
        "yes_ratio": 0,
    }
    assert summary["official"] == summary["metrics"]


def test_another_revision_is_refused_and_not_misread():
    with pytest.raises(InputError, match="revisions number the random split differently"):
        score(shared("pope"), shared("pope/answers_llava-v1.5-13b.jsonl"))


def test_one_split_takes_its_own_answers():
    data = shared("pope/rev_e3e39262/coco_pope_popular.json")
    summary = score(data, shared("pope/answers_llava-v1.5-13b.jsonl"))
    assert (round(summary["metrics"]["accuracy"], 4), summary["unmatched"]) == (0.8743, 5910)


@pytest.fixture
def four(tmp_path):
    things = {"dog": "yes", "cat": "no", "cup": "yes", "bus": "no"}
    rows = [
        {"question_id": n, "image": "a.jpg", "text": f"Is there a {thing}?", "label": label}
        for n, (thing, label) in enumerate(things.items(), 1)
    ]
    return write(tmp_path / "coco_pope_random.json", rows)


def test_missing_and_unreadable_answers_are_wrong_though_officially_yes(four, tmp_path):
    rows = [
        {"question_id": 1, "text": ""},
        {"question_id": 2, "text": "NO!"},
        {"question_id": 4, "text": "No"},
    ]
    summary = score(four, write(tmp_path / "a.jsonl", rows))
    assert (summary["metrics"]["accuracy"], summary["metrics"]["recall"]) == (0.5, 0)
    assert (summary["official"]["accuracy"], summary["official"]["recall"]) == (0.75, 1)
    assert [summary[key] for key in ("missing", "unreadable", "status")] == [1, 1, 1]


def test_an_unreadable_answer_does_not_flatter_precision(four, tmp_path):
    rows = [
        {"question_id": n, "text": text} for n, text in enumerate(("Yes", "Cat", "Yes", "No"), 1)
    ]
    metrics = score(four, write(tmp_path / "a.jsonl", rows))["metrics"]
    assert (metrics["precision"], metrics["f1"], metrics["yes_ratio"]) == (2 / 3, 0.8, 0.5)


def test_the_official_answer_form_must_repeat_the_questions(four, tmp_path):
    rows = [{"question": row["text"], "answer": row["label"]} for row in read(four)]
    assert score(four, write(tmp_path / "a.jsonl", rows))["metrics"]["accuracy"] == 1
    for broken in (rows[::-1], rows[1:], [{"answer": "yes"}] * 4):
        with pytest.raises(InputError, match="line 1"):
            score(four, write(tmp_path / "a.jsonl", broken))


def test_two_different_answers_to_one_question_are_refused(four, tmp_path):
    rows = [{"question_id": 1, "text": "Yes"}, {"question_id": 1, "text": "No"}]
    with pytest.raises(InputError, match="line 2: a second, different answer to random-1"):
        score(four, write(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize(
    ("answer", "reading"),
    [
        *[
            (text, "yes")
            for text in (
                "Yes.",
                "YES",
                "**Yes**",
                "Answer: yes",
                "Yes, but not two.",
                "There is a snowboard.",
            )
        ],
        *[
            (text, "no")
            for text in (
                "No\nThanks",
                "Not visible",
                "There isn't one",
                "There is no snowboard.",
                "No, I am sure.",
            )
        ],
        *[
            (text, None)
            for text in (
                "",
                None,
                "snow",
                "There is a cat in the image.",
                "There is no dog.",
                "Yes or no",
                "I am not sure.",
                "I cannot tell",
                "No idea",
            )
        ],
    ],
)
def test_reading_yes_and_no(answer, reading):
    assert read_yes_no(answer, "Is there a snowboard in the image?") == reading


def test_the_three_forms_ask_the_same(tmp_path):
    official = read_questions(str(shared("pope/rev_e3e39262")), images="photos").samples
    llava = read_questions(str(shared("pope/llava_pope_test.jsonl")), images="photos").samples
    assert {sample.id: sample for sample in llava} == {sample.id: sample for sample in official}
    assert official[0].messages[0].text == (
        "Is there a snowboard in the image?\nAnswer the question using a single word or phrase."
    )
    rows = [
        {
            "id": str(n),
            "question_id": str(each.columns["question_id"]),
            "question": each.columns["question"],
            "answer": each.columns["label"],
            "image_source": each.columns["image"].removesuffix(".jpg"),
            "image": {"bytes": photo(n // 6).data, "path": None},
            "category": each.columns["category"],
        }
        for n, each in enumerate(official[:12])
    ]
    for folder, name in (
        ("data", "test-00000-of-00001.parquet"),
        ("Full", "adversarial-0.parquet"),
    ):
        (tmp_path / folder).mkdir()
        parquet.write_table(pa.Table.from_pylist(rows), tmp_path / folder / name)
    hub = read_questions(str(tmp_path))
    assert [(s.id, s.columns, s.messages[0].text) for s in hub.samples] == [
        (s.id, s.columns, s.messages[0].text) for s in official[:12]
    ]
    assert hub.locate(hub.samples[7].images[0]) == photo(1).data


def test_what_is_lacking_is_named(four, tmp_path):
    with pytest.raises(InputError, match="--images"):
        read_questions(str(four)).check(images_given=False)
    (tmp_path / "alone").mkdir()
    unlabelled = write(
        tmp_path / "alone/llava.jsonl", [{"image": "a.jpg", "text": "Is there a cat?"}]
    )
    with pytest.raises(InputError, match="--labels"):
        read_questions(str(unlabelled), images=".")
    (sample,) = read_questions(str(unlabelled), images=".", labels=str(four)).samples
    assert sample.columns["label"] == "no"
