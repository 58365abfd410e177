"""CHAIR says how many captions were cut off, wherever it shows its scores."""

import re

import pytest
from typer.testing import CliRunner

from tests.support.browser import opened
from tests.support.data import photo
from tests.support.runs import looped, saved_run
from tests.support.scoring import command, dump, score, write
from volcano_ray.cli.commands import app
from volcano_ray.eval.scoring.cuts import was_cut

# By their endings alone, the second and the fourth would be misjudged.
TRACES = [
    looped("A dog and a", kept="A dog.") | {"truncated": ["answer"]},
    looped("a dog", kept="A dog and") | {"truncated": ["critique", "revise"]},
    looped("A dog by a", "A dog and", "A dog.") | {"truncated": ["answer", "revise"]},
    looped("A dog with", "A dog.") | {"truncated": ["answer", "revise"]},
]


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "synonyms.txt").write_text("dog\ncat\n")
    for number in range(4):
        (tmp_path / f"{number}.png").write_bytes(photo(number).data)
    data = dump(tmp_path / "objects.json", {f"{number}.png": ["dog"] for number in range(4)})
    return {"data": str(data), "synonyms": str(tmp_path / "synonyms.txt")}


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return " ".join(result.stdout.split())


def test_a_run_s_cut_captions_are_counted_beside_its_scores(sources, tmp_path):
    run = saved_run(tmp_path / "run", "chair", sources, TRACES)
    flags = ["--data", sources["data"], "--synonyms", sources["synonyms"], "--answers", run]
    summary = command("score", "chair", *flags)
    assert (summary["cut"], summary["initial"]["cut"]) == (2, 3)
    scores, compared = printed("score", "chair", *flags), printed("compare", run, run)
    assert "final answers: 2 captions were cut off" in scores
    assert compared.count("2 captions were cut off") == 2
    assert all("no interval if it rests on too few photos" in each for each in (scores, compared))


def test_the_report_counts_them_and_shows_no_interval_for_four_photos(sources, tmp_path):
    run = saved_run(tmp_path / "run", "chair", sources, TRACES)
    printed("report", run)
    with opened((run / "report.html").as_uri()) as page:
        assert page.get_by_role("button", name="cut off 2").is_visible()
        assert not re.search(r"\d to \d", page.locator("table").first.inner_text())


def test_with_no_trace_a_caption_that_ends_in_mid_sentence_is_cut(sources, tmp_path):
    said = ["A dog. Next to it is a", 'A sign says "dog."', "A dog!\n", ""]
    answers = write(
        tmp_path / "a.jsonl", [{"image_id": n, "caption": c} for n, c in enumerate(said)]
    )
    assert score("chair", sources["data"], answers, "--synonyms", sources["synonyms"])["cut"] == 1


@pytest.mark.parametrize("mode", ["direct", "volcano"])
def test_a_real_trace_shows_the_cut(hostile, mode):
    answer = hostile.ask(photo(0), "What?", mode=mode, max_new_tokens=3, decide="none")
    assert was_cut(answer.text, answer.trace)
    assert not was_cut(answer.text, answer.trace | {"truncated": ["critique"]})
