"""A thinking model's `<think>` part goes to the trace, and to nothing else."""

import asyncio
import shutil

import pytest
import torch

from tests.support.data import chat, photo
from tests.support.servers import serving_chat
from volcano_ray import MethodSettings, Replica
from volcano_ray.core import thinking
from volcano_ray.core.chat import Answer, Request, Sampling, Token

THOUGHT, ANSWER = "A fork? No.\nMaybe.", "A cup.\nThat is all."


@pytest.fixture(scope="module")
def thinker(family_folder, tmp_path_factory):
    """Qwen3-VL, with a template that opens the thinking as its Thinking checkpoints' does."""
    folder = shutil.copytree(family_folder("qwen3"), tmp_path_factory.mktemp("thinker") / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.content[-1].text }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n<think>\n' }}"
    )
    return Replica(folder, dtype="float32", device="cpu")


def answer(replica, most=64, **options):
    """With the model made to write THOUGHT and ANSWER. Also gives what was streamed."""
    family, heard = replica.generator.family, []
    ids = torch.tensor(family.codec.markup(f"{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>"))

    async def scripted(model, chat, sampling):
        """Writes the script."""

        def blend(logits, steps):
            return logits[0].scatter(1, ids[steps, None], 1e9)

        return Answer((await model.generate(Request((chat,), sampling, blend))).text)

    settings = MethodSettings(mode=scripted, max_new_tokens=most)
    options["on_token"] = lambda _, token: heard.append(token.text)
    return asyncio.run(replica.answer(chat(None, "What?"), settings, **options)), "".join(heard)


def test_thinking_is_in_the_trace_alone(thinker):
    found, streamed = answer(thinker, logprobs=0)
    assert (found.text, found.trace["thinking"], streamed.strip()) == (ANSWER, THOUGHT, ANSWER)
    assert "".join(token.text for token in found.completion.tokens).strip() == ANSWER


def test_a_stop_text_ends_the_answer_and_not_the_thinking(thinker):
    family = thinker.generator.family
    ids = torch.tensor(family.codec.markup(f"{THOUGHT}\n</think>\n\n{ANSWER}"))
    request = Request(
        (chat(None, "What?"),),
        Sampling(max_new_tokens=64, stop=("\n",)),
        lambda logits, steps: logits[0].scatter(1, ids[steps, None], 1e9),
    )
    done = asyncio.run(thinker.generator.generate(request))
    assert (done.thinking, done.text) == (THOUGHT, "A cup.")


def test_thinking_that_is_cut_off_is_no_answer(thinker):
    found, streamed = answer(thinker, most=3)
    assert (found.text, streamed, found.trace["truncated"]) == ("", "", ["answer"])
    assert found.trace["thinking"] == "A fork?"


def test_a_continuation_is_scored_after_empty_thinking(thinker):
    engine, asked, one = thinker.generator, chat(None, "What?"), Sampling(max_new_tokens=1)
    scored = asyncio.run(engine.generate(Request((asked,), one, continuations=("Yes",))))
    text = "<|im_start|>What?<|im_end|><|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert scored.prompt_tokens == len(engine.family.codec.markup(text))
    closed = engine.family.without_thinking(asyncio.run(engine.prompt(asked)))
    assert list(closed.keys) == engine.family.codec.markup(text)


@pytest.mark.parametrize(
    ("pieces", "kept"),
    [
        (["<", "think", ">a", "</", "think", ">Yes", "."], "Yes."),
        (["<", "b", ">", "<think>"], "<b><think>"),
        (["It", "</think>"], "It</think>"),
    ],
)
def test_a_tag_that_the_model_spells_out(pieces, kept):
    of_answer = thinking.AnswerFilter("")
    assert "".join(t.text for piece in pieces for t in of_answer(Token(0, piece))) == kept
    assert thinking.split("".join(pieces))[1] == kept


def test_an_endpoint_s_thinking_is_not_its_answer():
    with serving_chat(lambda *_: f"<think>{THOUGHT}</think> {ANSWER}") as server:
        found = Replica("m", endpoint=server.url).ask(photo(0).data, "What?", mode="direct")
    assert (found.text, found.trace["thinking"]) == (ANSWER, THOUGHT)
