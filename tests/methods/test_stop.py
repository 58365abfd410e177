"""`stop` cuts an answer, and never changes which answer it is."""

import asyncio

import pytest

from tests.support.data import chat, photo
from tests.support.engines import to_rounding
from tests.support.modes import MODES
from tests.support.servers import serving_chat
from volcano_ray import MethodSettings, Replica
from volcano_ray.methods import load_mode
from volcano_ray.serve.replies import Replies

ASKED = chat(photo(1), "Describe the image.", "There is a dog.", "Is there a dog?")


def answer(replica, mode, **options):
    settings = MethodSettings(mode=mode, max_new_tokens=12, decide="none", max_rounds=2)
    return asyncio.run(replica.answer(ASKED, settings, **options))


@pytest.mark.parametrize("mode", MODES)
def test_it_is_the_whole_answer_cut_whether_streamed_or_not(hostile, mode):
    whole, heard = answer(hostile, mode), []
    stop = ["never", "</script> <scr"]  # from within one token to within the next
    cut = answer(hostile, mode, stop=stop, logprobs=0, on_token=lambda *each: heard.append(each))
    assert cut.text == whole.text.partition(stop[1])[0] != whole.text
    assert cut.trace.get("rounds") == to_rounding(whole.trace.get("rounds"))
    assert cut.trace.get("initial") == whole.trace.get("initial")
    if "initial" not in whole.trace:
        assert cut.trace["usage"]["new_tokens"] == cut.completion.new_tokens

    family = hostile.generator.family
    replies = Replies(0, load_mode(mode), stop, family.codec.piece)
    choice = Replies(0, load_mode(mode), stop, family.codec.piece).whole(cut)
    parts = [part for stage, token in heard for part in replies.on_the_way(stage, [token])]
    chunks = [part["choices"][0] for part in parts + replies.ending(cut)]
    assert "".join(each["delta"].get("content", "") for each in chunks) == cut.text
    assert chunks[-1]["finish_reason"] == choice["finish_reason"] == "stop"
    streamed = [
        token for each in chunks if each["logprobs"] for token in each["logprobs"]["content"]
    ]
    assert streamed == choice["logprobs"]["content"]
    assert "".join(each["token"] for each in streamed) == cut.text


def test_a_stop_that_never_comes_changes_nothing(hostile):
    unstopped = answer(hostile, "volcano", stop=["never"])
    assert (unstopped, unstopped.completion.finish) == (answer(hostile, "volcano"), "length")


@pytest.mark.parametrize("mode", ["direct", "volcano"])
def test_it_cuts_an_endpoint_s_answer(mode):
    with serving_chat(lambda *_: "Yes. It is brown.") as server:
        assert answer(Replica("m", endpoint=server.url), mode, stop=["."]).text == "Yes"
