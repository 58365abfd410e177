import asyncio
import json
import math
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.data import chat, photo
from volcano_ray import InputError, MethodSettings
from volcano_ray.core.chat import Completion
from volcano_ray.core.extraction import read_letter
from volcano_ray.methods import running
from volcano_ray.methods.anchor import without_claims
from volcano_ray.methods.rvd import jensen_shannon
from volcano_ray.methods.vcd import DiffusionNoise
from volcano_ray.methods.volcano.decide import choose
from volcano_ray.methods.volcano.prompts import StagePrompts

IMAGE = photo(0)


class Scripted:
    """Answers v0, revises vN to vN+1, and decides by `judge(option A, option B)`."""

    def __init__(self, judge=None, revise=None):
        self.judge = judge or (lambda a, b: "A" if a > b else "B")
        self.revise = revise or (lambda count: f"v{count}")
        self.requests = []

    async def generate(self, request):
        self.requests.append(request)
        count = sum(each.stage == request.stage for each in self.requests)
        text = {"answer": "v0", "critique": f"f{count}", "revise": self.revise(count)}.get(
            request.stage
        )
        if text is None:
            text = self.judge(*(line[3:] for line in request.contexts[0].question.split("\n")[1:3]))
        return Completion(text, "stop", 1, 1)

    def run(self, asked=None, mode="volcano", **settings):
        asked = asked or chat(IMAGE, "Q?")
        method = MethodSettings(mode=mode, **{"decide": "random-order"} | settings)
        return asyncio.run(running.answer(self, asked, method))


def test_the_stages_get_the_checkpoints_exact_inputs():
    model, question = (
        Scripted(),
        "Is {it} a dog?\nAnswer the question using a single word or phrase.",
    )
    model.run(chat(IMAGE, question), max_rounds=1, decide="both-orders")
    letter = "Answer with the option's letter from the given choices directly."
    assert [request.contexts for request in model.requests] == [
        (chat(IMAGE, text),)
        for text in (
            question,
            "Generate the feedback given initial answer referring to question and image.\n"
            f"Question: {question}\nInitial answer: v0",
            "Adjust the initial response considering the feedback and image.\n"
            f"Question: {question}\nInitial answer: v0\nFeedback: f1",
            f"Is {{it}} a dog?\nA. v1\nB. v0\n{letter}",
            f"Is {{it}} a dog?\nA. v0\nB. v1\n{letter}",
        )
    ]


def prefers(text):
    return lambda a, b: "A" if a == text else "B"


@pytest.mark.parametrize(
    ("model", "settings", "answer", "decisions", "stop", "calls"),
    [
        ({}, {}, "v3", ["accepted"] * 3, "max_rounds", 10),
        ({}, {"max_rounds": 2}, "v2", ["accepted"] * 2, "max_rounds", 7),
        ({}, {"max_rounds": 0}, "v0", [], "max_rounds", 1),
        ({"judge": prefers("v0")}, {}, "v0", ["kept"], "kept", 4),
        ({"judge": prefers("v1")}, {}, "v1", ["accepted", "kept"], "kept", 7),
        ({"judge": prefers("v0")}, {"decide": "none"}, "v1", ["accepted"], "max_rounds", 3),
        ({"judge": lambda a, b: "Hmm"}, {}, "v0", ["unreadable"], "unreadable", 4),
        ({"judge": lambda a, b: "A"}, {"decide": "both-orders"}, "v0", ["kept"], "kept", 5),
        ({}, {"decide": "both-orders"}, "v3", ["accepted"] * 3, "max_rounds", 13),
        ({"revise": lambda _: "v0"}, {}, "v0", ["unchanged"], "unchanged", 3),
        ({"revise": lambda _: ""}, {"decide": "none"}, "v0", ["empty"], "empty", 3),
    ],
)
def test_the_loop(model, settings, answer, decisions, stop, calls):
    model = Scripted(**model)
    got = model.run(**settings)
    assert (got.text, got.trace["initial"], got.trace["stop"]) == (answer, "v0", stop)
    assert [each["decision"] for each in got.trace["rounds"]] == decisions
    assert [each["feedback"] for each in got.trace["rounds"]] == [
        f"f{n + 1}" for n in range(len(decisions))
    ]
    assert len(model.requests) == calls


class Scoring(Scripted):
    """Its log-odds for A are `bias`, and `lead` more or less as the revision is A or B."""

    def __init__(self, lead, bias, revision="v1"):
        super().__init__()
        self.lead, self.bias, self.as_a = lead, bias, f"A. {revision}"

    async def generate(self, request):
        if not request.continuations:
            return await super().generate(request)
        for_a = self.bias + self.lead * (1 if self.as_a in request.contexts[0].question else -1)
        by_letter = {"A": min(for_a, 0) - 2, "B": min(-for_a, 0) - 2}
        return Completion(
            "", "stop", 1, 0, scores=[by_letter[c[-1]] for c in request.continuations]
        )


@pytest.mark.parametrize("bias", [0, 6, -6])
@pytest.mark.parametrize(("lead", "answer"), [(3, "v1"), (0.1, "v0"), (-3, "v0")])
def test_a_scored_revision_must_win_clearly_whichever_letter_the_model_likes(lead, bias, answer):
    got = Scoring(lead, bias).run(decide="scored", max_rounds=1)
    assert got.text == answer
    assert [(v["revision_is"], v["log_odds"]) for v in got.trace["rounds"][0]["votes"]] == [
        ("A", pytest.approx(lead + bias)),
        ("B", pytest.approx(lead - bias)),
    ]


@pytest.mark.parametrize(("lead", "bias", "answer"), [(math.inf, 0, "v1"), (0, math.inf, "v0")])
def test_where_one_letter_has_no_score_the_revision_must_win_both_orders(lead, bias, answer):
    got = Scoring(lead, bias).run(decide="scored", max_rounds=1)
    assert got.text == answer
    assert "Infinity" not in json.dumps(got.trace)


@pytest.mark.parametrize(("revision", "decision"), [("Luggage.", "kept"), ("No.", "accepted")])
def test_a_scored_revision_of_a_yes_must_be_a_yes_or_no(revision, decision):
    model = Scoring(3, 0, revision)
    asked = chat(IMAGE, "Is there a dog?"), MethodSettings().sampling
    assert asyncio.run(choose(model, *asked, "Yes.", revision))[0] == decision


def test_the_order_of_options_is_random_and_repeatable():
    def orders(seed=0, image=IMAGE):
        traces = (Scripted().run(chat(image, f"Q{n}?"), seed=seed).trace for n in range(40))
        return ["".join(r["votes"][0]["revision_is"] for r in trace["rounds"]) for trace in traces]

    assert orders() == orders()
    assert orders(seed=1) != orders() != orders(image=photo(1))
    assert 40 < Counter("".join(orders()))["A"] < 80
    assert len(set(orders())) > 4


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        *[(reply, "A") for reply in ("A", "a.", "(A)", "A is better", "A. Yes", "Yes", "yes.")],
        *[(reply, "A") for reply in ("A is better than B", "The answer is A, not B.", "Option A")],
        *[
            (reply, "B")
            for reply in ("Answer: B", "**B**", "B. No", "No", "Answer: No.", "I pick B")
        ],
        *[(reply, None) for reply in ("", "A dog is there", "A or B", "Both", "B is wrong", "C")],
    ],
)
def test_reading_a_decision(reply, choice):
    assert read_letter(reply, {"A": "Yes.", "B": "No"}) == choice


def test_a_reply_that_fits_both_candidates_picks_neither():
    assert read_letter("Yes", {"A": "Yes.", "B": "yes"}) is None
    assert read_letter("A cat.", {"A": "A dog.", "B": "A cat."}) == "B"


def test_which_contexts_each_mode_runs():
    full, alone = chat(IMAGE, "Hi", "A cow.", "Q?"), chat(IMAGE, "Q?")

    def contexts(asked, mode, **settings):
        model = Scripted()
        model.run(asked, mode, **settings)
        return [request.contexts for request in model.requests]

    assert contexts(full, "rvd") == [(full, alone, chat(None, "Q?"))]
    assert contexts(full, "rvd", alpha=0.5) == [(full, alone)]
    assert contexts(alone, "rvd") == [(alone,)]
    assert all(each.turns[:2] == full.turns[:2] for (each,) in contexts(full, "volcano"))
    first, *later = contexts(full, "volcano+rvd")
    assert len(first) == 3
    residual = chat(IMAGE, "Hi", "OK.", "Q?")
    assert [each.asking("Q?") for (each,) in later] == [residual] * 9
    assert contexts(alone, "anchor") == [(alone,)]
    assert contexts(text := chat(None, "Hi", "A cow.", "Q?"), "anchor") == [(text,)]
    three = full, residual, chat(None, "Hi", "OK.", "Q?")
    assert contexts(full, "anchor") == [three]
    stages = contexts(full, "volcano+anchor")
    assert [tuple(each.asking("Q?") for each in stage) for stage in stages] == [three] * 10


@pytest.mark.parametrize(
    ("question", "first", "last"),
    [
        ("Is there one?", "OK.", "A dog."),
        ("Is that in the photo?", "OK.", "A dog."),
        ("What colour is it?", "OK.", "A dog."),
        ("Did you mention a cow?", "A cow.", "A dog."),
        ("What colour should the frame be?", "A cow.", "A dog."),
        ("Would you say there is a dog?", "OK.", "OK."),
        ("Is there a phone?", "OK.", "OK."),
        ("Is there a dog in that photo? Answer in one word.", "OK.", "OK."),
        ("Is the man that is sitting wearing a hat?", "OK.", "OK."),
    ],
)
def test_the_residual_keeps_the_answers_that_the_question_needs(question, first, last):
    asked = chat(IMAGE, "Hi", "A cow.", "And?", "A dog.", question)
    assert without_claims(asked) == chat(IMAGE, "Hi", first, "And?", last, question)


def test_the_divergence_is_in_nats_and_by_row():
    one = torch.tensor([[0.0, -1e4], [1.0, 2.0]])
    other = torch.tensor([[-1e4, 0.0], [1.0, 2.0]])
    assert jensen_shannon(one, other).tolist() == pytest.approx([math.log(2), 0], abs=1e-6)


def test_vcd_is_the_naive_two_passes(llava, llava_oracle):
    asked, ids = chat(photo(3), "What is it?"), []
    settings = MethodSettings(mode="vcd", max_new_tokens=12)
    asyncio.run(llava.answer(asked, settings, on_token=lambda _, token: ids.append(token.id)))
    prompt, clean = llava_oracle.inputs(asked)
    noise = np.random.default_rng((0, int(asked.images[0].digest[:16], 16)))
    kept = (1 - (torch.linspace(-6, 6, 1000).sigmoid() * (5e-3 - 1e-5) + 1e-5)).cumprod(0)[500]
    noisy = kept.sqrt() * clean + (1 - kept).sqrt() * torch.from_numpy(
        noise.standard_normal(clean.shape, np.float32)
    )
    with torch.inference_mode():
        seen, blurred = (
            llava_oracle.model(torch.tensor([prompt + ids[:-1]]), pixels).logits[
                0, -len(ids) :, :32000
            ]
            for pixels in (clean, noisy)
        )
    plausible = seen.softmax(1) >= 0.1 * seen.softmax(1).amax(1, keepdim=True)
    assert ids == (2 * seen - blurred).masked_fill(~plausible, -math.inf).argmax(1).tolist()
    assert ids != seen.argmax(1).tolist()


def test_more_noise_steps_keep_less_of_the_image():
    pixels = np.ones((1, 3, 64, 64), np.float32)
    means = [DiffusionNoise(step, (0, 0))(pixels).mean() for step in (0, 500, 999)]
    assert means == pytest.approx([1, 0.86, 0.285], abs=0.03)


def test_other_stage_prompts(tmp_path):
    path = tmp_path / "prompts.json"
    path.write_text('{"critique": "Check {best}"}', encoding="utf-8-sig")
    model = Scripted()
    model.run(prompts=StagePrompts.read(path))
    assert model.requests[1].contexts[0].question == "Check v0"
    for text, cause in (
        ('{"revise": "{best.upper}"}', "holds {best.upper}"),
        ('{"x": ""}', "keys from"),
        ("{", "cannot read"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            StagePrompts.read(path)


@pytest.mark.parametrize(
    "setting",
    [{"beta": -1}, {"alpha": 2}, {"temperature": math.nan}, {"mode": "x"}, {"max_new_tokens": 0}],
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(
        InputError,
        match="no method" if "mode" in setting else "--" + next(iter(setting)).replace("_", "-"),
    ):
        MethodSettings(**setting)
