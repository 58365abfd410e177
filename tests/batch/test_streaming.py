"""Runs on a real head: sharing among replicas, inputs of several chunks, and hopeless ones."""

import json
import random
import re
import shutil
import sys
from itertools import batched

import psutil
import pytest

from tests.batch.test_batch import echo, rows_written, write_questions, write_rows
from tests.runs.test_resuming import OLD_NAME
from tests.support.cluster import answers_in, processes_named, ray_head, wait_until
from tests.support.data import ROOT, photo
from tests.support.engines import to_rounding
from tests.support.servers import serving_chat
from volcano_ray.runtime.grouping import evenly_mixed

QUICK = ["--mode", "direct", "--max-new-tokens", 1, "--dtype", "float32"]


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=3", "--num-gpus=0") as running:
        yield running


def many_rows(count):
    """Few of them differ, so that the engine has little to do."""
    return [{"id": f"r{n}", "question": f"w{n % 7}?", "n": n} for n in range(count)]


@pytest.mark.parametrize("replicas", [2, 3, 4, 8])
def test_blocks_are_shared_evenly_by_turns_or_in_runs(replicas):
    sizes = [16] * 3 * replicas + [5] * 10 * replicas
    mixed = evenly_mixed(sizes, int)
    assert sorted(mixed) == sorted(sizes)
    by_turns = [mixed[first::replicas] for first in range(replicas)]
    for share in (*by_turns, *batched(mixed, 13, strict=True)):
        assert sum(share) == pytest.approx(sum(sizes) / replicas, rel=0.35)


@pytest.mark.slow
def test_three_replicas_share_a_small_job(head, toy_folder, tmp_path):
    _, rows = write_questions(tmp_path, photos=30, each=10)
    rows = [row | {"image": "0.png"} for row in rows[:150]] + rows[150:]
    options = ["--model", toy_folder, "--replicas", 3, "--out", tmp_path / "out", *QUICK]
    shares = head.summary("run", write_rows(tmp_path, rows), *options)["rows_by_replica"]
    assert (len(shares), sum(shares)) == (3, 300)
    assert max(shares) <= 150


@pytest.mark.slow
def test_shards_stream_past_a_late_repeat_and_a_killed_reader(head, toy, toy_folder, tmp_path):
    rows, out = many_rows(20_100), tmp_path / "out"

    def write_shards(last):
        for name, some in (("a", rows[:9000]), ("b", [*rows[9000:-1], last])):
            (tmp_path / name).mkdir(exist_ok=True)
            write_rows(tmp_path / name, some)

    write_shards(rows[-1] | {"id": "r5"})
    command = ["run", tmp_path, "--model", toy_folder, "--replicas", 1, "--threads", 1, *QUICK]
    with head.start("volcano-ray", *command, "--out", out) as driver:
        wait_until(lambda: any(out.glob("parts/*")), "answers")
        (reader,) = processes_named("_Stream", head.process)
        reader.kill()
        said = driver.communicate(timeout=300)[1]
    assert "b/questions.jsonl, line 11100: the id 'r5' is already used at row 6" in said
    assert (driver.returncode, rows_written(out), len(list(out.glob("parts/*")))) == (2, 20_000, 1)
    write_shards(rows[-1])
    summary = head.summary(*command, "--out", out)
    assert (summary["resumed"], summary["rows_by_replica"]) == (20_000, [100])
    said = {
        question: toy.ask(None, question, mode="direct", max_new_tokens=1)
        for question in {row["question"] for row in rows}
    }
    assert answers_in(out) == [
        row | {"answer": each.text, "error": None, "trace": to_rounding(each.trace)}
        for row in rows
        for each in [said[row["question"]]]
    ]


@pytest.mark.slow
def test_a_hopeless_run_stops_early_unless_told_to_go_on(head, tmp_path):
    rows = [{"image": f"{n}.png", "question": "Why?"} for n in range(1500)]
    rows[5]["question"] = ""
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/1499.png").write_bytes(photo(0).data)
    with serving_chat(echo) as server:
        command = ["run", write_rows(tmp_path, rows), "--endpoint", server.url, "--model", "m"]
        command += ["--out", out := tmp_path / "out"]
        said = head.call("volcano-ray", *command, status=2)[1]
        assert "0.png does not exist: give the folder of photos with --images" in said
        assert not out.exists()
        command += ["--images", tmp_path / "photos"]
        said = head.call("volcano-ray", *command, status=1)[1]
        stop = re.search(
            r"first (\d+) rows tried all failed, (\d+) of them like this: image not f", said
        )
        assert 300 <= int(stop[1]) == int(stop[2]) + 1 < 1000
        said = head.call("volcano-ray", *command, "--keep-going", status=1)[1]
    assert re.search(r"1500/1500 .* left, 1,499 failed", said)
    assert answers_in(out)[-1]["answer"] == "Why?"


def test_a_folder_of_format_1_resumes(head, tmp_path):
    folder = shutil.copytree(ROOT / "tests/format_1", tmp_path / "old")
    with serving_chat(echo) as server:
        manifest = folder / OLD_NAME / "run.json"
        manifest.write_text(manifest.read_text().replace("http://127.0.0.1:18765", server.url))
        command = ["run", folder / "questions.jsonl", "--endpoint", server.url, "--model", "m"]
        assert head.summary(*command, "--out", manifest.parent)["resumed"] == 10
    answers = [row["answer"] for row in answers_in(manifest.parent)]
    assert answers[3:6] == ["old Is w3 there?", "Is w4 there?", "old Is w5 there?"]


def test_workers_on_a_user_s_head_are_not_nice(head, tmp_path):
    seen = set()

    def respond(body, number):
        seen.update(each.nice() for each in processes_named("RunWorker", head.process))
        return echo(body, number)

    with serving_chat(respond) as server:
        head.summary("run", write_questions(tmp_path)[0], "--endpoint", server.url, "--model", "m")
    assert seen == {psutil.Process().nice()}


@pytest.mark.slow
def test_ray_data_s_record_of_blocks_does_not_grow(head):
    script = (
        "from volcano_ray.runtime import cluster, packed, ray_internals; cluster.connect()\n"
        "ray_internals._MOST_BLOCK_STATISTICS = 5\n"
        "for forgets in (False, True):\n"
        "    stream = packed.stream_of(lambda: range(50))\n"
        "    forgets and packed.forget_old_blocks(stream)\n"
        "    assert list(packed.values_of(stream)) == list(range(50))\n"
        "    print(stream.stats())"
    )
    kept = re.findall(
        r"_Stream\).*?(\d+) blocks produced", head.call(sys.executable, "-c", script)[0]
    )
    assert int(kept[0]) >= 50 > 10 > int(kept[1])


@pytest.mark.slow
def test_ray_data_s_executor_rests_while_its_reader_is_behind(head):
    script = (
        "import time, ray; from volcano_ray.runtime import cluster, packed; cluster.connect()\n"
        "from ray.data._internal.execution.execution_callback import ExecutionCallback\n"
        "class Count(ExecutionCallback):\n"
        "    turns = 0\n"
        "    def on_execution_step(self, _): Count.turns += 1\n"
        "limits = ray.data.ExecutionResources.for_limits(object_store_memory=2**22)\n"
        "for rests in (False, True):\n"
        "    stream = packed.stream_of(lambda: [bytes(2**20)] * 50)\n"
        "    stream.context.execution_options.resource_limits = limits\n"
        "    packed._add_callback(stream, Count); rests and packed.rest_while_ahead(stream)\n"
        "    values = packed.values_of(stream); next(values)\n"
        "    Count.turns = 0; time.sleep(3); print('turns', Count.turns)\n"
        "    assert len(list(values)) == 49"
    )
    spun, rested = map(int, re.findall(r"turns (\d+)", head.call(sys.executable, "-c", script)[0]))
    assert rested < spun / 2


@pytest.mark.slow
def test_a_dataset_is_answered_before_all_of_it_is_read(head, toy_folder, tmp_path):
    script = (
        "import os, time, ray, volcano_ray.batch as batch; batch.connect()\n"
        f"go = {str(tmp_path / 'go')!r}\n"
        "def ask(rows):\n"
        "    while rows['id'][0] and not os.path.exists(go): time.sleep(0.1)\n"
        "    return {'question': ['Why?'] * len(rows['id'])}\n"
        "asked = ray.data.range(5000, override_num_blocks=2)\n"
        "asked = asked.map_batches(ask, batch_size=None, num_cpus=0.1)\n"
        f"answered = batch.answer(asked, {str(toy_folder)!r}, max_new_tokens=1, threads=1)\n"
        "count = 0\n"
        "for rows in answered.iter_batches(batch_size=None):\n"
        "    open(go, 'w'); count += len(rows['answer'])\n"
        "print('answered', count)"
    )
    assert "answered 5000" in head.call("timeout", 200, sys.executable, "-c", script)[0]


@pytest.mark.slow
def test_a_node_that_joins_late_gets_work_without_seeing_the_input_or_the_run_folder(
    toy_folder, tmp_path
):
    here, there = tmp_path / "here", tmp_path / "there"
    for folder in (here, there):
        folder.mkdir()
    draw = random.Random(0)
    rows = [{"question": f"w{draw.randrange(800)} w{n % 800}?"} for n in range(20_500)]
    write_rows(here, rows)
    with ray_head("--num-cpus=1", "--num-gpus=0", cwd=here) as head:
        # This path is another folder on each node.
        command = ["run", "/proc/self/cwd/questions.jsonl", "--out", "/proc/self/cwd/out", "--json"]
        command += ["--model", toy_folder, "--mode", "direct", "--max-new-tokens", 12]
        with head.start("volcano-ray", *command) as driver:
            wait_until(lambda: any(here.glob("out/parts/*")), "answers")
            with head.worker_node(1, cwd=there):
                out, said = driver.communicate(timeout=600)
    assert driver.returncode == 0, said
    first, late = json.loads(out)["rows_by_replica"]
    assert (first + late, late > 0, list(there.iterdir())) == (len(rows), True, [])
    assert [row["question"] for row in answers_in(here / "out")] == [r["question"] for r in rows]
