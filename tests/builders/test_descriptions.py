"""Feedback on descriptions, and the annotations that are a map from photo to objects."""

import json
import random
import re

import pytest

from tests.builders.test_builders import turns_of
from tests.support.cluster import ray_head
from tests.support.data import SMOLVLM, shared
from volcano_ray import InputError
from volcano_ray.builders.coco import Annotations, ListedPhoto, Photo, Statistics
from volcano_ray.builders.descriptions import Description, on_own_text, on_twin
from volcano_ray.builders.sources import Sources
from volcano_ray.builders.truth import Truth
from volcano_ray.eval.scoring.objects import ObjectFinder

CATEGORIES = ["person", "dog", "cat", "couch", "train", "truck", "remote"]
TRUTH = Truth(Statistics.of((), CATEGORIES), "couch, sofa", 0.4)
TEXT = "A man sits on a sofa. A cat sleeps on the floor. There is a lamp near the window."


def described(text, doubted=(), added=(), truncated=()):
    claims = [
        {"start": word.start(), "support": 0.1 if word[0] in doubted else 0.95}
        for word in re.finditer(r"\w+", text)
    ]
    trace = {"initial": text, "claims": claims, "added": list(added), "truncated": truncated}
    return Description.of(trace)


def listed(*names):
    return ListedPhoto("a.jpg", names=list(names))


def test_a_true_description_is_left_alone_whatever_verify_doubts_of_a_category():
    case = on_own_text(described(TEXT, ["cat"], ["dog"]), listed(*CATEGORIES), TRUTH)
    findings = "Man: yes. Sofa: yes. Cat: yes. Lamp: yes. Window: yes."
    assert case["feedback"] == f"{findings} The initial answer is right."
    assert (case["revision"], case["is_right"], case["options"]) == (TEXT, True, None)


def test_false_claims_go_and_a_missed_object_comes():
    case = on_own_text(
        described(TEXT, ["window"], ["dog"]), listed("person", "couch", "dog"), TRUTH
    )
    assert case["feedback"] == (
        "Man: yes. Sofa: yes. Cat: no. Lamp: yes. Window: no. "
        "Remove the cat and the window. Add a dog."
    )
    assert case["revision"] == "A man sits on a sofa. There is a lamp. The image also shows a dog."
    assert case["options"] == [case["revision"], TEXT]


def test_only_an_object_that_is_there_and_can_be_seen_is_added():
    whole, speck = [0, 0, 1, 1], [0, 0, 0.1, 0.1]
    boxes = [("person", whole), ("couch", whole), ("remote", speck)]
    imagined = described(TEXT, added=["dog"])
    assert "Add" not in on_own_text(imagined, Photo("a", boxes), TRUTH)["feedback"]
    with_truck = Photo("a", [*boxes, ("truck", whole)])
    assert on_own_text(imagined, with_truck, TRUTH)["feedback"].endswith("Add a truck.")


@pytest.mark.parametrize(
    ("name", "category"),
    [("fire truck", "truck"), ("train station", None), ("women", "person"), ("sofas", "couch")],
)
def test_a_name_s_category(name, category):
    assert TRUTH.category(name) == category


@pytest.mark.parametrize(("name", "beside"), [("toilet bowl", "toilet"), ("bear", "teddy bear")])
def test_a_name_that_only_sounds_like_an_absent_category_is_left_to_verify(name, beside):
    truth = Truth(Statistics.of((), ["bowl", "bear", beside]), "", 0.4)
    assert [truth.holds(["bowl", "bear"], name, each) for each in (0.9, 0.1)] == [True, False]
    assert not truth.holds(["bowl", "bear", beside], name.split()[-1], 0.9)


def test_with_no_annotations_a_twin_s_object_is_rare_and_no_other_word_for_a_named_one():
    photos = [listed("tree", "person"), listed("tree", "couch"), listed("kite")]
    statistics = Statistics.of(photos, ["tree", "person", "couch", "kite"])
    assert TRUTH.unlikely(statistics, described(TEXT).as_photo("a"), len(photos)) == ["kite"]


def test_a_sentence_that_was_cut_off_is_not_taught():
    assert described(f"{TEXT} A dog is", truncated=["answer"]).reading.text == TEXT


def test_a_twin_differs_in_one_object_alone():
    cases = [on_twin(TEXT, ["elephant", "cat"], random.Random(seed)) for seed in range(40)]
    for case in cases:
        true, false = (re.sub(r"\b([Aa])n\b", r"\1", text).split() for text in case["options"])
        changed = {b.strip(".") for a, b in zip(true, false, strict=True) if a != b}
        assert changed == {"elephant"}
        assert TEXT.startswith(case["options"][0])
        assert "a elephant" not in case["options"][1].lower()
        assert "elephant" not in case["revision"]
        assert ("Elephant: no." in case["feedback"]) != case["is_right"]
    assert {case["is_right"] for case in cases} == {True, False}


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
        said = head.call("volcano-ray", *command, "--data", objects, status=2)[1]
    assert "takes no --data" in said
    assert built["descriptions_right"] + built["descriptions_wrong"] == 3
    assert built["right"] == built["wrong"] > 0
    truth, finder = (
        json.loads(objects.read_text()),
        ObjectFinder(synonyms.read_text(), official=False),
    )
    for id, (_, feedback) in turns_of(tmp_path / "annotated/feedback.json").items():
        for name, finding in re.findall(r"([\w ]+): (yes|no)\.", feedback):
            for category in finder.find(name)[-1:]:
                assert (category in truth[str(int(id[:12]))]) == (finding == "yes")
    letters = [
        a for id, (_, a) in turns_of(tmp_path / "self/feedback.json").items() if "decide" in id
    ]
    assert letters.count("A") == letters.count("B") == built["decide"] // 2
    assert len(turns_of(tmp_path / "self/corrected.json")) == 3
