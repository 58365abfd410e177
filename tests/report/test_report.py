"""The report, in a browser."""

import json
import random

import pytest

from tests.support.browser import opened
from tests.support.cluster import lines_of
from tests.support.data import photo, shared
from tests.support.runs import looped, saved_run
from tests.support.scoring import command, dump
from volcano_ray.eval.scoring.task import Verdict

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
    return [text for text in card.locator(".plot > span").all_inner_texts() if text]


def ids(page):
    return [text.split()[0] for text in page.locator(".case > div > p.faint").all_inner_texts()]


def report_of(*runs):
    return f"file://{command('report', *runs)['report']}"


def test_scores_plots_and_filters(data, tmp_path):
    with opened(report_of(saved_run(tmp_path / "run", "pope", data, TRACES))) as page:
        rows = [
            row.split()[:3] for row in page.locator("table").first.locator("tr").all_inner_texts()
        ]
        assert rows[1:3] == [["initial", "answers", "33.3"], ["final", "answers", "50.0"]]
        assert "Lee et al." not in page.inner_text("body")
        assert plot(page, "Fixed and broken") == [
            "round 1",
            "1",
            "1",
            "round 2",
            "1",
            "0",
            "round 3",
            "0",
            "0",
        ]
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
            ("still wrong 1", ["random-4"]),
            ("failed 1", ["random-6"]),
        ):
            page.get_by_role("button", name=name).click()
            assert ids(page) == wanted
        page.get_by_role("button", name="all 6").click()
        page.get_by_label("Group").select_option("random")
        assert ids(page) == ["random-2", "random-4", "random-6"]
        page.get_by_label("Search").fill("NEEDLE")
        assert ids(page) == ["random-4"]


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
        assert plot(page, "Sweep of beta") == ["beta=0", "0.0", "beta=2", "100.0"]
        case = page.locator(".case").nth(3)
        assert case.locator("h3").all_text_contents() == [
            "still wrongolder",
            "still wrongsweep, beta=0",
            "fixedsweep, beta=2",
        ]
        assert case.locator(".token").first.get_attribute("title") == "alpha 0.75"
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
        assert plot(page, "Fixed and broken")[3:5] == ["round 2", "96"]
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
