"""The benchmarks do the work that they claim. Nothing here depends on how long it takes."""

import asyncio
import json
from collections import Counter

import pytest
import questions
import workloads

from tests.support.data import chat, photo
from tests.support.processes import python


def test_generated_pope_has_the_published_counts():
    asked = questions.for_photos("pope-loop", [f"{n}.jpg" for n in range(500)])
    assert (len(asked), len(set(asked))) == (9000, 5127)


def test_open_questions_have_the_stated_rounds():
    asked = questions.for_photos("open-loop", [f"{n}.jpg" for n in range(100)])
    assert Counter(each.rounds for each in asked) == {1: 60, 2: 25, 3: 15}


def test_the_stand_in_tokenizer_gives_the_real_one_s_lengths(toy, llava):
    def text_tokens(replica, text):
        prompt = asyncio.run(replica.generator.prompt(chat(photo(0), text)))
        return sum(key >= 0 for key in prompt.keys)

    prompts = workloads.StagePrompts()
    texts = {"question": questions.for_photos("pope-loop", ["a"])[0].text}
    texts |= dict.fromkeys(("best", "feedback", "one", "other"), "Yes")
    for prompt in (texts["question"], prompts.critique, prompts.revise, prompts.decide):
        text = prompt.format(**texts)
        assert text_tokens(toy, text) == pytest.approx(text_tokens(llava, text), abs=2)


@pytest.mark.parametrize(
    ("workload", "asked", "each"), [("pope-loop", 36, 75), ("snowball", 2, 32)]
)
@pytest.mark.slow
def test_every_system_does_the_same_work(toy_folder, workload, asked, each):
    options = [
        "--model",
        toy_folder,
        "--dtype",
        "float32",
        "--photos",
        2,
        "--baseline-questions",
        2,
    ]
    result = json.loads(python("benchmarks/throughput.py", workload, *options, "--json"))
    systems = {"engine": result} | result["peers"]
    assert {name: (done["questions"], done["new_tokens"]) for name, done in systems.items()} == {
        "engine": (asked, asked * each),
        "batched": (asked, asked * each),
        "one-at-a-time": (2, 2 * each),
    }
    assert all(peer["same_answers"] > 0.8 for peer in result["peers"].values())
