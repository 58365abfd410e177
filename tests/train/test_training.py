"""`train` on two Ray nodes, against plain training in one process."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForImageTextToText

from tests.support import training
from tests.support.cluster import lines_of, processes_named, ray_head, wait_until
from volcano_ray.train import batches
from volcano_ray.train.corpus import Corpus
from volcano_ray.train.data_loading import RecordStats

pytestmark = pytest.mark.slow
RATE, SIZE = 1e-3, 5
CASES = training.conversations()


@pytest.fixture(scope="module")
def cluster():
    with ray_head("--num-cpus=1", "--num-gpus=0") as head, head.worker_node(1) as head.second:
        yield head


def command(model, folder, epochs):
    """The records are in two files."""
    first = training.write_records(folder, CASES[:7], "seen.json")
    second = training.write_records(folder, CASES[7:], "text.json")
    return [
        *("train", "--data", first, "--data", second, "--model", model, "--out", folder / "out"),
        *("--workers", 2, "--dtype", "float32", "--batch-size", SIZE, "--epochs", epochs),
        *("--learning-rate", RATE, "--warmup-ratio", 0, "--pack-tokens", 700, "--seed", 3),
    ]


def expected(model, folder, epochs):
    records = dict(enumerate(Corpus([folder / "seen.json", folder / "text.json"], None, None).all))
    steps = list(batches.global_batches(records, SIZE, epochs, seed=3))
    sizes = {
        i: RecordStats(40 + 576 * len(r.images), 576 * len(r.images)) for i, r in records.items()
    }
    parts = [batches.shares(step, records, sizes, 2) for step in steps]
    seeing = [{any(record.images for record in part) for part in step if part} for step in parts]
    assert {True, False} in seeing  # in some step, one worker has only text
    assert len(steps[-1]) == 1  # and in the last, one has nothing
    return training.train_plainly(model, [[CASES[i] for i in step] for step in steps], RATE)


def losses(out):
    return [each["loss"] for each in lines_of(out / "losses.jsonl")]


def test_two_workers_on_two_nodes_match_one_process(cluster, llava_folder, tmp_path):
    spoilt = [(None, ["dog " * 3000, "Yes"]), (0, ["Why?", " "]), (9, ["Why?", "So."])]
    bad = training.write_records(tmp_path, spoilt, "bad.json")
    bad.write_text(json.dumps([*json.loads(bad.read_text()), {"conversations": [{"from": "gpt"}]}]))
    (tmp_path / "9.png").unlink()
    asked = [
        *command(llava_folder, tmp_path, 3),
        "--data",
        bad,
        "--validation",
        tmp_path / "seen.json",
    ]
    summary, out = cluster.summary(*asked, status=1), tmp_path / "out"
    plain, wanted = expected(llava_folder, tmp_path, 3)
    assert losses(out) == pytest.approx(wanted, abs=1e-4)
    assert summary["dropped"] == {
        "too long": 1,
        "no answer": 1,
        "unreadable image": 1,
        "malformed": 1,
    }
    assert "image not found" in lines_of(out / "dropped.jsonl")[2]["error"]
    validation = training.mean_loss(plain, CASES[:7]).item()
    assert summary["metrics"]["validation_loss"] == pytest.approx(validation, abs=1e-4)
    assert not summary["trained_for_volcano"]
    logged = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [each.value for each in logged] == pytest.approx(wanted, abs=1e-4)
    assert all(each.numel() for each in load_file(out / "model.safetensors").values())
    plain.model = AutoModelForImageTextToText.from_pretrained(out)
    assert training.mean_loss(plain, CASES[:7]).item() == pytest.approx(validation, abs=1e-4)

    assert cluster.summary(*asked, status=1) == summary
    assert (
        "--epochs was 3 and is now 4"
        in cluster.call("volcano-ray", *asked, "--epochs", 4, status=2)[1]
    )
    (tmp_path / "0.png").write_bytes((tmp_path / "1.png").read_bytes())
    assert "the images has changed" in cluster.call("volcano-ray", *asked, status=2)[1]
    for image in tmp_path.glob("*.png"):
        image.rename(image.with_suffix(".jpg"))
    assert cluster.summary(*asked, status=1) == summary
    other = ["run", tmp_path, "--question", "Why?", "--model", llava_folder, "--out", out]
    assert "is not a run folder" in cluster.call("volcano-ray", *other, status=2)[1]


def saved_step(out):
    with suppress(OSError, ValueError):
        snapshot = json.loads((out / "checkpoints/checkpoint_manager_snapshot.json").read_text())
        return snapshot["latest_checkpoint_result"]["metrics"]["step"]
    return 0


def kill_a_worker(cluster, out):
    step = wait_until(lambda: saved_step(out), "a checkpoint", 300)
    (worker,) = processes_named("RayTrainWorker", cluster.second)
    worker.kill()
    return step


def test_a_killed_worker_and_a_killed_driver_resume_to_the_same_losses(
    cluster, llava_folder, tmp_path
):
    """With the optimiser and the parameters offloaded, and at last on one worker."""
    asked, out = [*command(llava_folder, tmp_path, 10), "--save-steps", 4], tmp_path / "out"
    asked += ["--offload", "--no-gradient-checkpointing"]
    with cluster.start("volcano-ray", *asked) as first:
        step = kill_a_worker(cluster, out)
        wait_until(lambda: saved_step(out) > step + 4, "later checkpoints", 300)
        first.send_signal(signal.SIGKILL)
    wait_until(lambda: not processes_named("RayTrainWorker", cluster.second), "the workers' end")
    assert (later := saved_step(out)) < 28
    said = cluster.call("volcano-ray", *asked, "--workers", 1)[1]
    assert re.search(r"(\d+)/30 .* steps/s", said)[1] == str(later)  # it did not start again
    assert losses(out) == pytest.approx(expected(llava_folder, tmp_path, 10)[1], abs=1e-4)
    assert not (out / "checkpoints").exists()


def test_a_run_resumes_on_more_workers(cluster, llava_folder, tmp_path):
    asked, out = [*command(llava_folder, tmp_path, 10), "--save-steps", 4], tmp_path / "out"
    with cluster.start("volcano-ray", *asked, "--workers", 1) as first:
        wait_until(lambda: saved_step(out), "a checkpoint", 300)
        first.send_signal(signal.SIGKILL)
    nodes = cluster.process, cluster.second
    wait_until(lambda: not processes_named("RayTrainWorker", *nodes), "the worker's end")
    assert (saved := saved_step(out)) < 28
    said = cluster.call("volcano-ray", *asked)[1]
    assert re.search(r"(\d+)/30 .* steps/s", said)[1] == str(saved)
    assert losses(out) == pytest.approx(expected(llava_folder, tmp_path, 10)[1], abs=1e-4)


def test_a_lora_job_in_bfloat16_outlives_a_worker(cluster, llava_folder, tmp_path):
    _, *flags = command(llava_folder, tmp_path, 3)
    flags += ["--lora", "--lora-rank", 8, "--dtype", "bfloat16", "--save-steps", 5]
    with ThreadPoolExecutor(1) as thread:
        killing = thread.submit(kill_a_worker, cluster, tmp_path / "out")
        cluster.submit("--", "jobs/train.py", *flags, "--validation", tmp_path / "seen.json")
    plain, _ = training.train_plainly(llava_folder, [], RATE)
    before = training.mean_loss(plain, CASES[:7]).item()
    plain.model = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", dtype=torch.float32)
    after = training.mean_loss(plain, CASES[:7]).item()
    steps = lines_of(tmp_path / "out/losses.jsonl")
    assert after < steps[killing.result() - 1]["validation_loss"] < before - 0.2
    assert steps[-1]["validation_loss"] == pytest.approx(after, abs=0.05)
