"""The memory task, and the modes on it with real weights."""

import asyncio
from collections import Counter

import pytest

from tests.support.data import shared
from volcano_ray import MethodSettings
from volcano_ray.eval.scoring.statistics import measure
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks.memory import SETTINGS, Memory
from volcano_ray.eval.tasks.memory.wordings import HELD_OUT, TUNING


def task(**sources):
    data, images = str(shared("pope/with_images")), str(shared("coco/val2014"))
    return Memory(Sources(data=data, images=images, **sources))


def scores(samples, answers):
    return measure(Memory.metrics, (u.counts for u in task().units(samples, answers, {})))


def texts(value):
    return {value} if isinstance(value, str) else {t for each in value for t in texts(each)}


def test_no_held_out_wording_was_tuned_on():
    assert not texts(TUNING) & texts(HELD_OUT)


@pytest.mark.parametrize("wordings", ["tuning", "held-out"])
def test_each_distinct_question_gives_seven_conversations(wordings):
    samples = task(wordings=wordings).read(with_images=True).samples
    assert Counter(each.columns["setting"] for each in samples) == dict.fromkeys(SETTINGS, 121)
    assert {len(each.messages) // 2 for each in samples} == set(range(7))
    assert samples == task(wordings=wordings).read(with_images=True).samples
    for at in range(0, len(samples), len(SETTINGS)):
        clean, false, true, _, *facts, _ = samples[at : at + len(SETTINGS)]
        (differing,) = (a for a, b in zip(false.messages, true.messages, strict=True) if a != b)
        assert differing.role == "assistant"
        assert false.messages[-1].text == clean.messages[-1].text
        for sample, teller in zip(facts, ("user", "assistant"), strict=True):
            assert [m.role for m in sample.messages if sample.columns["label"] in m.text] == [
                teller
            ]


def test_a_fact_counts_as_a_whole_word_and_no_answer_as_wrong():
    samples = task(limit=1).read(with_images=False).samples
    right = {each.id: f"{each.columns['label'].capitalize()}." for each in samples}
    assert scores(samples, right) == dict.fromkeys(("accuracy", *SETTINGS), 1)
    spoilt = {samples[1].id: None, samples[4].id: f"x{samples[4].columns['label']}"}
    found = scores(samples, right | spoilt)
    assert [found[name] for name in SETTINGS] == [1, 0, 1, 1, 0, 1, 1]


@pytest.mark.slow
def test_anchor_undoes_a_false_history_and_keeps_the_facts_that_rvd_forgets(smolvlm):
    questions = task(wordings="tuning", limit=40).read(with_images=True)
    kept = ("false_history", "user_fact", "model_fact")
    asked = [
        s.with_images(questions.locate) for s in questions.samples if s.columns["setting"] in kept
    ]

    def run(mode):
        settings = MethodSettings(mode=mode, max_new_tokens=8)
        outcomes = asyncio.run(smolvlm.answer_samples(asked, settings))
        return scores(asked, {s.id: o.answer for s, o in zip(asked, outcomes, strict=True)})

    direct, rvd, default = map(run, ("direct", "rvd", None))
    assert default["false_history"] >= direct["false_history"] + 0.1
    for name in kept[1:]:
        assert default[name] >= direct[name] - 0.06
        assert default[name] >= rvd[name] + 0.25
