"""Users' methods and tasks through the commands, on a Ray whose workers lack their files."""

import json
import sys

import openai
import pytest

from tests.batch.test_batch import write_questions, write_rows
from tests.support.cluster import answers_in, ray_head
from tests.support.data import ROOT, photo
from tests.support.service import messages, served

SHOUT = """
import os
from typing import Annotated
from volcano_ray import Answer, Request
from signs import SIGN

open(os.environ["HOME"] + "/imported", "a").close()

async def shout(model, chat, sampling, *, marks: Annotated[int, "How many."] = 1, limit=0, times=1):
    if "w5" in chat.question:
        raise KeyError("no five")
    done = await model.generate(Request((chat,), sampling))
    return Answer(done.text + SIGN * marks * times, {"rounds": marks})
"""
MODE = "/proc/self/cwd/shout.py:shout"  # another folder in each process


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=2", "--num-gpus=0") as running:
        yield running


@pytest.fixture
def here(head, tmp_path, monkeypatch):
    (tmp_path / "shout.py").write_text(SHOUT)
    (tmp_path / "signs.py").write_text("SIGN = '!'")
    monkeypatch.setattr(head, "cwd", tmp_path)
    return tmp_path


@pytest.fixture
def model(toy_folder):
    return "--model", toy_folder, "--dtype", "float32", "--max-new-tokens", 4


def plain(toy, image, question):
    return toy.ask(image, question, mode="direct", max_new_tokens=4).text


def test_options_become_flags_and_help(head, here, model, toy):
    (here / "a.png").write_bytes(photo(0).data)
    got = head.summary("ask", "a.png", "Q?", "--marks", 3, *model, "--mode", "shout:shout")
    assert got["answer"] == plain(toy, photo(0), "Q?") + "!!!"
    said = head.call("volcano-ray", "run", "--mode", MODE, "--help", COLUMNS="200")[0]
    assert "shout: How many. Default: 1." in said
    for wrong in (
        ["--set", "marks=many"],
        ["--marks", "1.5"],
        ["--set", "mark=1"],
        ["--beta", 2],
        ["--mark", 1],
    ):
        said = head.call("volcano-ray", "ask", "a.png", "Q?", "--mode", MODE, *wrong, status=2)[1]
        assert "marks: a whole number. How many." in said
    said = head.call(
        "volcano-ray", "ask", "a.png", "Q?", "--mode", "vcd", "--set", "beta=1", status=2
    )[1]
    assert "noise_step: a whole number" in said


def test_a_question_that_looks_like_a_mode_imports_nothing(head, here):
    (head.home / "imported").unlink(missing_ok=True)
    head.call("volcano-ray", "run", "none.csv", "--question", f"--mode={MODE}", status=2)
    assert not (head.home / "imported").exists()


@pytest.mark.slow
def test_a_run_records_its_method_and_reports_without_it(head, here, model, toy):
    file, rows = write_questions(here, each=2)
    write_rows(here, [row | {"mode": "signs:missing"} for row in rows])
    command = ("run", file, *model, "--mode", MODE, "--set", "marks=2", "--out", here / "out")
    summary = head.summary(*command, status=1)
    assert (summary["settings"]["mode"], summary["settings"]["marks"]) == ("shout", 2)
    *answered, failed = answers_in(here / "out")
    assert [row["answer"] for row in answered] == [
        plain(toy, here / row["image"], row["question"]) + "!!" for row in rows[:5]
    ]
    assert 'shout.py", line 11, in shout\n    raise KeyError("no five")' in failed["error"]
    manifest = json.loads((here / "out/run.json").read_text())
    assert manifest["method_sources"]["shout"]["source"] == SHOUT
    (here / "signs.py").write_text("SIGN = '?'")
    assert "the source of shout was" in head.call("volcano-ray", *command, status=2)[1]
    (head.home / "imported").unlink()
    head.call("volcano-ray", "report", here / "out")
    assert not (head.home / "imported").exists()


@pytest.mark.slow
def test_a_task_and_a_sweep_of_a_user_s_option(head, here, model):
    write_questions(here)
    rows = [{"image": f"{n}.png", "things": "cats", "count": n} for n in range(3)]
    (here / "counting.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (here / "counting.py").write_text((ROOT / "examples/counting.py").read_text())
    (here / "guess.py").write_text(
        "from volcano_ray import Answer\n"
        "async def guess(model, chat, sampling, *, count=0): return Answer(f'{count}.')"
    )
    task, out = "counting.py:Counting", here / "out"
    command = ("eval", task, "--data", ".", *model, "--mode", "guess.py:guess", "--out", out)
    summary = head.summary(*command, "--count", "1,7")
    assert {name: each["metrics"]["accuracy"] for name, each in summary["variants"].items()} == {
        "count=1": pytest.approx(1 / 3),
        "count=7": 0,
    }
    scored = head.summary("score", task, "--data", ".", "--answers", out)
    assert (scored["task"], scored["metrics"]) == ("counting", summary["metrics"])
    assert "--task" in head.call("volcano-ray", "compare", out, out, status=2)[1]
    assert head.summary("compare", out, out, "--task", task)["runs"][0]["compared"] == 3
    (here / "counting.py").unlink()
    head.call("volcano-ray", "report", out)
    assert (out / "report.html").read_text().count("data:image/jpeg") == 3


@pytest.mark.slow
def test_batch_answer_takes_a_function(head, here, toy_folder, toy):
    script = f"""
import os, pickle, ray, shout
from volcano_ray import Answer, MethodSettings, batch

async def twice(model, chat, sampling, *, marks: int = 1):
    return Answer(2 * (await shout.shout(model, chat, sampling, marks=marks)).text)

mode = MethodSettings(mode=twice).mode
pickle.dumps(mode)
os.remove("shout.py"), os.remove("signs.py")
batch.connect()
rows = ray.data.from_items([{{"question": "Q?"}}])
asked = dict(mode=mode, marks=2, max_new_tokens=4, dtype="float32", replicas=1)
print(batch.answer(rows, {str(toy_folder)!r}, **asked).take_all()[0]["answer"])
"""
    said = head.call(sys.executable, "-c", script)[0]
    assert 2 * (plain(toy, None, "Q?") + "!!") in said


@pytest.mark.slow
def test_serve_offers_the_methods_that_it_was_started_with(head, here, model, toy):
    (here / "other.py").write_text(SHOUT.replace("/imported", "/other"))
    asked, said = {"messages": messages(photo(1), "Q?")}, plain(toy, photo(1), "Q?")
    with served(head, *model, "--mode", MODE, "--marks", 2, "--replicas", 1, "--threads", 1) as api:
        assert "shout" in [each.id for each in api.client.models.list()]
        assert api.ask(model="shout", **asked).choices[0].message.content == said + "!!"
        chunks = api.ask(model="shout", extra_body={"marks": 3, "times": 2}, stream=True, **asked)
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == said + "!" * 6
        assert api.ask(model="volcano+shout", **asked).trace["initial"] == said + "!!"
        with pytest.raises(openai.BadRequestError, match="marks must be a whole number"):
            api.ask(model="shout", extra_body={"marks": "many"}, **asked)
        with pytest.raises(openai.BadRequestError, match="prompts is not supported"):
            api.ask(model="volcano", extra_body={"prompts": "/etc/hostname"}, **asked)
        for name in (f"{here}/other.py:shout", "other:shout", "volcano+other:shout"):
            with pytest.raises(openai.NotFoundError):
                api.ask(model=name, **asked)
        assert not (head.home / "other").exists()
        with pytest.raises(openai.InternalServerError, match="no five") as caught:
            api.ask(model="shout", messages=messages(photo(1), "w5"))
        assert "shout.py" not in str(caught.value)
        (here / "signs.py").write_text("SIGN = '?'")  # a job brings its own version to the pool
        file = write_rows(here, [{"question": "Q?"}])
        job = head.summary("run", file, "--mode", MODE, "--max-new-tokens", 4, "--pool", "default")
        assert answers_in(job["out"])[0]["answer"] == plain(toy, None, "Q?") + "?"
        assert api.ask(model="shout", **asked).choices[0].message.content == said + "!!"
