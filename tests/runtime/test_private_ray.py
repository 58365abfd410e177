"""A run with no cluster, when its driver or its Ray is killed, and one too small to need Ray."""

import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.batch.test_batch import echo, write_questions, write_rows
from tests.runtime.test_embedded import alone  # noqa: F401
from tests.support.cluster import answers_in, processes_named, wait_until
from tests.support.servers import serving_chat


@pytest.fixture
def user(alone):  # noqa: F811
    alone.variables["TMPDIR"] = str(alone.home)
    return alone


@contextmanager
def stalled_run(user, file):
    """Gives the driver, all its processes and its command, while the endpoint holds its replies."""
    released = threading.Event()
    with serving_chat(lambda *asked: released.wait(120) and echo(*asked)) as server:
        command = ["run", file, "--endpoint", server.url, "--model", "m"]
        with user.start("volcano-ray", *command) as driver:
            try:
                wait_until(lambda: server.requests, "a question")
                yield driver, psutil.Process(driver.pid).children(recursive=True), command, released
            finally:
                released.set()
                driver.kill()


def wait_for_the_end(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, processes)), "the processes to end", 20)


def temporary_folders(user):
    return {*user.home.glob("volcano-ray-*"), *user.home.glob("ray/session_2*")}


@pytest.mark.slow
def test_a_killed_driver_leaves_no_process_and_the_next_run_clears_its_folders(user, tmp_path):
    with stalled_run(user, write_questions(tmp_path)[0]) as (driver, processes, command, released):
        assert {each.nice() for each in processes_named("Worker", driver)} == {
            psutil.Process().nice()
        }
        driver.kill()
        wait_for_the_end(processes)
        assert len(left := temporary_folders(user)) == 2
        released.set()
        assert user.summary(*command)["failed"] == 0
    assert not left & temporary_folders(user)


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
@pytest.mark.slow
def test_a_private_ray_that_dies_gives_one_line(user, tmp_path, name):
    with stalled_run(user, write_questions(tmp_path)[0]) as (driver, processes, *_):
        processes_named(name, driver)[0].kill()
        *before, last = driver.communicate(timeout=30)[1].splitlines()
        wait_for_the_end(processes)
    assert (driver.returncode, last.startswith(f"error: Ray's {name} has died.")) == (1, True)
    assert len(before) <= 4  # the model, the mode, the folder, and Ray's log level


def test_a_job_of_one_block_starts_no_ray_and_ends_with_its_driver(user, tmp_path):
    file = write_rows(tmp_path, [{"question": "Why?"}])
    with stalled_run(user, file) as (driver, processes, command, released):
        assert len(processes) == 1
        driver.kill()
        wait_for_the_end(processes)
        released.set()
        summary = user.summary(*command)
    assert (summary["rows_by_replica"], answers_in(summary["out"])[0]["answer"]) == ([1], "Why?")
    assert not (user.home / "ray").exists()


@pytest.mark.slow
def test_a_poison_row_fails_alone_in_a_job_of_one_block(user, tmp_path):
    file, drivers = write_rows(tmp_path, [{"question": "Poison"}, {"question": "Why?"}]), []

    def respond(body, number):
        if echo(body, number) == "Poison":
            for process in psutil.Process(drivers[0].pid).children(recursive=True):
                with suppress(psutil.Error):
                    if any(
                        w in " ".join(process.cmdline())
                        for w in ("RunWorker", "batch.single_process")
                    ):
                        process.kill()
        return echo(body, number)

    with serving_chat(respond) as server:
        command = ["run", file, "--endpoint", server.url, "--model", "m", "--out", tmp_path / "out"]
        with user.start("volcano-ray", *command) as driver:
            drivers.append(driver)
            driver.communicate(timeout=300)
    poison, other = answers_in(tmp_path / "out")
    assert ("killed its replica" in poison["error"], other["answer"]) == (True, "Why?")
