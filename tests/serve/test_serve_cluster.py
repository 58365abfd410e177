"""`serve` on a head of its own: real weights, several replicas, faults and a Serve config."""

import json
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import pytest
import yaml

from tests.support.cluster import free_port, processes_named, ray_head, wait_until
from tests.support.data import ROOT, SMOLVLM, photo, shared
from tests.support.engines import to_rounding
from tests.support.service import Service, messages, served
from volcano_ray.core.images import load_image

pytestmark = pytest.mark.slow
KEY = "secret-0123456789"
ENDLESS = {"model": "volcano", "max_tokens": 300, "extra_body": {"decide": "none", "max_rounds": 3}}


@pytest.fixture(scope="module")
def head():
    variables = {"RAY_metrics_report_interval_ms": "1000"}
    with ray_head("--num-cpus=2", "--num-gpus=0", **variables) as running:
        yield running


def replicas(service):
    with suppress(OSError), urllib.request.urlopen(f"{service.url}/health") as reply:
        return json.load(reply)["replicas"]


@contextmanager
def under_load(service, clients):
    """Counts how the requests end. An error that a client should not retry fails the test."""
    endings, done = Counter(), threading.Event()

    def client(number):
        while not done.is_set():
            try:
                reply = service.ask(
                    messages=messages(photo(number), f"{time.time()}"),
                    stream=number % 2 == 0,
                    temperature=1,
                    **ENDLESS,
                )
                last = reply if number % 2 else list(reply)[-1]
                endings["answered" if last.choices[0].finish_reason else "cut short"] += 1
            except openai.APIError as error:
                reply = getattr(error, "response", None)
                can_retry = reply is None or (
                    reply.status_code in (429, 503) and "Retry-After" in reply.headers
                )
                endings[error.code if can_retry else repr(error)] += 1
                done.wait(0.5)

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client, number) for number in range(clients)]
        try:
            yield endings
        finally:
            done.set()
        assert [each.result() for each in running] == [None] * clients
    assert endings.keys() <= {"answered", "queue_full", "replica_failed"}


def test_real_weights_give_the_answers_of_ask(head, smolvlm):
    image = load_image(min(shared("coco/val2014").iterdir()))
    texts = ["Describe the image.", "There is a dog on the table.", "What is on the table?"]
    history = [
        {"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=False)
    ]
    with served(head, "--model", SMOLVLM) as service:
        for mode in ("volcano", "rvd"):
            answer = smolvlm.ask(image, texts[2], history=history, mode=mode, max_new_tokens=16)
            asked = {"model": mode, "messages": messages(image, *texts), "max_tokens": 16}
            reply = service.ask(**asked)
            assert reply.choices[0].message.content == answer.text
            assert reply.trace.get("rounds") == to_rounding(answer.trace.get("rounds"))
            assert reply.trace.get("alpha", []) == pytest.approx(
                answer.trace.get("alpha", []), abs=1e-3
            )
            chunks = service.ask(stream=True, **asked)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.text


def test_it_scales_routes_by_image_and_outlives_a_killed_replica(head, toy_folder):
    flags = ["--model", toy_folder, "--max-replicas", 2, "--max-requests", 2, "--max-queued", 2]
    with served(head, *flags, "--scale-down-after", 25, key=KEY) as service:
        with pytest.raises(openai.AuthenticationError):
            service.client.with_options(api_key="wrong").models.list()
        assert replicas(service) == 1
        with under_load(service, 10) as endings:
            wait_until(lambda: replicas(service) == 2, "a second replica")
            first, _ = processes_named(":model", head.process)
            first.kill()
            wait_until(lambda: endings["replica_failed"], "an error")
            wait_until(
                lambda: len(processes_named(":model", head.process)) == 2 == replicas(service),
                "its successor",
            )
            answered = endings["answered"]
            wait_until(lambda: endings["answered"] > answered + 2, "more answers")
        assert endings["queue_full"]

        time.sleep(6)
        before = service.metric("vision_passes_total")
        for turns in (1, 3, 5):
            for number in range(50, 62):
                service.ask(
                    model="direct", messages=messages(photo(number), *["Hi"] * turns), max_tokens=1
                )
        time.sleep(6)
        after = service.metric("vision_passes_total")
        assert sum(after) - sum(before) == 12
        wait_until(lambda: replicas(service) == 1, "scaling down")
        logs = b"".join(p.read_bytes() for p in head.home.rglob("*") if p.is_file())
        assert KEY.encode() not in logs


def test_the_serve_config_deploys_and_wakes_from_zero(head, toy, toy_folder, tmp_path):
    config, port = yaml.safe_load((ROOT / "cluster/serve.yaml").read_text()), free_port()
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {
        "model": str(toy_folder),
        "device": "cpu",
        "dtype": "float32",
        "scale_down_after": 5,
    }
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    head.call("serve", "deploy", tmp_path / "serve.yaml", "--address", head.dashboard)
    service = Service(None, port, None, "none")
    wait_until(lambda: replicas(service) == 1, "the first replica")
    wait_until(lambda: replicas(service) == 0, "an idle service")
    reply = service.ask(model="direct", messages=messages(photo(0), "Hi"), max_tokens=4)
    assert reply.choices[0].message.content == toy.ask(photo(0), "Hi", max_new_tokens=4).text
    summary = head.summary(
        "eval", "pope", "--data", "sample", "--pool", "default", "--max-new-tokens", 2
    )
    assert (summary["failed"], summary["settings"]["model"]) == (0, str(toy_folder))
    head.call("serve", "shutdown", "--yes", "--address", head.dashboard)
