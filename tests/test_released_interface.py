"""What the docs of a release have shown keeps working. Add to these lists, and remove nothing."""

import asyncio
import inspect
import os
import pkgutil
import re
from annotationlib import Format

import pytest

from tests.support.data import ROOT, photo
from tests.support.processes import python
from volcano_ray import Conversation, Image, MethodSettings, Turn

MODEL = """model revision model-base vision-tower template aspect tiles device dtype kv-memory
    threads"""
ENDPOINT = "endpoint concurrency"
METHOD = """max-new-tokens temperature top-p seed system max-rounds decide prompts beta alpha
    contrast noise-step"""
TASK = """data limit labels annotations synonyms settings question-prompts ablations judge-model
    judge-endpoint judge-prompt judge-concurrency"""
BUILD = "data images out limit seed pairs"
TEACHER = "annotations teacher teacher-endpoint teacher-concurrency"
FLAGS = {
    "demo": f"{MODEL} {METHOD} out json",
    "ask": f"{MODEL} {ENDPOINT} {METHOD} mode history json",
    "run": f"{MODEL} {ENDPOINT} {METHOD} mode images question out replicas pool json",
    "eval": f"{MODEL} {ENDPOINT} {METHOD} {TASK} mode images out replicas pool json",
    "score": f"{TASK} answers grades json",
    "compare": "json",
    "report": "data images json",
    "explain": "run out tokens tiles json",
    "serve": f"""{MODEL} {METHOD} host api-key allow-image-host name replicas min-replicas
        max-replicas max-requests max-queued scale-down-after""",
    "build feedback": f"{BUILD} {TEACHER} {MODEL} no-balance no-decide json",
    "build snowball": f"{BUILD} {TEACHER} json",
    "build pope": f"{BUILD} json",
    "train": """data images out model batch-size learning-rate epochs warmup-ratio weight-decay
        max-length lora lora-rank workers offload no-gradient-checkpointing pack-tokens validation
        save-steps json""",
}
TASKS = ("pope", "mmhal", "gavie", "mmvet", "mmbench", "snowball", "wpi", "chair")
JOBS = ("build_feedback", "build_snowball", "build_pope", "train", *(f"eval_{t}" for t in TASKS))
OPTIONS = {
    "direct": {"temperature": 0.5, "top_p": 0.9, "seed": 1, "system": "Be brief."},
    "volcano": {"max_rounds": 1, "decide": "both-orders"},
    "rvd": {"alpha": 0.5},
    "volcano+rvd": {"beta": 4, "max_rounds": 1, "decide": "random-order"},
    "vcd": {"contrast": 2, "noise_step": 100},
}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    said = python("-m", "volcano_ray", *command.split(), "--help", COLUMNS="200", TERM="dumb")
    rows = re.findall(r"^\W{0,8}?((?:--[\w-]+[ ,]+)+)", said, re.MULTILINE)  # not a flag's help
    assert set(FLAGS[command].split()) - set(re.findall(r"--([\w-]+)", "".join(rows))) == set()


def test_the_job_scripts_stay():
    assert [job for job in JOBS if not os.access(ROOT / f"jobs/{job}.py", os.X_OK)] == []


@pytest.mark.parametrize("name", ["InputError", "SampleError"])
def test_the_errors_have_one_base(name):
    error, base = (pkgutil.resolve_name(f"volcano_ray:{each}") for each in (name, "VolcanoError"))
    assert issubclass(error, base)


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("volcano_ray:Replica", [], {}),
        ("volcano_ray:Replica", ["a model"], {"dtype": "float32"}),
        ("volcano_ray.batch:connect", [], {}),
        ("volcano_ray.batch:answer", ["a dataset"], {"mode": "volcano", "images": "."}),
        ("volcano_ray.serve.app:build", [{"model": "a model"}], {}),
    ],
)
def test_a_name_resolves_and_takes_its_arguments(name, arguments, keywords):
    signature = inspect.signature(pkgutil.resolve_name(name), annotation_format=Format.STRING)
    signature.bind(*arguments, **keywords)


def test_answer_streams_with_settings_and_a_priority(hostile):
    chat, heard = Conversation((Turn("user", "Describe it.", (Image(photo(0).data),)),)), []
    answering = hostile.answer(
        chat,
        MethodSettings(mode="direct", max_new_tokens=40),
        priority=1,
        on_token=lambda stage, token: heard.append((stage, token.text)),
    )
    answer = asyncio.run(answering)
    stages, texts = zip(*heard, strict=True)
    assert (stages, "".join(texts).strip()) == (("answer",) * 40, answer.text)


@pytest.mark.parametrize("mode", OPTIONS)
def test_ask_takes_each_mode_s_flags_as_keywords(hostile, mode):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A dog."}]
    options = {"mode": mode, "max_new_tokens": 4, "history": history} | OPTIONS[mode]
    trace = hostile.ask(photo(0).data, "Is there a dog?", **options).trace
    assert (trace["mode"], "answer" in trace["truncated"]) == (mode, True)
    assert ("alpha" in trace, "rounds" in trace) == ("rvd" in mode, "volcano" in mode)


def test_ask_runs_one_round_of_the_loop_on_a_path(hostile, tmp_path):
    (file := tmp_path / "photo.jpg").write_bytes(photo(0).data)
    answer = hostile.ask(
        str(file), "Is there a dog?", mode="volcano", max_rounds=1, max_new_tokens=8
    )
    (only,) = answer.trace["rounds"]
    assert {"feedback", "revision", "decision", "votes"} <= only.keys()
    is_accepted = only["decision"] == "accepted"
    assert answer.text == (only["revision"] if is_accepted else answer.trace["initial"])
