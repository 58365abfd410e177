"""The commands, on a family of the engine's and on a model that only transformers runs."""

import json
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import Head, answers_in, environment
from tests.support.data import photo
from tests.support.scoring import write
from tests.support.service import messages, served
from tests.support.training import conversations, write_records
from volcano_ray import Replica

pytestmark = pytest.mark.slow
QUESTION = "Is there a dog?"


@pytest.fixture
def alone():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        yield Head(Path(home), environment(home), None)


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_run_check_and_serve(alone, family_folder, tmp_path, name):
    replica = Replica(family_folder(name), dtype="float32", device="cpu")
    wanted = replica.ask(photo(1), QUESTION, mode="vcd", max_new_tokens=4).text
    (tmp_path / "a.png").write_bytes(photo(1).data)
    model = "--model", family_folder(name), "--dtype", "float32"
    rows = write(tmp_path / "a.jsonl", [{"image": "a.png", "question": QUESTION}] * 2)
    flags = "--mode", "vcd", "--max-new-tokens", 4, "--out", tmp_path / "run", "--replicas", 1
    settings = alone.summary("run", rows, *model, *flags)["settings"]
    assert [row["answer"] for row in answers_in(tmp_path / "run")] == [wanted] * 2
    assert (settings["max_pixels"], "backend" in settings) == (1280**2, name == "gemma3")
    said = alone.call(
        "volcano-ray", "check", tmp_path / "a.png", "A dog sits by a cat.", *model, "--json"
    )
    assert [claim["text"] for claim in json.loads(said[0])["trace"]["claims"]] == ["dog", "cat"]
    with served(alone, *model, "--threads", 1, "--replicas", 1) as service:
        asked = {"model": "vcd", "messages": messages(photo(1), QUESTION), "max_tokens": 4}
        assert service.ask(**asked).choices[0].message.content == wanted
        chunks = service.ask(stream=True, **asked)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted


def test_train_and_explain_on_qwen(alone, family_folder, tmp_path):
    records, out = write_records(tmp_path, conversations()), tmp_path / "trained"
    flags = "--data", records, "--out", out, "--batch-size", 6, "--dtype", "float32"
    assert alone.summary("train", "--model", family_folder("qwen3"), *flags)["steps"] == 2
    flags = "--model", out, "--max-new-tokens", 3, "--out", tmp_path / "map.html"
    assert alone.summary("explain", tmp_path / "0.png", QUESTION, *flags)["feedback"]["amount"] > 0
