"""The report, in a browser."""

import csv
import json
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from tests.support.browser import SCREENS, is_in_view, opened, tab_to
from tests.support.cluster import lines_of
from tests.support.data import photo, shared
from tests.support.runs import looped, saved_run
from tests.support.scoring import command, dump, write
from volcano_ray.data.tables import read_rows
from volcano_ray.eval.scoring.task import Verdict
from volcano_ray.report import cases

SCRIPT = "</script><script>ran=1</script><img src=x onerror=ran=2>"
# Every label is yes.
TRACES = [
    looped("No, it is a cat.", "Yes, it is a dog.", kept="No"),  # fixed in round 1
    looped("No", "Not at all", "Yes", kept="No"),  # fixed in round 2
    looped("Yes", f"No {SCRIPT}", kept="Yes", feedback=SCRIPT),  # broken in round 1
    looped("No", kept="Yes", feedback="a needle"),
    looped("Yes", kept="No"),
    None,
]


@pytest.fixture
def data(tmp_path):
    rows = [
        {
            "image": f"{n % 2}.png",
            "text": f"Is there a thing {n}? {SCRIPT * (n == 4)}",
            "label": "yes",
        }
        | {"category": ("popular", "random")[n % 2]}
        for n in range(6)
    ]
    for number in range(2):
        (tmp_path / f"{number}.png").write_bytes(photo(number).data)
    return {"data": dump(tmp_path / "pope.json", rows)}


def plot(page, title):
    card = page.locator("section.card", has=page.locator("h3", has_text=title)).first
    return card.locator("svg > text").all_text_contents()


def table(page, title):
    rows = page.get_by_role("region", name=title).locator("tr").all()
    cells = "row => [...row.cells].map(cell => cell.firstChild?.textContent ?? '')"
    headings, *rows = (row.evaluate(cells) for row in rows)
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def ids(page):
    return page.locator(".case a").all_inner_texts()


def saved(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=name).click()
    return download.value.path().read_text("utf-8-sig")


def report_of(*runs):
    return f"file://{command('report', *runs)['report']}"


@pytest.mark.parametrize("screen", SCREENS)
def test_scores_plots_and_filters(data, tmp_path, screen):
    with opened(report_of(saved_run(tmp_path / "run", "pope", data, TRACES)), **screen) as page:
        assert is_in_view(page.locator(".finding"))
        assert page.inner_text(".finding").startswith(
            "No clear difference: against its initial answers, volcano took accuracy from 33.3 to "
            "50.0 (+16.7 points; no interval, as too few photos differ). It fixed 2 and broke 1 "
        )
        scores = table(page, "Scores")
        assert [scores[f"{n} answers"]["accuracy"] for n in ("initial", "final")] == [
            "33.3",
            "50.0",
        ]
        assert list(table(page, "Answers")["run"].values()) == list("6211001")
        assert "Lee et al." not in page.inner_text("body")
        assert plot(page, "Rounds used") == ["1 round", "2", "2 rounds", "2", "3 rounds", "1"]
        assert plot(page, "By group") == ["popular", "66.7", "66.7", "random", "0.0", "33.3"]
        first = page.locator(".case").first
        assert first.locator("del").all_inner_texts()[:2] == ["No", " cat"]
        assert first.locator("ins").all_inner_texts()[:2] == ["Yes", " dog"]
        assert first.locator("img").evaluate("img => img.naturalWidth") == 64
        assert SCRIPT in page.locator(".case").nth(2).inner_text()
        for name, wanted in (
            ("fixed 2", ["popular-1", "random-2"]),
            ("broken 1", ["popular-3"]),
            ("wrong 2", ["random-4", "random-6"]),
            ("failed 1", ["random-6"]),
        ):
            page.get_by_role("button", name=name).click()
            assert ids(page) == wanted
        page.get_by_role("button", name="all 6").click()
        page.get_by_label("Group", exact=True).select_option("random")
        assert ids(page) == ["random-2", "random-4", "random-6"]
        page.get_by_label("Search").fill("NEEDLE thing")
        assert ids(page) == ["random-4"]
        page.wait_for_url("**NEEDLE+thing")
        page.reload()
        page.wait_for_selector(".case")
        assert (ids(page), page.get_by_label("Search").input_value()) == (
            ["random-4"],
            "NEEDLE thing",
        )
        page.goto(page.url.partition("#")[0] + "#case=popular-3")
        expect(page.locator(".case a")).to_have_text(["popular-3"])
        assert is_in_view(page.locator(".case a"))


def test_tables_and_plots_are_saved_with_text_as_text(data, tmp_path):
    runs = [saved_run(tmp_path / name, "pope", data, TRACES) for name in ("=a_1", "50% & <b>")]
    with opened(report_of(*runs)) as page:
        rows = list(csv.reader(saved(page, "Answers as CSV").splitlines()))
        assert [row[:2] for row in rows] == [["", "questions"], ["'=a_1", "6"], ["50% & <b>", "6"]]
        latex = saved(page, "Answers as LaTeX")
        assert "=a\\_1 & 6" in latex
        assert "50\\% \\& \\textless{}b\\textgreater{} & 6" in latex
        texts = list(ElementTree.fromstring(saved(page, "Overall as SVG")).itertext())
        assert texts == ["Overall", "=a_1", "50.0", "50% & <b>", "50.0"]
        page.emulate_media(media="print")
        assert page.locator("svg rect[fill]").first.is_visible()


def test_mmbench_has_one_count_of_fixed_and_broken(tmp_path):
    data, draw = shared("mmbench/llava-v1.5-13b_dev_20230712.tsv"), random.Random(0)
    labels = [row.cells["answer"] for row in read_rows(str(data), ())]
    traces = [looped(*(draw.choice([label] * 5 + ["A"]) for _ in range(3))) for label in labels]
    run = saved_run(tmp_path / "run", "mmbench", {"data": data}, traces)
    effect = json.loads((run / "summary.json").read_text())["loop_effect"]
    fixed, broken = effect["fixed"], effect["broken"]
    with opened(report_of(run)) as page:
        assert f"fixed {fixed} and broke {broken} of 1,176" in page.inner_text(".finding")
        counts = table(page, "Answers")["run"]
        assert (counts["fixed"], counts["broken"]) == (str(fixed), str(broken))
        tab_to(page, button := page.get_by_role("button", name=f"broken {broken}"))
        page.keyboard.press("Enter")
        expect(button).to_be_focused()
        tab_to(page, page.get_by_role("button", name="Show more"))
        page.keyboard.press("Enter")
        expect(page.locator(".case").nth(25)).to_be_focused()
        assert page.get_by_role("status").last.inner_text() == f"50 of {broken} cases"


def test_a_comparison_has_every_run_s_photos_and_destroys_nothing(data, tmp_path):
    short = saved_run(
        tmp_path / "short",
        "pope",
        {"data": dump(tmp_path / "one.json", json.loads(data["data"].read_text())[:1])},
        TRACES[3:4],
    )
    whole = saved_run(tmp_path / "whole", "pope", data, TRACES)
    own = Path(report_of(short).removeprefix("file://"))
    before = own.read_bytes()
    with opened(report_of(short, whole)) as page:
        assert page.locator(".case img").count() == 6
        assert "against short, whole took accuracy from 0.0 to 100.0" in page.inner_text(".finding")
        page.get_by_label("Agreement").select_option("1")
        assert ids(page) == ["popular-1"]
    (tmp_path / "0.png").unlink()
    assert report_of(short).endswith("report-without-photos.html")
    assert own.read_bytes() == before


def test_a_long_check_is_sampled_and_its_threshold_counts_every_row(tmp_path, monkeypatch):
    def row(number):
        claim = {"text": "dog", "start": 2, "end": 5, "support": number / 100}
        trace = {"initial": "A dog.", "unchecked": None, "added": [], "usage": {}, "truncated": []}
        trace["claims"] = [claim | {"supported": number >= 50}]
        return {"id": number, "answer": "", "error": None, "trace": trace}

    monkeypatch.setattr(cases, "MOST_ROWS", 50)
    monkeypatch.setattr(cases, "SAMPLED_ROWS", 12)
    write(tmp_path / "answers.jsonl", map(row, reversed(range(100))))
    summary = {"task": "check", "samples": 100, "timings": {"run_seconds": 1}}
    dump(tmp_path / "summary.json", summary | {"settings": {"mode": "check", "min_support": 0.5}})
    with opened(report_of(tmp_path)) as page:
        shown = list(map(int, ids(page)))
        assert shown == sorted(shown)
        assert f"These {len(shown)} cases are a sample" in page.inner_text("body")
        assert page.locator("mark").count() == sum(each < 50 for each in shown)
        tab_to(page, page.get_by_label("Least support", exact=True))
        for _ in range(7):
            page.keyboard.press("ArrowRight")
        assert page.inner_text(".threshold output").startswith("0.57 keeps 43 of 100 claims")
        assert page.locator("mark").count() == sum(each < 57 for each in shown)


def test_a_sweep_beside_an_older_run_that_records_no_input(data, tmp_path, caplog):
    traces = [
        {"tokens": [said, "."], "alpha": [a, 0]}
        for _ in range(6)
        for said, a in (("No", 0), ("Yes", 0.75))
    ]
    sweep = saved_run(tmp_path / "sweep", "pope", data, traces, betas=(0, 2))
    older = saved_run(tmp_path / "older", "pope", data, TRACES)
    (older / "cases.jsonl").unlink()
    summary = json.loads((older / "summary.json").read_text())
    dump(older / "summary.json", {key: value for key, value in summary.items() if key != "source"})
    report_of(older)
    assert "The report has no photos" in caplog.text
    with opened(report_of(older, sweep, "--data", data["data"])) as page:
        assert plot(page, "Overall")[2:] == ["sweep, beta=0", "0.0", "sweep, beta=2", "100.0"]
        case = page.locator(".case").nth(3)
        assert case.locator("h3").all_text_contents() == [
            "wrongolder",
            "wrongsweep, beta=0",
            "fixedsweep, beta=2",
        ]
        tab_to(page, case.locator(".tokens"))
        assert case.locator("output").inner_text() == '"Yes": 0.75'
        page.keyboard.press("ArrowRight")
        assert case.locator("output").inner_text() == '".": 0.00'
        assert case.locator("img").count() == 1


def test_the_judge_s_reason_is_shown_and_no_middle_round_is_paid_for(tmp_path):
    judged = set()

    def grader(answers):
        judged.update(answers.values())
        return {
            id: Verdict(5 * (a == "last"), (f"{SCRIPT} {a}",), False) for id, a in answers.items()
        }

    traces = [looped("first", "middle", "last", kept="other")] * 96
    run = saved_run(tmp_path / "run", "mmhal", {"data": shared("mmhal")}, traces, grader=grader)
    assert judged == {"first", "last"}
    with opened(report_of(run)) as page:
        assert page.locator(".case").first.locator("dd").last.inner_text() == f"{SCRIPT} last"
        assert table(page, "Answers")["run"]["fixed"] == "96"
        assert "Lee et al." not in page.inner_text("body")  # the judge's prompt was ours


@pytest.mark.slow
def test_all_of_pope_is_small_enough_and_stands_beside_the_paper(tmp_path):
    names = {row["image"] for row in lines_of(shared("pope/coco_pope_random.json"))}
    real = sorted(shared("coco/val2014").iterdir())
    for number, name in enumerate(names):
        (tmp_path / name).symlink_to(real[number % len(real)])
    draw, words = random.Random(0), shared("chair/synonyms.txt").read_text().split()
    traces = [
        looped("No", "Yes", kept="No", feedback=" ".join(draw.choices(words, k=100)))
        for _ in range(9000)
    ]
    run = saved_run(tmp_path / "run", "pope", {"data": shared("pope"), "images": tmp_path}, traces)
    with opened(report_of(run)) as page:
        assert "88.2" in page.locator("tr", has_text="Volcano 7B (Lee et al.").inner_text()
        assert page.get_by_role("button", name="fixed 4,500").is_visible()
        assert page.locator(".case img").count() == 25
    assert (run / "report.html").stat().st_size < 30 * 10**6


def test_many_photos_stay_within_the_size(tmp_path):
    from volcano_ray.report.photos import thumbnails

    real = sorted(map(str, shared("coco/val2014").iterdir()))[:30]
    urls = thumbnails([*real, *[str(tmp_path / "none.png")] * 8970], lambda source: source)
    assert all(urls[:30])
    assert sum(map(len, urls)) * 300 < 18 * 2**20
