"""AMBER, HallusionBench, MME and RePOPE."""

import csv
import gzip
import json
import shutil

import pytest

from tests.support.data import photo, shared, unpacked
from tests.support.scoring import command, dump, read, score
from tests.support.servers import serving_chat
from volcano_ray import InputError
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks import NAMES, task_class


def test_mme_s_published_scores():
    found = command("score", "mme", "--answers", shared("mme/LaVIN"))
    scores = {name: round(group["score"], 2) for name, group in found["official_groups"].items()}
    assert scores == {"existence": 185, "count": 88.33, "position": 63.33, "color": 75}
    assert found["official"]["score"] == pytest.approx(411.67, abs=0.01)
    low, high = found["intervals"]["score"]
    assert 330 < low < found["metrics"]["score"] < high < 490


def test_mme_s_rule_finds_no_in_not_sure_and_ours_does_not(tmp_path):
    lines = [
        "a.jpg\tIs there a dog?\tYes\tThere is a dog.",
        "a.jpg\tIs there a cat?\tNo\tNot sure.",
    ]
    (tmp_path / "existence.txt").write_text("\r\n".join(lines), "utf-8-sig")
    found = command("score", "mme", "--answers", tmp_path)
    assert (found["metrics"]["score"], found["official"]["score"], found["unreadable"]) == (
        50,
        50,
        1,
    )
    (tmp_path / "existence.txt").write_text("\n".join(lines).replace("Not sure", "I see no cat"))
    found = command("score", "mme", "--answers", tmp_path)
    assert (found["metrics"]["score"], found["official"]["score"]) == (200, 0)
    (tmp_path / "existence.txt").write_text(lines[0])
    with pytest.raises(InputError, match="has 1 questions"):
        command("score", "mme", "--answers", tmp_path)


@pytest.mark.parametrize("has_data", [True, False])
def test_hallusionbench_s_published_scores(has_data):
    data = ["--data", shared("hallusionbench")] * has_data
    sheet = shared("hallusionbench/vila_8b_HallusionBench_auxmatch.xlsx")
    found = command("score", "hallusion", "--answers", sheet, *data)
    with shared("hallusionbench/vila_8b_HallusionBench_score.csv").open() as file:
        published = {row[0]: row[1:] for row in csv.reader(file)}
    assert list(found["official"].values()) == pytest.approx([497 / 951, 77 / 346, 94 / 455])
    for name, ours in found["official_groups"].items():
        theirs = [float(each) / 100 for each in published[name.replace(" ", "_")]]
        assert list(ours.values()) == pytest.approx(theirs)
    assert (found["samples"], found["status"]) == (951, 0)
    assert found["metrics"]["accuracy"] == pytest.approx(497 / 951, abs=0.03)


def test_with_no_figure_it_is_right_to_decline(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    records = unpacked("hallusionbench/HallusionBench.json.gz")
    said = [
        r | {"model_prediction": "I cannot tell.", "gpt4v_output_gpt_check": "2"} for r in records
    ]
    answers = dump(tmp_path / "a.json", said)
    found = command("score", "hallusion", "--answers", answers)
    assert found["metrics"] == {"accuracy": 178 / 1129, "figure_accuracy": 0, "pair_accuracy": 0}
    graded = command("score", "hallusion", "--data", answers, "--grades", answers)
    assert graded["official"] == found["metrics"]
    with serving_chat(lambda *_: "Incorrect.") as judge:
        flags = "--judge-model", "m", "--judge-endpoint", judge.url, "--limit", 3
        assert score("hallusion", answers, answers, *flags)["metrics"]["accuracy"] == 0


def amber(tmp_path, said):
    rows = [{"id": id, "response": text} for id, text in said.items()]
    return score("amber", shared("amber"), dump(tmp_path / "a.json", rows))


def test_amber_s_descriptions_worked_out_from_its_rules(tmp_path):
    # Photo 1 has sky, forest, grass, person, lake, mountain and road, and lacks cloud, sun, bird,
    # dog and flower. A woman is a person, trees are a forest, and a sign is a safe word.
    text = "A woman can watch the dogs by a lake. There are trees, a sign and a dog under a cloud."
    found = amber(tmp_path, {1: text})
    assert found["metrics"] == {"chair": 3 / 7, "cover": 3 / 7, "hal": 1, "cog": 2 / 5}
    assert found["official"] is None
    assert "approximate" in found["caveat"]


def test_amber_s_yes_and_no_worked_out_from_its_rules(tmp_path):
    # The truths: 1005 and 14001 are yes, and the others no.
    found = amber(tmp_path, {1005: "No", 14001: "Yes.", 9001: "No", 9002: "No", 9003: "no"})
    assert found["metrics"] == {"accuracy": 4 / 5, "precision": 3 / 4, "recall": 1, "f1": 6 / 7}
    wanted = {"accuracy": 0.4, "precision": 0.666, "recall": 0.666, "f1": 0.666}
    assert found["official"] == pytest.approx(wanted)
    assert found["official_groups"]["existence"]["f1"] == pytest.approx(0.799)
    assert "caveat" not in found


def test_repope_s_labels_replace_pope_s_and_its_removed_questions_are_no_error(tmp_path):
    sizes = {"random": 2774, "popular": 2727, "adversarial": 2684}
    rows = [
        row | {"category": split, "answer": row.pop("label")}
        for split in sizes
        for row in read(shared(f"pope/coco_pope_{split}.json"))
    ]
    answers = dump(tmp_path / "a.json", rows)
    found = score("pope", shared("repope"), answers)
    for split, size in sizes.items():
        lines = gzip.decompress(shared(f"repope/coco_repope_{split}.json.gz").read_bytes())
        labels = {r["question_id"]: r["label"] for r in map(json.loads, lines.splitlines())}
        same = sum(
            labels.get(r["question_id"]) == r["answer"] for r in rows if r["category"] == split
        )
        assert found["groups"][split]["accuracy"] == same / size < 1
    assert (found["samples"], found["unmatched"], found["status"]) == (8185, 815, 0)
    relabelled = score("pope", shared("pope"), answers, "--labels", shared("repope"))
    assert relabelled["groups"] == found["groups"]
    one = shared("repope/coco_repope_random.json.gz")
    own_form = [{"question": r["text"], "answer": r["answer"]} for r in rows[:3000]]
    for alone in (
        score("pope", shared("pope"), answers, "--labels", one),
        score("pope", one, dump(tmp_path / "b.json", own_form)),
    ):
        assert alone["groups"] == {"random": found["groups"]["random"]}
    llava = shared("pope/llava_pope_test.jsonl"), shared("pope/answers_llava-v1.5-13b.jsonl")
    assert score("pope", *llava, "--labels", shared("repope"))["status"] == 0


def mme_folder(folder):
    for subtask, inner, suffix in (("count", "", "jpg"), ("artwork", "images/", "png")):
        texts = folder / subtask / ("questions_answers_YN" if inner else "")
        (folder / subtask / inner).mkdir(parents=True), texts.mkdir(exist_ok=True)
        (folder / subtask / f"{inner}1.{suffix}").write_bytes(photo(1).data)
        (texts / "1.txt").write_text("Is it one? Please answer yes or no.\tYes\nIs it two?\tNo\n")
    return [folder], "official"


def hallusion_folder(folder):
    records = unpacked("hallusionbench/HallusionBench.json.gz")
    dump(folder / "HallusionBench.json", [*records[:2], *records[-2:]])
    (folder / "hallusion_bench/VD/video").mkdir(parents=True)
    (folder / "hallusion_bench/VD/video/19_2.png").write_bytes(photo(1).data)
    return [folder], "official/HallusionBench_result.json"


def amber_folder(folder):
    shutil.copytree(shared("amber"), folder / "data", copy_function=shutil.copyfile)
    (folder / "data").chmod(0o755)
    queries = unpacked("amber/query_all.json.gz")
    (folder / "data/query").mkdir()
    dump(folder / "data/query/query_all.json", [queries[0], *queries[1004:1007]])
    (folder / "AMBER_1.jpg").write_bytes(photo(1).data)
    return [folder, "--images", folder], "official/amber_responses.json"


@pytest.mark.parametrize(
    ("task", "made"),
    [("mme", mme_folder), ("hallusion", hallusion_folder), ("amber", amber_folder)],
)
def test_eval_on_stand_in_photos_writes_a_file_that_scores_the_same(tmp_path, task, made):
    (tmp_path / "data").mkdir()
    data, official = made(tmp_path / "data")
    with serving_chat(lambda *_: "Yes") as model:
        flags = "--model", "m", "--endpoint", model.url, "--out", tmp_path / "run"
        found = command("eval", task, "--data", *data, *flags)
    assert (found["samples"], found["failed"]) == (4, 0)
    seen = sum("image_url" in json.dumps(request) for request in model.requests)
    assert seen == (2 if task == "hallusion" else 4)
    again = score(task, data[0], tmp_path / "run" / official)
    assert (again["metrics"], again["official"]) == (found["metrics"], found["official"])


@pytest.mark.parametrize("task", NAMES)
@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_an_empty_data_file_is_refused(tmp_path, task, name):
    (empty := tmp_path / name).touch()
    more = {"synonyms": str(shared("chair/synonyms.txt"))} if task == "chair" else {}

    def read_it():
        task_class(task)(Sources(data=str(empty), **more)).read(True).check(images_given=True)

    with pytest.raises(InputError, match=r"holds no|has no"):
        read_it()


def test_column_flags_work_on_a_benchmark_s_table(tmp_path):
    (data := tmp_path / "a.csv").write_text(
        "Nr,Foto,Frage,Wahr,Modell\n1,a.jpg,Is it red?,yes,Yes\n"
    )
    flags = "--id-column nr --image-column foto --question-column frage --answer-column wahr"
    (answers := tmp_path / "b.csv").write_text("question_id,Modell\n1,Yes\n")
    found = score("pope", data, answers, *flags.split(), "--prediction-column", "modell")
    assert found["metrics"]["accuracy"] == 1
    with pytest.raises(InputError, match="Its columns are Nr, Foto"):
        score("pope", data, answers)
