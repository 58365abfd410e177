"""What each of two ZeRO workers reads: of the model, and of a checkpoint on S3."""

import json
import logging
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.cluster import processes_named, ray_head, wait_until
from tests.support.processes import python
from tests.train.test_training import command, expected
from volcano_ray.models.loading.weights import canonical

pytestmark = pytest.mark.slow


def load_on_two_workers(model, folder):
    def worker(rank):
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}
        variables |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
        python("-m", "tests.support.zero_rank", model, folder, **variables)
        return json.loads((folder / f"{rank}.json").read_text())

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(worker, "01"))


def test_only_the_first_worker_reads_the_decoder(toy_folder, tmp_path):
    first, second = load_on_two_workers(toy_folder, tmp_path)
    stored = {canonical(n): t for n, t in load_file(toy_folder / "model.safetensors").items()}
    decoder = {name for name in stored if name.startswith(("text.", "head."))}
    assert decoder == set(first["read"]) - set(second["read"]) != set()
    gathered = torch.load(tmp_path / "0.pt")  # half of each comes from the second worker
    torch.testing.assert_close({n: gathered[n] for n in decoder}, {n: stored[n] for n in decoder})


def test_a_bad_tensor_stops_both_workers(toy_folder, tmp_path):
    model = shutil.copytree(toy_folder, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    name = next(name for name in tensors if "layers.1.mlp.up_proj" in name)
    save_file(tensors | {name: torch.ones(3)}, model / "model.safetensors")
    for report in load_on_two_workers(model, tmp_path):
        assert re.search(rf"{name} .* has shape \(3,\)", report["error"])
    with ray_head("--num-cpus=2", "--num-gpus=0") as head:
        said = head.call("volcano-ray", *command(model, tmp_path, 1), status=2)[1]
    assert name in said
    assert "Traceback" not in said


def test_gpu_check_takes_a_zero_step():
    arguments = "--device", "cpu", "--shape", "tiny", "--photos", 1, "--workloads", "single"
    figures = json.loads(python("benchmarks/gpu_check.py", *arguments, GLOO_SOCKET_IFNAME="lo"))
    plain, zero = (figures["checks"][name] for name in ("a training step", "a ZeRO-3 step"))
    assert zero["passed"]
    assert zero["after"] == pytest.approx(plain["after"], abs=0.05)


def test_a_plan_that_cannot_fit_is_refused_with_no_weights(toy_folder, tmp_path):
    model = shutil.copytree(toy_folder, tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    config = json.loads((model / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 4000, "intermediate_size": 10**7}
    (model / "config.json").write_text(json.dumps(config))
    with ray_head("--num-cpus=2", "--num-gpus=0") as head:
        said = head.call("volcano-ray", *command(model, tmp_path, 1), status=2)[1]
    assert re.search(r"needs about \d{4,} GB on a node", " ".join(said.split()))


def read(s3, name):
    with suppress(OSError), s3.open_input_stream(f"bucket/out/{name}") as file:
        return file.read().decode()
    return ""


def test_each_worker_downloads_only_its_shard_from_s3(s3, llava_folder, tmp_path, caplog):
    caplog.set_level(logging.INFO, "werkzeug")  # the server's log of requests
    asked = [*command(llava_folder, tmp_path, 4), "--save-steps", 5, "--out", "s3://bucket/out"]
    with ray_head("--num-cpus=1", "--num-gpus=0") as head:
        head.variables["TMPDIR"] = str(tmp_path)  # or the two nodes could share their downloads
        with head.worker_node(1) as second, ThreadPoolExecutor(1) as thread:
            running = thread.submit(head.summary, *asked)
            snapshot = "checkpoints/checkpoint_manager_snapshot.json"
            wait_until(lambda: running.done() or '"step"' in read(s3, snapshot), "a save", 300)
            for worker in processes_named("RayTrainWorker", second):
                worker.kill()
            running.result()
    downloads = Counter(
        re.findall(r"GET \S*/shards/zero_pp_rank_(\d)_mp_rank_00_(\w+)", caplog.text)
    )
    assert downloads == {("0", "model_states"): 2} | {(rank, "optim_states"): 1 for rank in "01"}
    losses = [json.loads(line)["loss"] for line in read(s3, "losses.jsonl").splitlines()]
    assert losses == pytest.approx(expected(llava_folder, tmp_path, 4)[1], abs=1e-4)
