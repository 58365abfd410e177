"""Runs that are disturbed by real faults end as undisturbed ones do."""

import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.batch.test_batch import echo, rows_written, write_questions, write_rows
from tests.support.cluster import answers_in, processes_named, ray_head, wait_until
from tests.support.data import photo
from tests.support.engines import to_rounding
from tests.support.servers import Handler, serving, serving_chat
from tests.support.service import served


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=2", "--num-gpus=0") as running:
        yield running


@pytest.mark.slow
def test_a_row_that_always_kills_its_actor_fails_alone(head, tmp_path):
    file, rows = write_questions(tmp_path, photos=5)
    fatal, kills = {rows[7]["question"]}, []

    def respond(body, number):
        if echo(body, number) in fatal:
            kills.append(number)
            for process in processes_named("MapWorker", head.process):
                process.kill()
        return echo(body, number)

    with serving_chat(respond) as server:
        command = ["run", file, "--endpoint", server.url, "--model", "m", "--out", tmp_path / "out"]
        assert head.summary(*command, status=1)["failed"] == 1
        answers = answers_in(tmp_path / "out")
        assert "killed its replica" in answers.pop(7)["error"]
        assert [row["answer"] for row in answers] == [r["question"] for r in rows[:7] + rows[8:]]
        assert len(kills) == 4
        fatal.clear()
        assert head.summary(*command)["resumed"] == len(rows) - 1
    assert answers_in(tmp_path / "out")[7]["answer"] == rows[7]["question"]


@pytest.mark.slow
def test_an_image_that_kills_its_actor_is_not_tried_with_every_row(head, tmp_path):
    file, rows = write_questions(tmp_path, photos=2, each=6)
    fatal, kills = {row["question"] for row in rows[::2]}, []

    def respond(body, number):
        if echo(body, number) in fatal:
            kills.append(echo(body, number))
            for process in processes_named("MapWorker", head.process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        return echo(body, number)

    with serving_chat(respond) as server:
        command = ["run", file, "--endpoint", server.url, "--model", "m", "--out", tmp_path / "out"]
        assert head.summary(*command, status=1)["failed"] == 6
    answers = answers_in(tmp_path / "out")
    assert [row["answer"] for row in answers[1::2]] == [row["question"] for row in rows[1::2]]
    assert ["with this image" in row["error"] for row in answers[::2]] == [False] * 3 + [True] * 3
    assert kills[-3:] == [row["question"] for row in rows[:6:2]]


@pytest.mark.slow
def test_a_row_that_kills_a_served_replica_fails_alone(head, toy, toy_folder, tmp_path):
    class Fatal(Handler):
        def do_GET(self):
            for process in processes_named(":model", head.process):
                process.kill()

    _, rows = write_questions(tmp_path, photos=4, each=2)
    with serving(Fatal) as fatal, served(head, "--model", toy_folder, "--replicas", 1):
        file = write_rows(tmp_path, [{"image": fatal.url, "question": "Why?", "id": "x"}, *rows])
        command = ["run", file, "--pool", "default", "--max-new-tokens", 4, "--out", tmp_path / "o"]
        assert head.summary(*command, status=1)["failed"] == 1
    first, *others = answers_in(tmp_path / "o")
    assert "killed its replica" in first["error"]
    assert [row["answer"] for row in others] == [
        toy.ask(photo(n % 4), row["question"], max_new_tokens=4).text for n, row in enumerate(rows)
    ]


@pytest.mark.slow
def test_kills_of_the_driver_and_the_actor_at_random_moments(head, toy, toy_folder, tmp_path):
    file, rows = write_questions(tmp_path, photos=200)
    out, draw = tmp_path / "out", random.Random(0)
    command = ["run", file, "--model", toy_folder, "--dtype", "float32", "--out", out]
    command += [
        "--mode",
        "volcano",
        "--max-new-tokens",
        16,
        "--replicas",
        1,
        "--threads",
        1,
        "--max-rounds",
        1,
    ]
    for waits_for_answers in (False, True, True):
        before = rows_written(out)
        with head.start("volcano-ray", *command) as driver:
            wait_until(lambda: rows_written(out) > before or not waits_for_answers, "answers")  # noqa: B023
            time.sleep(draw.uniform(0, 2 if waits_for_answers else 6))
            driver.kill()
    saved = rows_written(out)
    assert 0 < saved < len(rows)
    with head.start("volcano-ray", *command) as driver:
        wait_until(lambda: rows_written(out) > saved, "answers")
        processes_named("MapWorker", head.process)[-1].kill()
        assert f"Resuming: {saved:,} of" in driver.communicate(timeout=300)[1]
    answers = answers_in(out)
    assert (driver.returncode, rows_written(out)) == (0, len(rows))
    assert [row["id"] for row in answers] == [row["id"] for row in rows]
    for row in answers[::41]:
        alone = toy.ask(
            tmp_path / row["image"],
            row["question"],
            mode="volcano",
            max_new_tokens=16,
            max_rounds=1,
        )
        assert (row["answer"], row["trace"]) == (alone.text, to_rounding(alone.trace))


@pytest.mark.slow
def test_a_full_disk_loses_no_finished_row(head, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    file, rows = write_questions(tmp_path, photos=40)
    (tmp_path / "disk").mkdir()

    def respond(body, number):
        time.sleep(0.2)
        return random.Random(echo(body, number)).randbytes(1000).hex()

    with serving_chat(respond) as server:
        run = f"volcano-ray run {file} --endpoint {server.url} --model m --concurrency 4 --out"
        script = (
            f"mount -t tmpfs -o size=200k tmpfs disk && {run} disk/out; echo $?; cp -r disk/out ."
        )
        status, said = head.call(*unshare, "sh", "-c", script, cwd=tmp_path)
        saved = rows_written(tmp_path / "out")
        assert (status, "Traceback" in said) == ("1\n", False)
        assert "No space left on device" in said
        assert 0 < saved < len(rows)
        assert head.summary(*run.split()[1:], tmp_path / "out")["resumed"] == saved
    wanted = [random.Random(row["question"]).randbytes(1000).hex() for row in rows]
    assert [row["answer"] for row in answers_in(tmp_path / "out")] == wanted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--replicas", 3], "3 replicas need 3 CPUs, and the cluster has room for 2"),
        (["--device", "cuda"], "the cluster cannot supply a GPU"),
    ],
)
def test_what_the_cluster_cannot_supply_is_refused(head, toy_folder, tmp_path, flags, cause):
    command = ["run", write_questions(tmp_path)[0], "--model", toy_folder, *flags]
    assert cause in head.call("volcano-ray", *command, status=2)[1]


@pytest.mark.slow
def test_a_run_says_when_others_hold_what_it_needs(head, toy_folder, tmp_path):
    holding = (
        "import time, ray; ray.init('auto')\n"
        "task = ray.remote(num_cpus=2)(lambda: time.sleep(99)).remote()\n"
        "while ray.available_resources().get('CPU'): time.sleep(0.1)\n"
        "print('held', flush=True); time.sleep(99)"
    )
    with head.start(sys.executable, "-c", holding) as holder:
        assert "held\n" in holder.stdout, holder.stderr.read()
        command = ["run", write_questions(tmp_path)[0], "--model", toy_folder]
        with head.start("volcano-ray", *command) as waiting:
            assert any("Waiting for 1 CPUs, of which 0 are free" in line for line in waiting.stderr)
            waiting.kill()
        holder.kill()
