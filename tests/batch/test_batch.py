"""The commands on a real `ray start` head with two CPUs."""

import hashlib
import json
import re
import shutil
import signal
import sys
import threading
from collections import Counter

import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.torch import load_file, save_file

from tests.support.cluster import answers_in, processes_named, ray_head, wait_until
from tests.support.data import ROOT, photo, shared
from tests.support.engines import to_rounding
from tests.support.servers import Handler, serving, serving_chat


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=2", "--num-gpus=0") as running:
        yield running


def write_questions(folder, photos=3, each=4, location=""):
    """Each photo's questions are spread over the file."""
    rows = []
    for index in range(photos * each):
        name = f"{index % photos}.png"
        (folder / name).write_bytes(photo(index % photos).data)
        rows.append(
            {"id": f"{index:03}", "image": location + name, "question": f"Is w{index} there?"}
        )
    return write_rows(folder, rows), rows


def write_rows(folder, rows):
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "questions.jsonl"


def test_bad_rows_fail_alone_and_the_same_command_retries_them(head, toy, toy_folder, tmp_path):
    _, good = write_questions(tmp_path)
    (tmp_path / "broken.png").write_bytes(photo(9).data[:200])
    bad = [
        {"id": "missing", "image": "late.png", "question": "Why?", "answer": "gold", "tags": [1]},
        {"id": "broken", "image": "broken.png", "question": "Why?"},
        {"id": "long", "image": "0.png", "question": "dog " * 5000},
    ]
    file = write_rows(tmp_path, [*good[:5], *bad, *good[5:]])
    command = [
        "run",
        file,
        "--model",
        toy_folder,
        "--mode",
        "volcano",
        "--max-new-tokens",
        6,
        "--dtype",
        "float32",
    ]
    summary = head.summary(*command, status=1)
    assert summary["out"].startswith(str(head.home / "volcano-ray" / "runs" / "run-"))
    assert (summary["samples"], summary["failed"], summary["counters"]["vision_passes"]) == (
        15,
        3,
        3,
    )
    rows = answers_in(summary["out"])
    missing, broken, long = rows[5:8]
    assert missing["error"] == f"image not found: {tmp_path}/late.png"
    assert (missing["answer"], missing["input_answer"], missing["tags"]) == (None, "gold", [1])
    assert re.match("cannot decode image .*broken.png: .*truncated", broken["error"])
    assert "prompt is too long" in long["error"]
    for asked, row in zip(good, rows[:5] + rows[8:], strict=True):
        alone = toy.ask(
            tmp_path / asked["image"], asked["question"], mode="volcano", max_new_tokens=6
        )
        assert row == asked | {
            "answer": alone.text,
            "error": None,
            "trace": to_rounding(alone.trace),
        }

    (tmp_path / "late.png").write_bytes(photo(8).data)
    again = head.summary(*command, status=1)
    assert (again["out"], again["resumed"], again["failed"]) == (summary["out"], 12, 2)
    assert again["counters"]["vision_passes"] == 1


@pytest.mark.slow
def test_two_replicas_read_and_encode_each_image_once(head, toy_folder, tmp_path):
    reads = Counter()

    class Photos(Handler):
        def do_GET(self):
            reads[self.path] += 1
            self.reply(200, (tmp_path / self.path[1:]).read_bytes())

    with serving(Photos) as server:
        file, rows = write_questions(tmp_path, photos=120, location=f"{server.url}/")
        options = ["--replicas", 2, "--max-new-tokens", 30, "--out", tmp_path / "out"]
        summary = head.summary("run", file, "--model", toy_folder, *options)
    assert list(reads.values()) == [1] * 120
    counters = summary["counters"]
    assert (summary["replicas"], counters["vision_passes"], summary["failed"]) == (2, 120, 0)
    assert sum(summary["rows_by_replica"]) == 480
    assert counters["generated_tokens"] / counters["steps"] > 12  # a block has only 4 questions
    assert [row["id"] for row in answers_in(tmp_path / "out")] == [row["id"] for row in rows]


def rows_written(out):
    return sum(parquet.read_metadata(part).num_rows for part in out.glob("parts/*.parquet"))


def echo(body, _):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


@pytest.mark.slow
def test_embedded_images_of_several_chunks_reach_their_rows(head, tmp_path):
    contents = [photo(number).data + bytes(9 * 2**20) for number in range(3)]
    rows = [{"image": contents[n % 3], "question": f"w{n}?"} for n in range(6)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with serving_chat(echo) as server:
        command = ["run", tmp_path / "rows.parquet", "--endpoint", server.url, "--model", "m"]
        head.summary(*command, "--out", tmp_path / "out")
    saved = parquet.read_table(tmp_path / "out/parts").sort_by("row")["image_digests"].to_pylist()
    assert len(list(tmp_path.glob("out/chunks/*"))) == 2
    assert saved == [[hashlib.sha256(row["image"]).hexdigest()] for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_keeps_what_it_finished(head, tmp_path, how):
    file, rows = write_questions(tmp_path, photos=4)
    released, out = threading.Event(), tmp_path / "out"

    def respond(body, number):
        if echo(body, number) == rows[0]["question"]:
            released.wait(120)
        return echo(body, number)

    with serving_chat(respond) as server:
        command = ["run", file, "--endpoint", server.url, "--model", "m", "--out", out]
        with head.start("volcano-ray", *command) as first:
            wait_until(lambda: rows_written(out) == 12, "the three other photos' parts")
            assert "another run is writing" in head.call("volcano-ray", *command, status=2)[1]
            first.send_signal(how)
            said = first.communicate(timeout=60)[1]
        assert how == signal.SIGKILL or "Run the same command again to resume" in said
        assert re.search(r"\d+/16 [\d.]+ questions/s, \d:\d\d:\d\d left", said)
        released.set()
        (out / "parts" / "half-written.parquet").write_bytes(b"PAR1")
        assert head.summary(*command)["resumed"] == 12
    assert len(server.requests) == 16 + 4
    assert [row["answer"] for row in answers_in(out)] == [row["question"] for row in rows]


@pytest.mark.slow
def test_a_killed_actor_s_work_is_done_again(head, tmp_path):
    file, rows = write_questions(tmp_path)

    def respond(body, number):
        if number == 5:
            for process in processes_named("MapWorker", head.process):
                process.kill()
        return echo(body, number)

    with serving_chat(respond) as server:
        head.summary(
            "run", file, "--endpoint", server.url, "--model", "m", "--out", tmp_path / "out"
        )
    assert len(server.requests) > len(rows)
    assert [row["answer"] for row in answers_in(tmp_path / "out")] == [
        row["question"] for row in rows
    ]


@pytest.mark.slow
def test_another_run_is_refused_with_the_difference(head, tmp_path):
    file, rows = write_questions(tmp_path)
    with serving_chat(echo) as server:
        command = ["run", file, "--endpoint", server.url, "--model", "m", "--out", tmp_path / "out"]
        head.summary(*command)

    def refusal(*more):
        return head.call("volcano-ray", *command, *more, status=2)[1]

    before = answers_in(tmp_path / "out")
    said = refusal("--model", "other", "--seed", 4, "--limit", 5)
    assert "--model was 'm' and is now 'other'" in said
    assert "--seed was 0 and is now 4" in said
    assert "had 12 rows and now has 5" in said
    write_rows(tmp_path, [*rows[:7], rows[7] | {"question": "Why?"}, *rows[8:]])
    assert "differs at row 8 (id 007)" in refusal()
    write_rows(tmp_path, rows)
    (tmp_path / "1.png").write_bytes(photo(7).data)
    assert f"{tmp_path}/1.png has changed" in refusal()
    assert "is not a run folder" in refusal("--out", tmp_path)
    assert answers_in(tmp_path / "out") == before


@pytest.mark.slow
def test_a_run_goes_on_in_the_dtype_that_it_began_in(head, toy_folder, tmp_path):
    """No CPU would choose float16."""
    file, _ = write_questions(tmp_path, photos=2, each=1)
    (tmp_path / "1.png").rename(tmp_path / "away")
    command = ["run", file, "--model", toy_folder, "--max-new-tokens", 2, "--out", tmp_path / "out"]
    head.summary(*command, "--dtype", "float16", status=1)
    (tmp_path / "away").rename(tmp_path / "1.png")
    said = head.call("volcano-ray", *command, "--dtype", "float32", status=2)[1]
    assert "--dtype was 'float16' and is now 'float32'" in said
    summary = head.summary(*command)
    assert (summary["resumed"], summary["failed"], summary["dtypes"]) == (1, 0, ["float16"])


def test_a_refused_key_stops_the_run_and_is_saved_nowhere(head, tmp_path):
    file, _ = write_questions(tmp_path)
    key = "sk-test-0123456789"
    with serving_chat(lambda *_: (401, json.dumps({"error": key}))) as server:
        command = ["run", file, "--endpoint", server.url, "--model", "m", "--concurrency", 1]
        said = head.call("volcano-ray", *command, status=2, ENDPOINT_API_KEY=key)
        saved = b"".join(path.read_bytes() for path in head.home.rglob("*") if path.is_file())
    assert "refused the key in ENDPOINT_API_KEY (401)" in said[1]
    assert (server.keys, len(server.requests)) == ({f"Bearer {key}"}, 1)
    assert key not in "".join(said)
    assert key.encode() not in saved


@pytest.mark.slow
def test_a_model_that_cannot_load_gives_its_cause(head, toy_folder, tmp_path):
    model = shutil.copytree(toy_folder, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"cut short")
    said = head.call("volcano-ray", "eval", "pope", "--data", "sample", "--model", model, status=2)[
        1
    ]
    assert "error: cannot read the weights in" in said
    assert "Traceback" not in said


@pytest.mark.slow
def test_another_model_in_the_same_folder_is_refused(head, toy_folder, tmp_path):
    model = shutil.copytree(toy_folder, tmp_path / "model")
    command = [
        "run",
        write_questions(tmp_path)[0],
        "--max-new-tokens",
        1,
        "--out",
        tmp_path / "out",
    ]
    head.summary(*command, "--model", toy_folder)
    assert head.summary(*command, "--model", model)["resumed"] == 12
    weights = load_file(model / "model.safetensors")
    save_file({name: value * 2 for name, value in weights.items()}, model / "model.safetensors")
    said = head.call("volcano-ray", *command, "--model", model, status=2)[1]
    assert "--model was 'a folder at revision" in said


@pytest.mark.slow
def test_a_dataset_maps_to_a_dataset_on_two_cpus(head, toy, toy_folder, tmp_path):
    rows = [
        {"n": n, "image": photo(n % 7).data, "question": f"Is w{n} there?", "answer": "gold"}
        for n in range(40)
    ]
    rows[3]["image"] = b"junk"
    for half in (0, 1):
        parquet.write_table(pa.Table.from_pylist(rows[half::2]), tmp_path / f"{half}.parquet")
    script = (
        "import ray, volcano_ray.batch as batch; batch.connect()\n"
        f"asked = ray.data.read_parquet({str(tmp_path)!r})\n"
        f"answered = batch.answer(asked, {str(toy_folder)!r}, max_new_tokens=5, dtype='float32')\n"
        f"answered.write_parquet({str(tmp_path / 'out')!r})"
    )
    head.call(sys.executable, "-c", script)
    got = parquet.read_table(tmp_path / "out").sort_by("n").to_pylist()
    assert "cannot decode image" in got.pop(3)["error"]
    for asked, row in zip(rows[:3] + rows[4:], got, strict=True):
        alone = toy.ask(asked["image"], asked["question"], max_new_tokens=5)
        assert (row["answer"], row["input_answer"], row["image"]) == (
            alone.text,
            "gold",
            asked["image"],
        )
        assert json.loads(row["trace"]) == to_rounding(alone.trace)


@pytest.mark.slow
def test_two_jobs_with_uploaded_folders_share_one_run(head, toy_folder, tmp_path):
    shutil.copy(ROOT / "jobs/eval_pope.py", tmp_path)
    shutil.copytree(toy_folder, tmp_path / "model")
    (tmp_path / "a.png").write_bytes(photo(0).data)
    (tmp_path / "pope.json").write_text(
        '{"image": "a.png", "text": "Is there a dog?", "label": "no"}'
    )
    job = [
        "--working-dir",
        tmp_path,
        "--",
        "./eval_pope.py",
        "--data",
        "pope.json",
        "--model",
        "model",
    ]
    job += ["--max-new-tokens", 2, "--out", "mine"]
    assert f"Run folder: {head.home}/volcano-ray/runs/mine\n" in head.submit(*job)
    (tmp_path / "notes.txt").write_text("so that Ray unpacks the next upload somewhere else")
    assert "Resuming: 1 of 1" in head.submit(*job)


@pytest.mark.slow
def test_the_bare_job_starts_and_says_what_to_do_without_the_hub(head):
    log = head.submit("jobs/eval_pope.py", status=1)
    assert "cannot download lmms-lab/POPE" in log
    assert "eval pope --data sample" in log
    assert "--data POPE/output/coco --images" in log


@pytest.mark.slow
def test_the_pope_job_on_real_photos_and_weights(head, smolvlm):
    data, images = shared("pope/with_images"), shared("coco/val2014")
    log = head.submit("--", "jobs/eval_pope.py", "--data", data, "--images", images)
    out = re.search("Run folder: (.*)", log)[1]
    summary, rows = json.loads((head.home / out / "summary.json").read_text()), answers_in(out)
    assert re.search(r"initial answers .*\n.*final answers", log)
    assert len(rows) == summary["samples"] == 216
    assert all(row["trace"]["rounds"][0]["feedback"] and row["trace"]["stop"] for row in rows)
    assert summary["counters"]["vision_passes"] == 12
    assert summary["initial"]["metrics"]["accuracy"] == pytest.approx(0.84, abs=0.05)
    assert summary["metrics"]["accuracy"] == pytest.approx(0.84, abs=0.05)
    scored = head.summary("score", "pope", "--data", data, "--answers", out)
    assert (scored["metrics"], scored["official"]) == (summary["metrics"], summary["official"])
