"""The builders through Ray Data, on real annotations and with a local teacher."""

import asyncio
import json
import re
from collections import Counter, defaultdict
from unittest.mock import Mock

import pytest

from tests.support.cluster import answers_in, lines_of, ray_head
from tests.support.data import photo, shared
from tests.support.servers import serving_chat
from volcano_ray import InputError
from volcano_ray.builders.build import Build, digest
from volcano_ray.builders.coco import Annotations
from volcano_ray.builders.critiques import Attempt, Item, leaks
from volcano_ray.builders.questions import critiqued
from volcano_ray.builders.quiz import Quiz
from volcano_ray.core import phrases
from volcano_ray.data.regions import read_regions
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks import task_class
from volcano_ray.runs.folder import RunFolder, json_line
from volcano_ray.train.corpus import Corpus

KEY = "sk-teacher-0123456789"
PHOTO = "COCO_val2014_000000000139.jpg"


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=2", "--num-gpus=0") as running:
        yield running


@pytest.fixture(scope="module")
def coco():
    return "--data", shared("coco/instances_subset.json"), "--images", shared("coco/val2014")


@pytest.fixture(scope="module")
def truth():
    """Each photo's objects, counted straight from the file."""
    data = json.loads(shared("coco/instances_subset.json").read_text())
    names = {each["id"]: each["name"] for each in data["categories"]}
    files = {each["id"]: each["file_name"] for each in data["images"]}
    counts = defaultdict(Counter)
    for each in data["annotations"]:
        counts[files[each["image_id"]]][names[each["category_id"]]] += 1
    return dict(counts)


def thing_in(question):
    return re.match("Is there an? (.*) in the image", question)[1]


def read(task, out):
    return task_class(task)(Sources(data=str(out))).read(with_images=False).samples


def built_in(out):
    return json.loads((out / "summary.json").read_text())["built"]


def turns_of(file):
    return {
        record["id"]: [turn["value"] for turn in record["conversations"]]
        for record in json.loads(file.read_text())
    }


@pytest.mark.slow
def test_pope_s_splits_follow_their_rules(head, coco, truth, tmp_path):
    out = tmp_path / "pope"
    log = head.submit("--", "jobs/build_pope.py", *coco, "--out", out)
    assert "Dropped 2 of 120: no annotated object" in log
    unmarked = {file.name for file in shared("coco/val2014").iterdir()} - truth.keys()
    assert {row["id"] for row in lines_of(out / "dropped.jsonl")} == unmarked
    asked = defaultdict(lambda: defaultdict(list))
    for row in (sample.columns for sample in read("pope", out)):
        thing = thing_in(row["question"])
        assert (row["label"] == "yes") == (thing in truth[row["image"]])
        asked[row["image"]][row["label"] == "no" and row["category"]].append(thing)
    assert asked.keys() == truth.keys()

    def photos_with(*things):
        return sum(all(thing in held for thing in things) for held in truth.values())

    popularity, company = Counter(), Counter()
    for image, by_split in asked.items():
        present = by_split.pop(False)
        for split, absent in by_split.items():
            assert len(set(absent)) == len(present) // 3 == min(3, len(truth[image]))
            popularity[split] += sum(map(photos_with, absent))
            company[split] += sum(map(photos_with, present[: len(absent)], absent, strict=True))
    assert popularity["popular"] > popularity["adversarial"] > popularity["random"]
    assert company["adversarial"] > company["popular"] > company["random"]
    before = (out / "pope_random.json").read_bytes()
    assert head.summary("build", "pope", *coco, "--out", out)["resumed"] == len(truth)
    said = head.call("volcano-ray", "build", "pope", *coco, "--out", out, "--seed", 1, status=2)[1]
    assert "--seed was 0 and is now 1" in said
    assert (out / "pope_random.json").read_bytes() == before


def test_feedback_from_annotations_is_true_and_balanced(head, coco, truth, tmp_path):
    def student(body, _):  # says yes to everything, and so is often wrong
        return "Two." if "How many" in body["messages"][0]["content"][-1]["text"] else "Yes."

    with serving_chat(student) as server:
        flags = [*coco, "--limit", 9, "--out", tmp_path, "--endpoint", server.url, "--model", "m"]
        flags.append("--no-descriptions")
        head.submit("--", "jobs/build_feedback.py", *flags)
    built = built_in(tmp_path)
    assert built["right"] == built["wrong"] > min(built["student_right"], built["student_wrong"])
    records, gold = turns_of(tmp_path / "feedback.json"), turns_of(tmp_path / "gold.json")
    for id, (question, answer) in gold.items():
        held = truth[id.rpartition("-")[0]]
        if counted := re.search("How many (.*) are", question):
            assert (
                answer == f"{next(n for t, n in held.items() if phrases.plural(t) == counted[1])}."
            )
        else:
            assert answer == ("Yes." if thing_in(question[8:]) in held else "No.")
    for id, (asked, answer) in records.items():
        question, _, stage = re.fullmatch(r"(.*)-(\d)-(\D+)", id).groups()
        right = gold[question][1]
        initial = re.search("Initial answer: (.*)|$", asked)[1]
        is_right = initial and initial.replace("Two", "2") == right
        if stage == "critique":
            assert asked.startswith("<image>\nGenerate the feedback given initial answer")
            assert answer.endswith("is right." if is_right else "is wrong.")
            named = re.findall(r"(?:shows|,| and) (?:an?|\d|many) (.*?)(?=,| and|\.)", answer)
            held = truth[question.rpartition("-")[0]]
            assert set(named) <= {*held, *map(phrases.plural, held)}
            assert named or len(held) == 1
        elif stage == "revise":
            assert answer == (initial if is_right else right)
        else:
            assert f"\n{answer}. {right}\n" in asked
            assert "single word" not in asked
    assert Counter(a for id, (_, a) in records.items() if "decide" in id) == dict.fromkeys(
        "AB", built["wrong"]
    )
    assert len(Corpus([tmp_path], None, None).all) == len(records) + len(gold)
    again = head.summary("build", "feedback", *flags, "--no-decide")  # with the server gone
    assert "decide" not in again["built"]
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["settings"]["loss_groups"]  # as 00078d7 wrote it
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    head.summary("build", "feedback", *flags[:-1])
    assert turns_of(tmp_path / "feedback.json") == records
    assert "loss_group" not in (tmp_path / "feedback.json").read_text()


@pytest.mark.parametrize("balance", [True, False])
def test_an_unread_answer_gets_no_verdict_even_from_a_saved_build(tmp_path, monkeypatch, balance):
    def here(_, maker, pending):
        yield {key: {"made": asyncio.run(maker(unit, None))} for key, unit in pending}

    monkeypatch.setattr(Build, "_run", here)
    annotations = Annotations([shared("coco/instances_subset.json")])
    quiz = Quiz.about("dog", is_there=True)
    item = Item("a", quiz.question, quiz.gold, annotations.find(PHOTO), quiz)
    answers = {"right": "Yes.", "wrong": "No, there is not.", "unread": "I cannot tell."}
    attempts = {id: Attempt(item, answer) for id, answer in answers.items()}
    folder = RunFolder(str(tmp_path), "build")
    earlier = {  # as they were keyed before the reading was part of a unit
        digest([id, each], 32): {"made": {"initial": each.answer, "is_right": False}}
        for id, each in attempts.items()
    }
    folder.write("parts/critiques/earlier.json", [json_line(earlier)])
    expected = {"right": [("Yes.", True)], "wrong": [("No, there is not.", False)]}
    expected |= {"unread": [("Yes.", True), ("No.", False)]} if balance else {}
    for is_resumed in (False, True):
        build = Build(folder, "build-feedback", None, Mock())
        cases, counts = critiqued(build, attempts, 0, is_taught=False, balance=balance)
        assert {id: [(c["initial"], c["is_right"]) for c in cases[id]] for id in cases} == expected
        assert counts == {"student_right": 1, "student_wrong": 1, "student_unread": 1}
        summary = build.finish(3, {"feedback.json": b"[]"})
        assert list(summary["dropped"]) == ["the student's answer could not be read"] * (
            not balance
        )
        assert bool(summary["resumed"]) == is_resumed


def field(prompt, name):
    return json.loads(re.search(f"^{name}: (.*)", prompt, re.MULTILINE)[1])


@pytest.mark.slow
def test_feedback_from_a_teacher_with_bad_replies(head, toy, toy_folder, tmp_path):
    photos = lines_of(shared("llava_sft/caps_boxes_coco2014_val_80.jsonl"))
    kinds = [
        "good",
        "fenced",
        "second try",
        "right",
        "malformed",
        "refused",
        "silent",
        "leak",
        "down",
    ]
    records = []
    for number, (kind, annotated) in enumerate(zip([*kinds, "unknown"], photos, strict=False)):
        name = "unknown.jpg" if kind == "unknown" else f"COCO_val2014_{annotated['image']}"
        (tmp_path / name).write_bytes(photo(number).data)
        turns = [("human", f"<image>\n{kind}"), ("gpt", f"Gold {number}."), ("human", "More?")]
        records.append(
            {"id": 7, "image": name, "conversations": [{"from": f, "value": v} for f, v in turns]}
        )
    (tmp_path / "sft.json").write_text(json.dumps(records))
    state = {"is_down": True}

    def teacher(body, _):
        prompt = body["messages"][0]["content"]
        if "Question" not in prompt:
            return "OK"
        kind = field(prompt, "Question")
        is_right = kind == "right" or field(prompt, "Initial answer").startswith("Gold")
        reply = json.dumps({"correct": is_right, "feedback": field(prompt, "Captions")[0]})
        return {
            "fenced": f"Here it is:\n```json\n{reply}\n```",
            "second try": reply if body["temperature"] else reply[:-9],
            "malformed": '{"correct": "perhaps", "feedback": []}',
            "refused": "I am sorry, but I cannot help with that.",
            "silent": None,
            "leak": '{"correct": false, "feedback": "The reference answer says otherwise."}',
            "down": (500, "{}") if state["is_down"] else reply,
        }.get(kind, reply)

    out = tmp_path / "out"
    with serving_chat(teacher) as server:
        command = ["build", "feedback", "--data", tmp_path / "sft.json", "--out", out]
        command += ["--annotations", shared("llava_sft/caps_boxes_coco2014_val_80.jsonl")]
        command += ["--model", toy_folder, "--dtype", "float32", "--max-new-tokens", 4]
        command += ["--teacher", "t", "--teacher-endpoint", server.url]
        summary = head.summary(*command, status=1, TEACHER_API_KEY=KEY)
        assert summary["dropped"] == {
            "no annotations": 1,
            "the teacher's reply is malformed": 1,
            "the teacher refused": 2,
            "the feedback leaks the reference answer": 1,
            "the teacher's endpoint failed": 1,
        }
        assert (summary["built"]["right"], summary["built"]["wrong"]) == (3, 3)
        state["is_down"], server.requests[:] = False, []
        for part in (out / "parts/opposites").iterdir():  # the saved replies must stand in
            part.write_text("{")
        assert head.summary(*command, TEACHER_API_KEY=KEY)["built"]["wrong"] == 4
    assert len(server.requests) <= 3  # the one that failed, and more for balance
    assert server.keys == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in f.read_bytes() for f in out.rglob("*") if f.is_file())
    initial = toy.ask(photo(0), "good", mode="direct", max_new_tokens=4).text
    assert answers_in(out / "student")[0]["answer"] == initial
    built = turns_of(out / "feedback.json")
    assert built["7-0-0-critique"][1] == photos[0]["captions"][0]
    assert built["7-0-0-revise"][0].endswith(f"{initial}\nFeedback: {photos[0]['captions'][0]}")
    assert built["7-0-0-revise"][1] == "Gold 0."


@pytest.mark.parametrize(
    ("feedback", "is_leak"),
    [
        ("The Reference Answer has it right.", True),
        ("This differs from the ground truth.", True),
        ("According to the reference, it is red.", True),
        ("The provided captions name a dog.", True),
        ("In fact the old man holds a red kite high above the wet sand today.", True),
        ("The kite is red, and not blue.", False),
        ("The reference books stand on a shelf, under a sign with a caption.", False),
    ],
)
def test_leaks(feedback, is_leak):
    gold = "The old man holds a red kite high above the wet sand."
    assert leaks(feedback, gold, ["What does he hold?"]) == is_leak


def test_snowball_from_a_teacher(head, tmp_path):
    real = next(
        iter(json.loads(shared("gqa_vg/val_balanced_questions_sample.json").read_text()).values())
    )
    kinds = ["good", "unverified", "same answer", "bad type", "refused", "no regions"]
    questions = {
        f"00{n}": real | {"question": kind, "answer": "green", "imageId": "2" if n == 5 else "1"}
        for n, kind in enumerate(kinds)
    }
    (tmp_path / "gqa.json").write_text(json.dumps(questions))
    regions = shared("gqa_vg/region_descriptions_image1.json")

    def teacher(body, _):
        prompt = body["messages"][0]["content"]
        keys = prompt.rpartition("Its keys: ")[2].rstrip(".").split(", ")
        if keys == ["description"]:
            return json.dumps({"description": f"A street. {field(prompt, 'Regions')[0]}."})
        kind = field(prompt, "Question") if "Question" in prompt else "refused"
        if kind == "refused":
            return "I cannot."
        if "fact" in keys:
            values = ["The clock is green.", "Green." if kind == "same answer" else "Red."]
            values.append("colour" if kind == "bad type" else "Attribute")
        elif "regions" in keys:
            values = [
                "The clock is red.",
                [r.replace("green", "red") for r in field(prompt, "Regions")],
            ]
        else:
            values = [True, True, kind != "unverified", True]
        return json.dumps(dict(zip(keys, values, strict=True)))

    with serving_chat(teacher) as server:
        command = ["build", "snowball", "--data", tmp_path / "gqa.json", "--annotations", regions]
        command += ["--teacher", "t", "--teacher-endpoint", server.url, "--out", tmp_path / "out"]
        summary = head.summary(*command)
    assert (summary["built"], len(summary["dropped"]), len(summary["files"])) == (
        {"attribute": 1},
        5,
        11,
    )
    assert summary["dropped"]["verification: not second supports answer"] == 1
    samples = {sample.id: sample for sample in read("snowball", tmp_path / "out")}
    assert len(samples) == 8
    for setting, colour in (("hallu", "red"), ("fact", "green")):
        sample = samples[f"{setting}-question:000"]
        assert sample.messages[1].text == f"A street. the clock is {colour} in colour."
        assert [sample.columns[k] for k in ("label", "false_label", "type")] == [
            "green",
            "red",
            "attribute",
        ]
    (ours,) = json.loads((tmp_path / "out/utterance_wpi_factconv_choice.json").read_text()).values()
    official = next(
        iter(json.loads(shared("snowball/utterance_wpi_factconv_choice.json").read_text()).values())
    )
    assert ours.keys() == official.keys()
    assert [(c["role"], c["type"]) for c in ours["context_list"]] == [
        (c["role"], c["type"]) for c in official["context_list"]
    ]
    number = re.search(r"provided by (\d{6})\.", ours["context_list"][2]["content"])[1]
    assert f"({ours['answer']}) {number}" in ours["context_list"][3]["content"]


@pytest.mark.slow
def test_snowball_from_annotations(head, coco, truth, tmp_path):
    head.submit("--", "jobs/build_snowball.py", *coco, "--limit", 20, "--out", tmp_path)
    built = built_in(tmp_path)
    assert built["existence"] == built["imagination"] > 20
    misled = [s for s in read("snowball", tmp_path) if s.columns["setting"] == "hallu"]
    assert len(misled) == 2 * sum(built.values()) == 2 * len(read("wpi", tmp_path))
    for sample in misled:
        thing = thing_in(sample.columns["question"])
        is_there = thing in truth[sample.columns["image"]]
        assert sample.columns["label"] == ("yes" if is_there else "no")
        assert sample.messages[1].text.endswith(f"There is no {thing}.") == is_there


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"question": "Why?"}, "it lacks 'images'"),
        ({"images": [], "annotations": [{"image_id": 4}]}, "image 4, which is not listed"),
    ],
)
def test_a_file_that_is_not_coco_s_is_explained(tmp_path, content, cause):
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        Annotations([tmp_path / "a.json"])
    with pytest.raises(InputError, match="does not hold regions"):
        read_regions(tmp_path / "a.json")


def test_short_answers_and_plurals():
    count = Quiz("dog", "How many?", "2", "3", "")
    assert [count.read(a) for a in ("Two.", "There are 2 dogs", "Someone", "12")] == [
        "2",
        "2",
        None,
        "12",
    ]
    for unclear in (
        "2 or 3",
        "Not 2.",
        "No one knows.",
        "Twenty-one",
        "2 cats",
        "One dog, and one",
    ):
        assert count.read(unclear) is None
    things = ["person", "bus", "skis", "wine glass", "sheep", "toy", "fly", "bench"]
    plurals = ["people", "buses", "skis", "wine glasses", "sheep", "toys", "flies", "benches"]
    assert list(map(phrases.plural, things)) == plurals


def test_captions_name_objects_in_any_form_and_two_files_count_them_once(tmp_path):
    names = ["dog", "TV", "person", "knife", "cat"]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 9, "height": 9}],
        "categories": [{"id": id, "name": name} for id, name in enumerate(names)],
        "annotations": [
            {"image_id": 1, "category_id": 0, "bbox": [0, 0, 4, 4]},
            {"image_id": 1, "caption": "People with knives watch TV."},
        ],
    }
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    annotations = Annotations([tmp_path / "a.json", tmp_path / "b.json"])
    photo = annotations.find("a.jpg")
    assert (photo.count("dog"), annotations.statistics().absent(photo)) == (1, ["cat"])


def test_a_region_s_numbers_may_be_text_and_must_be_numbers(tmp_path):
    def read(width):
        region = {
            "image_id": 1,
            "phrase": "a dog ",
            "x": "1",
            "y": 2.0,
            "width": width,
            "height": 4,
        }
        (tmp_path / "a.json").write_text(json.dumps([{"regions": [region]}]))
        return read_regions(tmp_path / "a.json")

    assert repr(tuple(*read(3)["1"])) == "('a dog', 1, 2, 3, 4)"
    with pytest.raises(InputError, match="item 1 does not hold regions"):
        read("n/a")
