"""`check` and `verify` through the commands, with the real small model."""

import csv
import json
import re

import pytest

from tests.backends.test_endpoint import with_logprobs
from tests.runtime.test_embedded import alone  # noqa: F401
from tests.support.browser import opened
from tests.support.cluster import answers_in
from tests.support.data import SMOLVLM
from tests.support.servers import serving_chat
from volcano_ray import Replica
from volcano_ray.data.built_in import photo

TRUE = "A cup of coffee stands on a saucer with a spoon."
FALSE = "\U0001f600 A cup of coffee stands on a saucer with a spoon, a giraffe and a bicycle."
MODEL = "--model", SMOLVLM, "--dtype", "float32"


def unsupported(trace):
    assert all(trace["initial"][c["start"] : c["end"]] == c["text"] for c in trace["claims"])
    return [claim["text"] for claim in trace["claims"] if not claim["supported"]]


@pytest.fixture
def coffee(tmp_path):
    (tmp_path / "coffee.png").write_bytes(photo("coffee"))
    return tmp_path / "coffee.png"


def test_one_text_is_marked_and_corrected(alone, smolvlm, coffee):  # noqa: F811
    said = alone.call("volcano-ray", "check", coffee, FALSE, *MODEL, COLUMNS="200")[0]
    assert "a spoon, a [giraffe?] and a [bicycle?]." in said
    assert said.splitlines()[-1] == f"\U0001f600 {TRUE}"
    assert not list(alone.home.glob("ray/session*"))


@pytest.mark.slow
def test_files_are_checked_as_a_run(alone, smolvlm, coffee):  # noqa: F811
    texts = [
        TRUE,
        FALSE,
        "A cup of coffee is near a giraffe.",
        "Eine Tasse steht auf dem Tisch.",
        "",
    ]
    with open(file := coffee.with_name("captions.csv"), "w", newline="") as stream:
        csv.writer(stream).writerows([("image", "caption"), *((coffee.name, t) for t in texts)])
    command = "check", file, *MODEL, "--out", (out := coffee.with_name("out"))
    assert "has no `text` for --text-column" in alone.call("volcano-ray", *command, status=2)[1]
    summary = alone.summary(*command, "--text-column", "caption", status=1)
    assert summary["claims"] == {
        "checked": 3,
        "unchecked": 1,
        "with_unsupported": 2,
        "unsupported_share": pytest.approx(2 / 3),
        "commonest": {"giraffe": 2, "bicycle": 1},
    }
    *rows, empty = answers_in(out)
    assert (
        [row["caption"] for row in rows] == [row["trace"]["initial"] for row in rows] == texts[:4]
    )
    assert [unsupported(row["trace"]) for row in rows] == [
        [],
        ["giraffe", "bicycle"],
        ["giraffe"],
        [],
    ]
    assert [row["answer"] == row["caption"] for row in rows] == [True, False, False, True]
    assert "`caption` must hold a text" in empty["error"]
    again = alone.call("volcano-ray", *command, "--text-column", "caption", status=1)
    assert "4 of 5 questions are already done" in again[1]
    assert re.search(r"2 of 3 checked rows \(66.7%\).*\nCommonest: giraffe \(2\)", again[0])
    alone.call("volcano-ray", "report", out)
    with opened((out / "report.html").as_uri()) as page:
        page.wait_for_selector("mark")
        assert sorted(page.locator("mark").all_inner_texts()) == ["bicycle", "giraffe", "giraffe"]
        assert page.locator("article img").count() == 4


def test_verify_corrects_an_endpoint_s_answer():
    def respond(body, _):
        question = json.dumps(body["messages"])
        if "logprobs" not in body:
            return FALSE if "What is here?" in question else "cup, coffee, saucer, spoon."
        is_absent = "giraffe" in question or "bicycle" in question
        return with_logprobs(
            dict(zip(("No", "Yes")[:: 1 if is_absent else -1], (0.999, 0.001), strict=True))
        )

    with serving_chat(respond) as server:
        got = Replica("m", endpoint=server.url).ask(photo("coffee"), "What is here?", mode="verify")
    assert (got.text, unsupported(got.trace)) == (f"\U0001f600 {TRUE}", ["giraffe", "bicycle"])
