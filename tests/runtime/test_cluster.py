"""The files in cluster/, and jobs on several nodes, under the autoscaler and on S3."""

import json
import os
import re
from collections import Counter

import psutil
import pytest
import yaml
from jsonschema import Draft4Validator
from pyarrow import fs

from tests.batch.test_batch import rows_written, write_questions
from tests.support.cluster import answers_in, ray_head, wait_until
from tests.support.data import ROOT, photo, shared
from tests.support.engines import to_rounding
from volcano_ray import InputError, ModelSettings
from volcano_ray.core import storage
from volcano_ray.core.settings import take
from volcano_ray.runtime.autoscaler import node_groups
from volcano_ray.serve.modes import Modes
from volcano_ray.serve.settings import ServeSettings

PHOTOS = 300
HEAD_ID = "f" * 51 + "00000"


def config(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def test_the_launcher_config_passes_ray_s_validator():
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(config("aws.yaml")))
    with pytest.raises(Exception, match="max_worker"):
        validate_config(prepare_config(config("aws.yaml") | {"max_worker": 1}))


def closed(schema):
    """With unknown keys forbidden."""
    if not isinstance(schema, dict):
        return schema
    inner = {
        k: closed(v) if k in ("items", "additionalProperties") else v for k, v in schema.items()
    }
    if "properties" in schema:
        inner["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        inner.setdefault("additionalProperties", False)
    return inner


@pytest.mark.parametrize("kind", ["cluster", "job", "service"])
def test_the_manifests_pass_kuberay_s_schemas(kind):
    definition = yaml.load(shared(f"kuberay/ray.io_ray{kind}s.yaml").read_text(), yaml.CSafeLoader)
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1")
    validator = Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    manifest = config(f"ray-{kind}.yaml")
    validator.validate(manifest)
    assert manifest["kind"] == definition["spec"]["names"]["kind"]
    misspelt = re.sub("volumeMounts|entrypoint", "misspelt", json.dumps(manifest))
    assert not validator.is_valid(json.loads(misspelt))


def test_the_serve_configs_and_the_image_name_what_exists():
    from ray.serve.schema import ServeDeploySchema

    inner = yaml.safe_load(config("ray-service.yaml")["spec"]["serveConfigV2"])
    for each in (config("serve.yaml"), inner):
        (application,) = ServeDeploySchema(**each).applications
        given = dict(application.args)
        assert take(ModelSettings, given).model
        take(ServeSettings, given)
        Modes(**given)  # refuses any other
    copied = re.findall(r"^COPY (.*) \S+$", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    assert "volcano_ray" in copied
    assert all((ROOT / name).exists() for line in copied for name in line.split())
    ray_version = re.search("^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert config("ray-cluster.yaml")["spec"]["rayVersion"] == ray_version


@pytest.mark.parametrize("name", ["cluster", "service"])
def test_kuberay_s_heads_are_told_how_many_gpus_can_come(monkeypatch, name):
    spec = config(f"ray-{name}.yaml")["spec"]
    spec = spec.get("rayClusterConfig", spec)
    for variable in spec["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", ""))
    for (nodes, each), group in zip(node_groups(), spec["workerGroupSpecs"], strict=True):
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert nodes * each["GPU"] == group["maxReplicas"] * int(limits["nvidia.com/gpu"])
        own = json.loads(json.loads(group["rayStartParams"].get("resources", '"{}"')))
        assert own.keys() == each.keys() - {"CPU", "GPU"}


def test_a_key_in_an_s3_url_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID") as refusal:
        storage.resolve("s3://name:hidden@bucket/run")
    assert "hidden" not in str(refusal.value)


@pytest.mark.slow
def test_a_path_that_one_node_lacks_is_caught_before_any_work(toy_folder, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    for folder in (here, there):
        folder.mkdir()
    file, _ = write_questions(here)
    with ray_head("--num-cpus=1", "--num-gpus=0") as head, head.worker_node(1, cwd=there):
        # This path is another folder on each node.
        command = [
            "run",
            file,
            "--images",
            "/proc/self/cwd",
            "--model",
            toy_folder,
            "--out",
            tmp_path / "out",
        ]
        said = head.call("volcano-ray", *command, cwd=here, status=2)[1]
    assert re.search(
        "/proc/self/cwd/0.png is on the driver's node, and the node .* cannot see", said
    )
    assert rows_written(tmp_path / "out") == 0


@pytest.mark.slow
def test_the_autoscaler_goes_from_zero_to_two_and_back_and_a_lost_node_loses_no_row(
    toy, toy_folder, tmp_path
):
    worker = {"resources": {"CPU": 3, "object_store_memory": 10**8}, "node_config": {}}
    provider = dict.fromkeys(
        ("use_node_id_as_ip", "disable_node_updaters", "launch_multiple"), True
    )
    provider |= {"type": "external", "head_node_id": HEAD_ID, "disable_launch_config_check": True}
    provider["module"] = (
        "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    )
    launcher = {key: [] for key in config("aws.yaml") if key.endswith("_commands")} | {
        "cluster_name": "fake",
        "max_workers": 2,
        "idle_timeout_minutes": 0.1,
        "provider": provider,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": worker | {"min_workers": 0, "max_workers": 2},
        },
    }
    (tmp_path / "fake.yaml").write_text(yaml.safe_dump(launcher))
    asked = [
        {"image": f"{n // 4}.png", "text": f"Is there a w{n % 4}?", "label": "no"}
        for n in range(PHOTOS * 4)
    ]
    for number in range(PHOTOS):
        (tmp_path / f"{number}.png").write_bytes(photo(number).data)
    (tmp_path / "pope.json").write_text(json.dumps(asked))
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    variables |= dict.fromkeys(
        ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID
    )
    options = "--num-cpus=1", "--num-gpus=0", f"--autoscaling-config={tmp_path}/fake.yaml"
    with ray_head(*options, port=6379, **variables) as head:  # the fake provider knows no other

        def workers():  # the provider's nodes are no children of the head
            ours = [
                each
                for each in psutil.process_iter(["cmdline"])
                if f"--raylet_socket_name={head.home}/" in " ".join(each.info["cmdline"] or ())
            ]
            return sorted(ours, key=lambda each: each.create_time())[1:]

        assert workers() == []
        job = ["--data", tmp_path / "pope.json", "--model", toy_folder, "--out", tmp_path / "out"]
        job += ["--dtype", "float32", "--max-new-tokens", 24]
        with head.start(
            "ray", "job", "submit", "--address", head.dashboard, "--", "jobs/eval_pope.py", *job
        ) as submitted:
            wait_until(
                lambda: len(workers()) == 2 and rows_written(tmp_path / "out"), "two workers"
            )
            workers()[0].kill()
            assert rows_written(tmp_path / "out") < len(asked)
            log = submitted.communicate(timeout=400)[0]
        assert submitted.returncode == 0, log
        wait_until(lambda: not workers(), "no workers")
    rows = answers_in(tmp_path / "out")
    assert rows_written(tmp_path / "out") == len(rows) == len(asked)
    assert Counter(row["error"] for row in rows) == {None: len(asked)}
    assert json.loads((tmp_path / "out/summary.json").read_text())["replicas"] >= 2
    for row in rows[::97]:
        question = f"{row['question']}\nAnswer the question using a single word or phrase."
        assert row["trace"] == to_rounding(
            toy.ask(tmp_path / row["image"], question, mode="volcano", max_new_tokens=24).trace
        )


@pytest.mark.slow
def test_input_images_and_run_folder_on_s3(s3, toy, toy_folder, tmp_path, monkeypatch):
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"
    keys = {name: os.environ[name] for name in names}
    _, rows = write_questions(tmp_path)
    fs.copy_files(str(tmp_path), "bucket/my photos #1", destination_filesystem=s3)
    command = ["run", "s3://bucket/my photos #1/questions.jsonl", "--out", "s3://bucket/run"]
    command += ["--model", toy_folder, "--dtype", "float32", "--max-new-tokens", 4]
    for name in keys:  # so that only the driver has them
        monkeypatch.delenv(name)
    with ray_head("--num-cpus=2", "--num-gpus=0") as head:
        assert head.summary(*command, **keys)["failed"] == 0
        assert head.summary(*command, **keys)["resumed"] == len(rows)
        with s3.open_output_stream("bucket/run/.lock") as lock:
            lock.write(b"another driver")
        assert "another run is writing" in head.call("volcano-ray", *command, status=2, **keys)[1]
    with s3.open_input_file("bucket/run/answers.jsonl") as file:
        answers = [json.loads(line)["answer"] for line in file.read().splitlines()]
    assert answers == [
        toy.ask(tmp_path / r["image"], r["question"], max_new_tokens=4).text for r in rows
    ]
