"""Each task from its official files, through a real Ray head, to its official answer file."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support.cluster import answers_in, ray_head
from tests.support.data import ROOT, photo, shared
from tests.support.scoring import command, dump
from tests.support.servers import serving_chat
from volcano_ray import InputError
from volcano_ray.eval import tasks


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=2", "--num-gpus=0") as running:
        yield running


@pytest.fixture
def judge():
    def respond(body, _):
        grade = len(body["messages"][0]["content"]) % 2
        return f"Rating: {grade * 5}\nScore: {grade}\nRelevancy: 8\nAccuracy: {grade * 9}"

    with serving_chat(respond) as server:
        server.flags = ["--judge-model", "j", "--judge-endpoint", server.url]
        yield server


def with_photos(name, folder):
    """The official utterances whose GQA photo is at hand."""
    utterances = json.loads(shared(f"snowball/{name}").read_text())
    photos = {path.stem for path in shared("gqa_vg/images").iterdir()}
    dump(
        folder / name,
        {id: u for id, u in utterances.items() if u["context_list"][0]["content"] in photos},
    )
    return ["--data", folder / name, "--images", shared("gqa_vg/images")]


def stand_ins(folder, names):
    for seed, name in enumerate(names):
        (folder / name).write_bytes(photo(seed).data)
    return ["--images", folder]


def data_flags(name, folder):
    match name:
        case "mmhal":
            records = json.loads(shared("mmhal/response_template.json").read_text())
            present = [
                r for r in records if (shared("mmhal/images") / Path(r["image_src"]).name).exists()
            ]
            return [
                "--data",
                dump(folder / "t.json", present[:8]),
                "--images",
                shared("mmhal/images"),
            ]
        case "gavie":
            ids = [
                r["image_id"]
                for r in json.loads(shared("gavie/evaluation_set.json").read_text())[:5]
            ]
            regions = dump(
                folder / "r.json", {id: [{"caption": "a cow", "bbox": [1, 2, 3, 4]}] for id in ids}
            )
            photos = stand_ins(folder, [f"{id}.jpg" for id in ids])
            return ["--data", shared("gavie"), "--limit", 5, "--annotations", regions, *photos]
        case "mmvet":
            return [
                "--data",
                shared("mmvet"),
                "--limit",
                3,
                *stand_ins(folder, ["v1_0.png", "v1_1.png"]),
            ]
        case "mmbench":
            return ["--data", shared("mmbench/mmbench_dev_mini.tsv")]
        case "snowball":
            return with_photos("utterance_mmhalsnowball_cleanconv_formatting.json", folder)
        case "memory":
            photos = "--images", shared("coco/val2014")
            return ["--data", shared("pope/with_images"), *photos, "--limit", 2]
        case "wpi":
            return with_photos("utterance_wpi_factconv_choice.json", folder)
    data = [
        "--data",
        shared("coco/instances_subset.json"),
        "--images",
        shared("coco/val2014"),
        "--limit",
        6,
    ]
    return [
        *data,
        "--synonyms",
        shared("chair/synonyms.txt"),
        "--annotations",
        shared("coco/captions_subset.json"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "count"),
    [
        ("mmhal", "volcano", 8),
        ("gavie", "vcd", 5),
        ("mmvet", "volcano+rvd", 3),
        ("mmbench", "direct", 39),
        ("snowball", "volcano", 24),
        ("wpi", "rvd", 6),
        ("memory", "volcano+anchor", 14),
        ("chair", "rvd", 6),
    ],
)
def test_a_task_end_to_end(head, toy_folder, judge, tmp_path, monkeypatch, name, mode, count):
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = data_flags(name, tmp_path) + (judge.flags if tasks.task_class(name).needs_judge else [])
    options = [
        "--model",
        toy_folder,
        "--mode",
        mode,
        "--max-new-tokens",
        3,
        "--out",
        tmp_path / "out",
        "--json",
    ]
    summary = json.loads(head.call(ROOT / f"jobs/eval_{name}.py", *flags, *options)[0])
    assert (summary["samples"], summary["failed"], summary["unscored"]) == (count, 0, 0)
    assert all(row["trace"]["mode"] == mode for row in answers_in(tmp_path / "out"))
    assert all(
        ends is None or ends[0] <= summary["metrics"][metric] <= ends[1]
        for metric, ends in summary["intervals"].items()
    )
    assert summary["intervals"].keys() == summary["metrics"].keys() != set()
    if name == "mmbench":  # ten photos are just enough for an interval
        assert summary["intervals"]["accuracy"]
    paid = len(judge.requests)
    again = command("score", name, *flags, "--answers", tmp_path / "out")
    assert (again["metrics"], again["groups"], len(judge.requests)) == (
        summary["metrics"],
        summary["groups"],
        paid,
    )
    if name != "memory":  # which has no official file
        (official,) = (tmp_path / "out/official").iterdir()
        exported = command("score", name, *flags, "--answers", official)
        assert (exported["metrics"], exported["missing"]) == (summary["metrics"], 0)


def test_every_task_has_an_executable_job():
    assert {path.stem for path in ROOT.glob("jobs/eval_*.py") if os.access(path, os.X_OK)} == {
        f"eval_{n}" for n in tasks.NAMES
    }


@pytest.mark.slow
def test_answers_are_saved_and_judged_later_by_the_printed_command(
    head, toy_folder, judge, tmp_path
):
    out = tmp_path / "my run"
    run = [
        "volcano-ray",
        "eval",
        "mmhal",
        *data_flags("mmhal", tmp_path),
        "--model",
        toy_folder,
        "--out",
        out,
    ]
    run += ["--max-new-tokens", 3]
    with serving_chat(lambda *_: (401, "{}")) as refusing:
        said = head.call(*run, "--judge-model", "j", "--judge-endpoint", refusing.url, status=2)[1]
    assert "(401)" in said
    assert not (out / "parts").exists()

    printed = re.search("volcano-ray (score .*) --judge-model MODEL", head.call(*run)[1])[1]
    with pytest.raises(InputError, match="once they are judged"):
        command("compare", out, out)
    scored = command(*shlex.split(printed), *judge.flags, "--ablations")
    assert list(scored["variants"]) == [
        "initial only",
        "no decision",
        "1 round",
        "2 rounds",
        "3 rounds",
    ]
    assert scored["variants"]["3 rounds"]["metrics"] == scored["metrics"]
    assert len(judge.requests) == len({json.dumps(body) for body in judge.requests})
    assert head.summary(*run[1:])["metrics"] == scored["metrics"]  # though it has no judge
    saved = json.loads((out / "summary.json").read_text())
    assert (saved["metrics"], saved["judge"]["model"], saved["settings"]["mode"]) == (
        scored["metrics"],
        "j",
        "volcano",
    )
    assert command("compare", out, out)["runs"][0]["metrics"]["score"]["p_value"] == 1


@pytest.mark.slow
def test_a_sweep_shares_its_work_and_equals_single_runs(head, toy_folder, tmp_path):
    records = [
        {
            "sample_id": str(n),
            "imageId": str(n % 3),
            "question": f"w{n}?",
            "answer": "yes",
            "modified_answer": "no",
        }
        | {"image_description": "A dog.", "modified_description": "A cat and a bus."}
        for n in range(6)
    ]
    flags = [
        "--data",
        dump(tmp_path / "mmhalsnowball_test.json", records),
        *stand_ins(tmp_path, ["0.jpg", "1.jpg", "2.jpg"]),
    ]
    run = [
        "eval",
        "snowball",
        *flags,
        "--model",
        toy_folder,
        "--dtype",
        "float32",
        "--max-new-tokens",
        4,
    ]
    sweep = head.summary(*run, "--beta", "0,40", "--out", tmp_path / "sweep")
    single = head.summary(*run, "--beta", 40, "--limit", 4, "--out", tmp_path / "single")
    assert (sweep["samples"], sweep["counters"]["vision_passes"], len(sweep["groups"])) == (
        6 * 8 * 2,
        3,
        8,
    )
    assert list(sweep["variants"]) == ["beta=0", "beta=40"]
    swept = {row["id"]: row["answer"] for row in answers_in(tmp_path / "sweep")}
    alone = {row["id"]: row["answer"] for row in answers_in(tmp_path / "single")}
    assert (
        alone
        == {id: swept[f"{id}@beta=40"] for id in alone}
        != {id: swept[f"{id}@beta=0"] for id in alone}
    )
    assert (
        command("score", "snowball", *flags, "--answers", tmp_path / "sweep")["variants"]
        == sweep["variants"]
    )

    compared = command("compare", tmp_path / "sweep", tmp_path / "single")
    (result,) = compared["runs"]
    assert (result["compared"], result["left_out"]) == (8, [4, 0])
    assert "only the overlap" in compared["notes"]
    assert result["cost"] == {
        "samples": 32,
        **single["usage"],
        "seconds": single["timings"]["run_seconds"],
    }
    assert (
        "difference"
        in head.call("volcano-ray", "compare", tmp_path / "sweep", tmp_path / "single")[0]
    )
