"""Feedback on descriptions, and the annotations that are a map from photo to objects."""

import json
import random
import re

import pytest

from tests.builders.test_builders import turns_of
from tests.support.cluster import lines_of, ray_head
from tests.support.data import SMOLVLM, shared
from tests.support.servers import serving_chat
from volcano_ray import InputError
from volcano_ray.builders.coco import Annotations, ListedPhoto, Photo, Statistics
from volcano_ray.builders.descriptions import MOST_CHECKED, Description, Reading, on_own_text
from volcano_ray.builders.passages import cuts, twins
from volcano_ray.builders.sources import Sources
from volcano_ray.builders.truth import Categories, Truth
from volcano_ray.eval.scoring.objects import ObjectFinder

CATEGORIES = ["person", "dog", "cat", "couch", "train", "truck", "remote"]
KNOWN = Categories(CATEGORIES, "couch, sofa")
TEXT = "A man sits on a sofa. A cat sleeps on the floor. There is a lamp near the window."
NAMED = ["man", "sofa", "cat", "lamp", "window"]


def described(text, doubted=(), added=(), truncated=()):
    claims = [
        {"start": word.start(), "support": 0.1 if word[0] in doubted else 0.95}
        for word in re.finditer(r"\w+", text)
    ]
    trace = {"initial": text, "claims": claims, "added": list(added), "truncated": truncated}
    return Description.of(trace)


def listed(*names):
    return ListedPhoto("a.jpg", names=list(names))


def cases_of(description, photo, seed=0):
    truth = Truth(KNOWN, photo, Statistics.of((), CATEGORIES).absent(photo), 0.4)
    return on_own_text(description, truth, random.Random(seed))


def findings(feedback):
    found = re.findall(r"\d\. (?:Is|Are) there (?:an? )?(.*?)\? (Yes|No)\.", feedback)
    return {name: said == "Yes" for name, said in found}


def test_a_true_description_is_left_alone_whatever_verify_doubts_of_a_category():
    (case,) = cases_of(described(TEXT, ["cat"], ["dog"]), listed(*CATEGORIES))
    assert findings(case["feedback"]) == dict.fromkeys(NAMED, True)
    assert case["feedback"].endswith("Yes. The initial answer is right.")
    assert (case["revision"], case["is_right"], case["options"]) == (TEXT, True, None)


def test_false_claims_go_and_a_missed_object_comes():
    description, photo = described(TEXT, ["window"], ["dog"]), listed("person", "couch", "dog")
    cases = [cases_of(description, photo, seed)[0] for seed in range(30)]
    revision = "A man sits on a sofa. There is a lamp. The image also shows a dog."
    for case in cases:
        found = findings(case["feedback"])
        assert found == {name: name not in ("cat", "window") for name in NAMED}
        false = [name for name in found if not found[name]]
        assert case["feedback"].endswith(f"Remove the {false[0]} and the {false[1]}. Add a dog.")
        assert case["revision"] == revision
    assert {str(case["options"]) for case in cases} == {"None", str([revision, TEXT])}
    # A finding's number does not give it away.
    assert {case["feedback"].split("? ")[1][:2] for case in cases} == {"Ye", "No"}


def test_of_many_objects_the_false_and_the_doubted_are_checked():
    text = f"{TEXT} A vase stands on a shelf. A dog lies on a rug."
    case, again = cases_of(described(text, ["rug"]), listed("person", "couch", "cat"))
    found = findings(case["feedback"])
    assert (len(found), found["dog"], found["rug"]) == (MOST_CHECKED, False, False)
    assert (findings(again["feedback"]), again["stages"]) == (found, ["critique"])


def test_only_an_object_that_is_there_and_can_be_seen_is_added():
    whole, speck = [0, 0, 1, 1], [0, 0, 0.1, 0.1]
    boxes = [("person", whole), ("couch", whole), ("remote", speck)]
    imagined = described(TEXT, added=["dog"])
    assert "Add" not in cases_of(imagined, Photo("a", boxes))[0]["feedback"]
    with_truck = Photo("a", [*boxes, ("truck", whole)])
    assert cases_of(imagined, with_truck)[0]["feedback"].endswith("Add a truck.")


@pytest.mark.parametrize(
    ("name", "category"),
    [("fire truck", "truck"), ("train station", None), ("women", "person"), ("sofas", "couch")],
)
def test_a_name_s_category(name, category):
    assert KNOWN.of(name) == category


@pytest.mark.parametrize(("name", "beside"), [("toilet bowl", "toilet"), ("bear", "teddy bear")])
def test_a_name_that_only_sounds_like_an_absent_category_is_left_to_verify(name, beside):
    known = Categories(["bowl", "bear", beside], "")
    truth = Truth(known, listed(beside), ["bowl", "bear"], 0.4)
    assert [truth.holds(name, each) for each in (0.9, 0.1)] == [True, False]
    assert not Truth(known, listed(), ["bowl", "bear", beside], 0.4).holds(name.split()[-1], 0.9)


def test_with_no_annotations_a_twin_s_object_is_rare_and_no_other_word_for_a_named_one():
    photos = [listed("tree", "person"), listed("tree", "couch"), listed("kite")]
    statistics = Statistics.of(photos, ["tree", "person", "couch", "kite"])
    assert KNOWN.unlikely(statistics, described(TEXT).as_photo("a"), len(photos)) == ["kite"]


def test_a_sentence_that_was_cut_off_is_not_taught():
    assert described(f"{TEXT} A dog is", truncated=["answer"]).reading.text == TEXT


def test_a_twin_differs_in_one_object_alone_from_a_sentence_that_is_sure():
    sure, absent = set(NAMED) - {"cat"}, ["elephant", "cat"]
    draws = map(random.Random, range(20))
    cases = [case for draw in draws for case in twins(Reading.of(TEXT), sure, absent, draw)]
    for case in cases:
        true, false = (re.sub(r"\b([Aa])n\b", r"\1", text).split() for text in case["options"])
        changed = {b.strip(".") for a, b in zip(true, false, strict=True) if a != b}
        assert changed == {"elephant"}
        assert "a elephant" not in case["options"][1].lower()
        assert ("Is there an elephant? No." in case["feedback"]) != case["is_right"]
    said = {case["options"][0] for case in cases}
    assert said == {"A man sits on a sofa.", "There is a lamp near the window."}
    assert {case["is_right"] for case in cases} == {True, False}


def test_a_made_up_finding_is_obeyed_and_never_taught():
    cases = list(cuts(Reading.of(TEXT), random.Random(0)))
    assert len({case["revision"] for case in cases}) == 3
    for case in cases:
        assert (case["initial"], case["stages"]) == (TEXT, ["revise"])
        assert findings(case["feedback"]) == {name: name in case["revision"] for name in NAMED}
    assert not list(cuts(Reading.of("It is dark."), random.Random(0)))


def test_a_map_names_its_photos_by_id_name_or_stem(tmp_path):
    files = ["000000000009.jpg", "COCO_val2014_000000000139.jpg", "dog.png", "cat.jpg", "other.jpg"]
    for name in files:
        (tmp_path / name).touch()
    objects = {
        "9": ["bowl"],
        "139": [" tv\xa0set", "tv set"],
        "dog.png": ["dog"],
        "cat": [],
        "5": ["cow"],
    }
    (file := tmp_path / "objects.json").write_text(json.dumps(objects))
    assert Sources(data=str(file)).data_is_annotations()
    drops = {}
    photos = Annotations([file]).photos_in(str(tmp_path), None, drops.__setitem__)
    assert {name: photo.things for name, photo in photos.items()} == dict(
        zip(files, (["bowl"], ["tv set"], ["dog"]), strict=False)
    )
    assert drops == {"cat.jpg": "no annotated object", "5": "no image file"}
    (bad := tmp_path / "bad.json").write_text(json.dumps({"a.jpg": ["dog"], "b.jpg": None}))
    with pytest.raises(InputError, match=r"the objects of b\.jpg must be a list"):
        Annotations([bad])
    (tmp_path / "9.png").touch()
    with pytest.raises(InputError, match="are both the photo 9"):
        Annotations([file]).photos_in(str(tmp_path), None, drops.__setitem__)


@pytest.mark.slow
def test_both_teachers_correct_real_descriptions(tmp_path):
    photos, objects = shared("coco/train2017"), shared("coco/train2017_objects.json")
    synonyms = shared("chair/synonyms.txt")
    flags = ["--model", SMOLVLM, "--images", photos, "--limit", 3, "--max-new-tokens", 60]
    with ray_head("--num-cpus=2", "--num-gpus=0") as head:
        command = ["build", "feedback", *flags, "--quizzed", 0, "--out", tmp_path / "annotated"]
        head.summary(*command, "--data", objects, "--synonyms", synonyms)
        command = ["build", "feedback", *flags, "--teacher", "self", "--out", tmp_path / "self"]
        built = head.summary(*command)["built"]
        records = (tmp_path / "self/feedback.json").read_bytes()
        assert head.summary(*command)["built"] == built
        assert (tmp_path / "self/feedback.json").read_bytes() == records
        said = head.call("volcano-ray", *command, "--data", objects, status=2)[1]
    assert "takes no --data" in said
    assert built["descriptions_right"] + built["descriptions_wrong"] == 3
    assert built["right"] == built["wrong"] > 0
    truth, finder = (
        json.loads(objects.read_text()),
        ObjectFinder(synonyms.read_text(), official=False),
    )
    for id, (_, feedback) in turns_of(tmp_path / "annotated/feedback.json").items():
        for name, finding in findings(feedback).items():
            for category in finder.find(name)[-1:]:
                assert (category in truth[str(int(id[:12]))]) == finding
    letters = [
        a for id, (_, a) in turns_of(tmp_path / "self/feedback.json").items() if "decide" in id
    ]
    assert letters.count("A") == letters.count("B") == built["decide"] // 2
    assert len(turns_of(tmp_path / "self/corrected.json")) == 3


@pytest.mark.slow
def test_a_description_that_cannot_be_checked_is_dropped(tmp_path):
    flags = ["--teacher", "self", "--images", shared("coco/train2017"), "--limit", 2]
    with serving_chat(lambda *_: TEXT) as server, ray_head("--num-cpus=2", "--num-gpus=0") as head:
        flags += ["--endpoint", server.url, "--model", "m", "--out", tmp_path]
        head.call("volcano-ray", "build", "feedback", *flags, status=2)
    reasons = [each["reason"] for each in lines_of(tmp_path / "dropped.jsonl")]
    assert [reason.partition(":")[0] for reason in reasons] == [
        "the description could not be checked"
    ] * 2
    assert not (tmp_path / "feedback.json").exists()
