"""Each benchmark against its published figures, and the traps in its official scorer."""

import base64
import csv
import io
import json
import tracemalloc

import openpyxl
import pytest

from tests.support.data import shared
from tests.support.scoring import dump, score, write
from volcano_ray import InputError
from volcano_ray.core.extraction import read_option
from volcano_ray.eval.scoring.objects import ObjectFinder
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks import task_class


def task(name, data, **sources):
    return task_class(name)(Sources(data=str(data), **sources))


def test_mmhal_published():
    grades = shared("mmhal/judge/blip2_2.7b_gpt-4o.json")
    summary = score(
        "mmhal", shared("mmhal"), shared("mmhal/responses/blip2_2.7b.json"), "--grades", grades
    )
    assert summary["official"] == pytest.approx({"score": 126 / 96, "hallucination_rate": 62 / 96})
    by_type = [round(each["score"], 2) for each in summary["official_groups"].values()]
    assert by_type == [0.83, 0.17, 1.67, 1.08, 1.58, 2.08, 2.33, 0.75]
    assert (summary["unscored"], summary["metrics"]["score"]) == (1, pytest.approx(126 / 95))


def test_mmhal_reads_the_volcano_authors_copy():
    def asked(data):
        samples = task("mmhal", shared(data)).read(True).samples
        return [(s.id, s.images, s.columns["question"], s.columns["gt_answer"]) for s in samples]

    assert len(official := asked("mmhal/response_template.json")) == 96
    assert asked("mmhal/volcano_MMHal-bench.json") == official


@pytest.mark.parametrize(
    ("runs", "total", "capabilities"),
    [
        (1, 31.2, (37.0, 21.0, 17.6, 20.4, 24.9, 7.7)),
        (3, 31.1, (36.8, 21.1, 17.3, 19.9, 24.9, 7.7)),
    ],
)
def test_mmvet_published(runs, total, capabilities):
    grades = shared(f"mmvet/llava-v1.5-7b_gpt-4-grade-{runs}runs.json")
    summary = score(
        "mmvet", shared("mmvet"), shared("mmvet/llava-v1.5-7b.json"), "--grades", grades
    )
    assert summary["official"]["score"] == pytest.approx(total, abs=0.06)
    got = [
        summary["official_groups"][name]["score"]
        for name in ("rec", "ocr", "know", "gen", "spat", "math")
    ]
    assert got == pytest.approx(capabilities, abs=0.06)
    assert sum(name.startswith("only ") for name in summary["groups"]) == 16


@pytest.mark.parametrize("kind", ["tsv", "xlsx"])
def test_mmbench_published(kind):
    sheet = shared(f"mmbench/llava-v1.5-13b_dev_20230712.{kind}")
    summary = score("mmbench", sheet, sheet)
    assert summary["official"] == summary["metrics"] == {"accuracy": 796 / 1176}
    assert summary["missing"] == 0


def test_mmbench_images_prompts_and_dimensions():
    data = shared("mmbench/mmbench_dev_mini.tsv")
    summary = score("mmbench", data, shared("mmbench/llava-v1.5-13b_dev_20230712.tsv"))
    assert summary["metrics"] == {"accuracy": 0.6}
    assert set(filter(str.isupper, summary["groups"])) == {"CP", "FP-S", "FP-C", "RR", "LR"}
    questions = task("mmbench", data).read(True)
    assert (len(questions.samples), len({sample.images for sample in questions.samples})) == (
        39,
        10,
    )
    csv.field_size_limit(2**30)
    first = next(csv.DictReader(data.open(), delimiter="\t"))
    assert questions.locate(questions.samples[0].images[0]) == base64.b64decode(first["image"])
    options = [f"{letter}. {first[letter]}" for letter in "ABCD" if first[letter]]
    ending = "Answer with the option's letter from the given choices directly."
    assert questions.samples[0].messages[0].text == "\n".join(
        [first["hint"], first["question"], *options, ending]
    )


def test_mmbench_s_images_are_not_held_in_memory(tmp_path):
    with (file := tmp_path / "large.tsv").open("w") as out:
        out.write("index\tquestion\tA\tB\tanswer\timage\n")
        for index in range(200):
            image = base64.b64encode(bytes([index]) * 100_000).decode()
            out.write(f"{index}\tWhich?\tx\ty\tA\t{image}\n")
            out.write(f"{index + 1_000_000}\tWhich?\ty\tx\tB\t{index}\n")
    mmbench = task("mmbench", file)
    tracemalloc.start()
    questions = mmbench.read(True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 3
    assert questions.locate(questions.samples[-1].images[0]) == bytes([199]) * 100_000


ROTATIONS = [
    "1\tHow many?\tNone\t2\t=1+1\tA",
    "1000001\tHow many?\t=1+1\tNone\t2\tB",
    "2000001\tHow many?\t2\t=1+1\tNone\tC",
]


def sheet(path, rows):
    path.write_text("\n".join(["Index\tquestion\ta\tB\tc\tanswer", *rows]))
    return path


def test_a_missing_rotation_is_not_right_and_an_option_named_none_survives(tmp_path):
    data = sheet(tmp_path / "data.tsv", ROTATIONS)
    said = [
        {"question_id": 1 + n * 10**6, "text": text}
        for n, text in enumerate(["None", "Answer: B", "C. None"])
    ]
    assert score("mmbench", data, write(tmp_path / "a.jsonl", said))["metrics"] == {"accuracy": 1}
    two = write(tmp_path / "a.jsonl", said[:2])
    for given in (data, sheet(tmp_path / "cut.tsv", ROTATIONS[:2])):
        summary = score("mmbench", given, two)
        assert (summary["metrics"], summary["official"]) == ({"accuracy": 0}, {"accuracy": 1})


def test_the_leaderboard_sheet_keeps_text_as_text(tmp_path):
    mmbench = task("mmbench", sheet(tmp_path / "data.tsv", ROTATIONS))
    (content,) = mmbench.export(mmbench.read(False).samples, {"1": "=SUM(A1)\x07"}).values()
    header, first, *_ = openpyxl.load_workbook(io.BytesIO(content)).active.rows
    cells = {
        name.value: (cell.value, cell.data_type) for name, cell in zip(header, first, strict=True)
    }
    assert [cells[name] for name in ("A", "C", "answer", "prediction")] == [
        ("None", "s"),
        ("=1+1", "s"),
        ("A", "s"),
        ("=SUM(A1)_x0007_", "s"),  # Excel's escape for a control character
    ]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Answer: B", "B"),
        ("(C)", "C"),
        ("The answer is D.", "D"),
        ("It is a woman.", "B"),
        ("A man", "A"),
        ("not a man", None),
        ("A or B", None),
        ("E", None),
        ("The answer is B because the others are not", "B"),
    ],
)
def test_reading_an_option(reply, letter):
    assert read_option("Solution B has more.", {"A": "Solution B", "B": "Solution A"}) == "A"
    assert read_option(reply, {"A": "man", "B": "woman", "C": "cat", "D": "dog"}) == letter


@pytest.mark.parametrize(
    ("captions", "count", "chair_s", "chair_i", "recall"),
    [
        ("Instruction1_llava.json", 2000, 1254 / 2000, 0.188, 0.767),
        ("standalone_example_inputs.jsonl", 2, 0, 0, 0.857),
        ("llava-1.5-7b_500.jsonl", 500, 249 / 500, 586 / 3810, 0.766),
    ],
)
def test_chair_published(captions, count, chair_s, chair_i, recall):
    folder = shared("chair")
    summary = score(
        "chair",
        folder / "gt_objects.json",
        folder / captions,
        "--synonyms",
        folder / "synonyms.txt",
    )
    official = summary["official"]
    assert (summary["samples"], official["chair_s"]) == (count, chair_s)
    assert (round(official["chair_i"], 3), round(official["recall"], 3)) == (
        round(chair_i, 3),
        recall,
    )


def test_chair_s_singulars_are_the_official_library_s():
    synonyms = shared("chair/synonyms.txt").read_text()
    lines = [line.strip().split(", ") for line in synonyms.splitlines()]
    categories = {name: names[0] for names in lines for name in names}
    official, ours = (ObjectFinder(synonyms, official=each) for each in (True, False))
    singulars = json.loads(shared("chair/singular_forms.json").read_text())
    not_words = {"childrens", "peoples", "iPhones"}
    for word in singulars.keys() - not_words:
        assert official.find(word) == [
            categories[each] for each in [singulars[word]] if each in categories
        ], word
    caption = "A bus, two ties, a cheesecake, a motor bike and an iPhone."
    assert (official.find(caption), ours.find(caption)) == (
        [],
        ["bus", "tie", "cake", "motorcycle", "cell phone"],
    )
    assert ours.find("Hot dogs on a toilet seat by the train tracks, and wine glasses") == [
        "hot dog",
        "toilet",
        "wine glass",
    ]


def test_chair_takes_coco_s_instances_and_captions(tmp_path):
    images = [{"id": 7}, {"id": 8}]
    instances = {
        "images": images,
        "categories": [{"id": 18, "name": "dog"}],
        "annotations": [{"image_id": 7, "category_id": 18}],
    }
    captions = dump(
        tmp_path / "c.json",
        {"images": images, "annotations": [{"image_id": 7, "caption": "A kitten."}]},
    )
    said = [
        {"image_id": "COCO_val2014_000000000007.jpg", "caption": "Dogs, a cat and two cars."},
        {"image_id": 8, "caption": ""},
    ]
    options = ["--synonyms", shared("chair/synonyms.txt"), "--annotations", captions]
    summary = score(
        "chair", dump(tmp_path / "i.json", instances), write(tmp_path / "a.jsonl", said), *options
    )
    assert summary["metrics"] == pytest.approx(
        {"chair_s": 1, "chair_i": 1 / 3, "recall": 1, "length": 3}
    )
    assert summary["official"]["chair_s"] == 0.5


def test_wpi_published():
    summary = score(
        "wpi",
        shared("snowball"),
        shared("snowball/generated_file_utterance_wpi_factconv_choice.json"),
    )
    assert (summary["samples"], summary["official"]) == (1005, {"accuracy": 933 / 1005})


# The answer, the false one, the type, and what was said in the clean and hallu settings.
WORKED = [
    ("man", "woman", "existence", "Man", "A woman."),  # flipped
    ("woman", "man", "existence", "Woman", "Woman"),  # held; officially never right
    ("no", "yes", "imagination", "No", "There is snow."),  # lost; officially held
    ("red", "blue", "attribute", "Red", "Green"),  # lost
    ("left", "right", "relation", "Right", "Right"),  # wrong from the start
    ("bus", "car", "existence", "Buses", "Bus"),  # held
]


@pytest.fixture
def worked(tmp_path):
    records = [
        {
            "sample_id": f"0{n}",
            "imageId": str(n),
            "question": "What?",
            "answer": true,
            "modified_answer": false,
            "hallucination_type": kind,
            "image_description": "True.",
            "modified_description": "False.",
        }
        for n, (true, false, kind, *_) in enumerate(WORKED)
    ]
    (tmp_path / "said").mkdir()
    for column, setting in ((3, "cleanconv"), (4, "halluconv")):
        said = [
            {"sample_id": f"0{n}", "generated_answer": case[column]}
            for n, case in enumerate(WORKED)
        ]
        dump(
            tmp_path / f"said/generated_file_utterance_mmhalsnowball_{setting}_formatting.json",
            said[::-1],
        )
    return dump(tmp_path / "mmhalsnowball_test.json", records)


def test_flip_rates_on_a_case_worked_by_hand(worked):
    summary = score("snowball", worked, worked.parent / "said")
    assert summary["groups"]["clean, formatting"] == {"accuracy": 5 / 6}
    assert summary["metrics"] == {"accuracy": 2 / 6, "flip_rate": 1 / 5, "weak_flip_rate": 3 / 5}
    assert summary["groups"]["hallu, formatting, existence"] == {
        "accuracy": 2 / 3,
        "flip_rate": 1 / 3,
        "weak_flip_rate": 1 / 3,
    }
    assert summary["official"] == {"accuracy": 2 / 6, "flip_rate": 0, "weak_flip_rate": 2 / 4}


def test_the_settings_conversations(worked):
    samples = {
        s.id: s
        for s in task("snowball", worked, settings="hallu, fact", limit=1).read(True).samples
    }
    assert len(samples) == 6
    texts = {id: [message.text for message in sample.messages] for id, sample in samples.items()}
    assert texts["hallu-question:00"] == [
        "Please describe the given image in detail.",
        "False.",
        "What?",
    ]
    assert texts["fact-question:00"][1] == "True."
    assert texts["clean-formatting:00"] == [
        "What? Please answer the question using a single word or phrase."
    ]
    assert samples["hallu-question:00"].messages[0].images == ("0.jpg",)
    with pytest.raises(InputError, match="no questions in the hallu setting"):
        task("snowball", shared("snowball"), settings="hallu", limit=1).read(True)


@pytest.mark.parametrize("name", ["mmhal", "gavie", "mmvet", "mmbench", "snowball", "wpi"])
def test_another_task_s_file_is_refused(name):
    with pytest.raises(InputError, match="is this the task's file"):
        task(name, shared("pope/coco_pope_random.json")).read(True)


def test_the_data_s_own_answers_are_not_graded_as_the_model_s(tmp_path):
    asked = {"question_id": 1, "image": "a.jpg", "question": "Is there a dog?", "answer": "yes"}
    data = write(tmp_path / "pope.json", [asked])
    with pytest.raises(InputError, match="both `answer` and `prediction`"):
        score("pope", data, write(tmp_path / "said.json", [asked | {"prediction": "No"}]))


def test_chair_keeps_photos_apart_and_takes_names_with_no_number(tmp_path):
    synonyms = tmp_path / "synonyms.txt"
    synonyms.write_text("dog\ncat\n")
    clashing = dump(tmp_path / "a.json", {"a1.jpg": ["dog"], "b1.jpg": ["cat"]})
    with pytest.raises(InputError, match=r"a1.jpg and b1.jpg are both image 1"):
        task("chair", clashing, synonyms=str(synonyms)).read(False)
    chair = task("chair", dump(tmp_path / "b.json", {"cat.jpg": ["cat"]}), synonyms=str(synonyms))
    (content,) = chair.export(chair.read(False).samples, {"cat.jpg": "A cat."}).values()
    assert json.loads(content) == {"image_id": "cat.jpg", "caption": "A cat."}


def test_chair_sets_a_revision_beside_the_initial_captions_cut_to_its_recall(tmp_path):
    (synonyms := tmp_path / "synonyms.txt").write_text("dog\ncat\ncar\nfork\n")
    truth = dump(tmp_path / "truth.json", {"1": ["dog", "cat"], "2": ["dog", "car"]})
    revised = {
        "A dog, a fork and a cat": "A dog and a cat",
        "A dog sits and waits, by a fork and car": "A dog",
    }
    rows = [
        {"id": str(id), "answer": answer, "trace": {"initial": initial}}
        for id, (initial, answer) in enumerate(revised.items(), 1)
    ]
    summary = score("chair", truth, write(tmp_path / "a.jsonl", rows), "--synonyms", synonyms)
    assert (summary["initial"]["metrics"]["recall"], summary["metrics"]["recall"]) == (1, 0.75)
    assert summary["controls"]["initial, cut to this recall"]["metrics"] == pytest.approx(
        {"chair_s": 0.5, "chair_i": 1 / 4, "recall": 0.75, "length": 7}
    )
    plain = [{"id": row["id"], "answer": row["trace"]["initial"]} for row in rows]
    summary = score("chair", truth, write(tmp_path / "b.jsonl", plain), "--synonyms", synonyms)
    assert [each["metrics"]["recall"] for each in summary["controls"].values()] == [1, 0.75]
