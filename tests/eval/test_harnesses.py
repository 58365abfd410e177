"""Other tools' answer files, built here in the forms that their code writes."""

import json

import pytest
from openpyxl import Workbook

from tests.support.data import shared, unpacked
from tests.support.scoring import command, dump, read, score, write
from volcano_ray import InputError
from volcano_ray.data.tables import read_rows
from volcano_ray.eval.scoring.answers import join
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks.mmvet import MmVet

SHORT = "\nAnswer the question using a single word or phrase."


def sheet(path, rows):
    book = Workbook()
    for row in (list(rows[0]), *(list(row.values()) for row in rows)):
        book.active.append(row)
    book.save(path)
    return path


def log(number, question, target, said, **metrics):
    """As lmms-eval 0.7 writes a sample."""
    head = {"doc_id": number, "target": str(target), "filtered_resps": said, "input": question}
    return head | {"token_counts": [None], "doc_hash": "0f", **metrics}


@pytest.fixture(scope="module")
def pope():
    """Every question in the hub's order, answered yes if its number is a multiple of three."""
    return [
        row | {"category": split, "said": "No" if row["question_id"] % 3 else "Yes"}
        for split in ("adversarial", "popular", "random")
        for row in read(shared(f"pope/coco_pope_{split}.json"))
    ]


def accuracies(rows):
    splits = {row["category"] for row in rows}
    right = [row["category"] for row in rows if row["said"].lower() == row["label"]]
    return {split: right.count(split) * len(splits) / len(rows) for split in splits}


def scored(found):
    assert (found["status"], found["unmatched"]) == (0, 0)
    return pytest.approx({name: group["accuracy"] for name, group in found["groups"].items()})


def test_pope_from_lmms_eval(tmp_path, pope):
    def logs(rows):
        for n, r in enumerate(rows):
            metric = {"question_id": str(r["question_id"]), "prediction": r["said"].lower()}
            yield log(n, r["text"] + SHORT, r["label"], r["said"], pope_accuracy=metric)

    whole = write(tmp_path / "1_samples_pope.jsonl", logs(pope))
    assert scored(score("pope", shared("pope"), whole)) == accuracies(pope)
    one, data = pope[6000:], shared("pope/coco_pope_random.json")
    part = write(tmp_path / "1_samples_pope_random.jsonl", logs(one))
    assert scored(score("pope", data, part)) == accuracies(one)
    older = [
        {"doc_id": n, "target": r["label"], "filtered_resps": [r["said"]]}
        | {"doc": {"id": str(n), "question": r["text"], "answer": r["label"], "category": "random"}}
        for n, r in enumerate(one)
    ]
    for each, row in zip(older, one, strict=True):
        each["doc"]["image_source"] = row["image"].removesuffix(".jpg")
    assert scored(score("pope", data, dump(tmp_path / "a.json", {"logs": older}))) == accuracies(
        one
    )


def test_pope_from_vlmevalkit_and_from_vcd_and_agla(tmp_path, pope):
    rows = [
        {"index": n, "question": r["text"] + " Please answer yes or no."}
        | {"answer": r["label"].title(), "category": "popular,random", "prediction": r["said"]}
        for n, r in enumerate(pope[:60])
    ]
    found = command("score", "pope", "--answers", path := sheet(tmp_path / "m_POPE.xlsx", rows))
    assert scored(found) == dict.fromkeys(
        ("popular", "random"), accuracies(pope[:60])["adversarial"]
    )
    with pytest.raises(InputError, match="drop --data"):
        score("pope", shared("pope"), path)
    theirs = (
        {"question_id": r["question_id"], "prompt": r["text"], "text": r["said"], "model_id": "m"}
        | {"image": r["image"], "metadata": {}}
        for r in pope[6000:]
    )
    found = score("pope", shared("pope/coco_pope_random.json"), write(tmp_path / "a.jsonl", theirs))
    assert scored(found) == accuracies(pope[6000:])


def test_mme_from_each(tmp_path):
    lines = [
        (file.stem, *line.split("\t"))
        for file in shared("mme/LaVIN").iterdir()
        for line in file.read_text().splitlines()
    ]
    kit = [
        {
            "index": n,
            "category": c,
            "image_path": f"{c}/{i}",
            "question": q,
            "answer": a,
            "prediction": p,
        }
        for n, (c, i, q, a, p) in enumerate(lines)
    ]
    logs, llava = [], []
    for n, (category, image, question, label, said) in enumerate(lines):
        id = f"{category}/{image.replace('.jpg', '.png')}"
        prompt = question.replace(" Please answer yes or no.", SHORT)
        metric = {"question_id": id, "category": category, "score": 1.0}
        logs.append(log(n, prompt, label, said, mme_perception_score=metric))
        llava.append({"question_id": id, "prompt": prompt, "text": said})
    labelled = sheet(tmp_path / "a.xlsx", kit), write(tmp_path / "a.jsonl", logs)
    found = [command("score", "mme", "--answers", each) for each in labelled]
    found += (
        score("mme", shared("mme/LaVIN"), f) for f in (*labelled, dump(tmp_path / "a.json", llava))
    )
    assert [round(each["official"]["score"], 2) for each in found] == [411.67] * 5


def test_chair_from_lmms_eval_opera_and_a_spreadsheet(tmp_path):
    rows = read(shared("chair/llava-1.5-7b_500.jsonl"))[:40]
    pairs = [(int(row["image_id"].removesuffix(".jpg")), row["text"]) for row in rows]
    logs = (
        log(n, "Describe.", [], text, coco_cap_chair_s={"answer": [], "pred": [], "image_id": id})
        for n, (id, text) in enumerate(pairs)
    )
    files = (
        write(tmp_path / "clean.jsonl", rows),
        write(tmp_path / "log.jsonl", logs),
        write(tmp_path / "opera.jsonl", ({"image_id": id, "caption": t} for id, t in pairs)),
        sheet(tmp_path / "a.xlsx", [{"Image ID": f"{id}.0", "Caption": t} for id, t in pairs]),
    )
    flags = "--synonyms", shared("chair/synonyms.txt")
    clean, *others = (score("chair", shared("chair/gt_objects.json"), f, *flags) for f in files)
    assert clean["samples"] == 40
    assert [each["metrics"] for each in others] == [clean["metrics"]] * 3


def test_mmbench_from_lmms_eval_and_a_sheet_with_no_data(tmp_path):
    data = shared("mmbench/llava-v1.5-13b_dev_20230712.tsv")
    logs = (
        log(n, "?", c["answer"], c["prediction"], submission=c | {"index": int(c["index"])})
        for n, (_, c) in enumerate(read_rows(str(data), ()))
    )
    for found in (
        score("mmbench", data, write(tmp_path / "a.jsonl", logs)),
        command("score", "mmbench", "--answers", data),
    ):
        assert found["official"]["accuracy"] == 796 / 1176


def test_mmvet_from_both(tmp_path):
    task = MmVet(Sources(data=str(shared("mmvet/mm-vet.json"))))
    records = json.loads(shared("mmvet/mm-vet.json").read_text()).items()
    kit = [
        {"index": n, "question": r["question"], "answer": r["answer"], "prediction": id}
        for n, (id, r) in enumerate(records, 1)
    ]
    logs = (
        log(n, r["question"], r["answer"], id, gpt_eval_score={"question_id": id, "score": 0})
        for n, (id, r) in enumerate(records)
    )
    for file in (sheet(tmp_path / "a.xlsx", kit), write(tmp_path / "a.jsonl", logs)):
        joined = join(task, str(file), task.read(with_images=False).samples).variants[""]
        assert {id: outcome.answer for id, outcome in joined.items()} == {i: i for i, _ in records}


def test_hallusionbench_from_lmms_eval(tmp_path):
    records = [r for r in unpacked("hallusionbench/HallusionBench.json.gz") if r["filename"]]
    logs = (
        log(n, r["question"], r["gt_answer_details"], "Yes", aAcc=r | {"model_prediction": "Yes"})
        for n, r in enumerate(records)
    )
    found = score("hallusion", shared("hallusionbench"), write(tmp_path / "a.jsonl", logs))
    assert found["official"]["accuracy"] == sum(r["gt_answer"] == "1" for r in records) / 951


def test_amber_from_both(tmp_path):
    queries, truths = unpacked("amber/query_all.json.gz"), unpacked("amber/annotations.json.gz")
    kit = [
        {"index": n, "image_path": q["image"], "question": q["query"], "category": t["type"]}
        | {"answer": t["truth"].title(), "prediction": t["truth"].title()}
        for n, (q, t) in enumerate(zip(queries[1004:1100], truths[1004:], strict=False))
    ]
    found = score("amber", shared("amber"), sheet(tmp_path / "a.xlsx", kit))
    assert (found["samples"], found["metrics"]["accuracy"]) == (96, 1)
    logs = [
        log(0, "Describe this image", truths[0]["truth"], "A lake.", amber_hal={"chair_num": 1})
    ]
    assert score("amber", shared("amber"), write(tmp_path / "a.jsonl", logs))["metrics"]["hal"] == 0
    with pytest.raises(InputError, match="not that of AMBER's 2"):
        score("amber", shared("amber"), write(tmp_path / "a.jsonl", [logs[0] | {"doc_id": 1}]))
