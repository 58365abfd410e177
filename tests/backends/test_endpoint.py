import asyncio
import base64
import json
import math
import threading
import time
import traceback
from dataclasses import replace

import pytest

from tests.support.data import chat, photo
from tests.support.engines import complete, fixed
from tests.support.servers import serving_chat
from volcano_ray import Image, InputError, MethodSettings, ModelSettings, Replica, VolcanoError
from volcano_ray.backends.endpoint import Endpoint
from volcano_ray.core.errors import NoScores, SampleError
from volcano_ray.core.images import decode

KEY = "sk-test-0123456789"
ASKED = fixed(5, chat(None, "Hi"))


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("ENDPOINT_API_KEY", KEY)


def remote(server, **settings):
    return Endpoint(ModelSettings(model="m", endpoint=server.url, **settings), timeout=1, retries=2)


def test_the_loop_runs_on_an_endpoint():
    with serving_chat(lambda _, n: ["No", "Look again.", "Yes", "Yes"][n - 1]) as server:
        replica = Replica("m", endpoint=server.url)
        settings = {"max_rounds": 1, "decide": "random-order", "system": "Be brief."}
        answer = replica.ask(photo(0), "A dog?", mode="volcano", **settings)
    assert (answer.text, answer.trace["initial"]) == ("Yes", "No")
    assert answer.trace["usage"] == {"calls": 4, "prompt_tokens": 28, "new_tokens": 8}
    assert server.keys == {f"Bearer {KEY}"}
    system, user = server.requests[2]["messages"]
    image, text = user["content"]
    assert system == {"role": "system", "content": "Be brief."}
    assert text["text"].endswith("Initial answer: No\nFeedback: Look again.")
    sent = Image(base64.b64decode(image["image_url"]["url"].partition(",")[2]))
    assert decode(sent).tobytes() == decode(photo(0)).tobytes()


FAULTS = {
    "429": (lambda: (429, "{}"), "failed.*429"),
    "500": (
        lambda: (500, json.dumps({"error": {"message": f"bad {KEY}"}})),
        r"failed.*bad \[key\]",
    ),
    "time-out": (lambda: time.sleep(1.5) or "late", "timed out"),
    "empty text": (lambda: " ", "empty reply"),
    "null text": (lambda: None, "empty reply"),
    "no choices": (lambda: (200, '{"choices": []}'), "empty reply"),
    "empty body": (lambda: (200, ""), "empty reply"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_fails_its_row(fault):
    misbehave, cause = FAULTS[fault]
    with serving_chat(lambda _, number: "Yes" if number == 2 else misbehave()) as server:
        model = remote(server)
        assert complete(model, ASKED)[0].text == "Yes"
        with pytest.raises(SampleError, match=cause) as caught:
            complete(model, ASKED)
    assert len(server.requests) == 2 + 3
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_refused_key_stops_everything_at_once():
    with serving_chat(lambda *_: (401, json.dumps({"error": {"message": KEY}}))) as server:
        with pytest.raises(InputError, match=r"refused the key in ENDPOINT_API_KEY \(401\)"):
            complete(remote(server, concurrency=1), *[ASKED] * 20)
        assert len(server.requests) == 1


def test_a_server_that_is_down_stops_the_run():
    with serving_chat(lambda *_: "Yes") as server:
        model = remote(server)
    with pytest.raises(VolcanoError, match="cannot connect"):
        complete(model, ASKED)


def test_concurrency_is_reached_and_bounded():
    barrier, inside, peaks = threading.Barrier(3, timeout=5), [], []

    def respond(*_):
        inside.append(1)
        barrier.wait()
        peaks.append(len(inside))
        barrier.wait()
        inside.pop()
        return "Yes"

    with serving_chat(respond) as server:
        complete(remote(server, concurrency=3), *[ASKED] * 12)
    assert peaks == [3] * 12


def test_a_model_that_wants_the_newer_length_parameter():
    refusal = {"error": {"param": "max_tokens", "message": "Use 'max_completion_tokens' instead."}}
    with serving_chat(
        lambda body, _: (400, json.dumps(refusal)) if "max_tokens" in body else "Yes"
    ) as server:
        assert complete(remote(server), ASKED)[0].text == "Yes"
    assert server.requests[-1]["max_completion_tokens"] == 5


def test_a_reasoning_model_that_takes_no_temperature():
    refusal = {"error": {"param": "temperature", "code": "unsupported_value", "message": "No."}}
    with serving_chat(
        lambda body, _: (400, json.dumps(refusal)) if "temperature" in body else "Yes"
    ) as server:
        done = complete(remote(server, concurrency=1), ASKED, ASKED)
    assert ([each.text for each in done], len(server.requests)) == (["Yes", "Yes"], 3)


def test_a_model_that_thinks_up_to_its_cap_is_paid_once():
    reply = {"choices": [{"finish_reason": "length", "message": {"content": ""}}]}
    with serving_chat(lambda *_: (200, json.dumps(reply))) as server:
        with pytest.raises(SampleError, match="all 5 tokens before it answered"):
            complete(remote(server), ASKED)
        assert len(server.requests) == 1


@pytest.mark.parametrize("mode", ["rvd", "anchor", "volcano+rvd", "volcano+anchor", "vcd"])
def test_modes_that_need_logits_refuse(mode):
    with serving_chat(lambda *_: "Yes") as server, pytest.raises(InputError, match="blends logits"):
        asyncio.run(
            Replica("m", endpoint=server.url).answer(chat(None, "Hi"), MethodSettings(mode=mode))
        )


@pytest.mark.parametrize("url", ["http://me:secret@localhost/v1", "http://localhost/v1?key=secret"])
def test_a_secret_in_the_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="ENDPOINT_API_KEY") as caught:
        ModelSettings(model="m", endpoint=url)
    assert "secret" not in str(caught.value)


def with_logprobs(*steps):
    """Each step maps its tokens to their chances, and the first is the one that was taken."""

    def entry(token, chance):
        return {"token": token, "logprob": math.log(chance), "bytes": None}

    tops = [[entry(*each) for each in step.items()] for step in steps]
    choice = {"message": {"content": "".join(top[0]["token"] for top in tops)}}
    choice["logprobs"] = {"content": [top[0] | {"top_logprobs": top} for top in tops]}
    return 200, json.dumps({"choices": [choice]})


def test_an_endpoint_scores_what_it_shows_along_its_reply():
    reply = with_logprobs(
        {"Answer": 0.5, "B": 0.25, " B": 0.125}, {":": 0.8}, {" A": 0.5, " B": 0.25}, {"\n": 0.9}
    )
    asked = replace(ASKED, continuations=("A", "B", "Answer: A", "Answer: B"))
    with serving_chat(lambda *_: reply) as server:
        (done,) = complete(remote(server), asked)
    assert list(map(math.exp, done.scores)) == pytest.approx([0, 0.375, 0.2, 0.1])
    assert server.requests[0]["logprobs"]
    wordy = with_logprobs({"Option": 0.99, "A": 0.002}, {" B": 0.99})
    with serving_chat(lambda *_: wordy) as server, pytest.raises(NoScores):
        complete(remote(server), asked)


@pytest.mark.parametrize("status", [None, 400, 403])
def test_decide_asks_both_orders_of_an_endpoint_that_gives_no_logprobs(status):
    def respond(body, _):
        text = body["messages"][0]["content"]
        if status and "logprobs" in body:
            return status, json.dumps({"error": {"message": "logprobs are not supported"}})
        if "\nA. " in text:
            return "A" if "\nA. Yes" in text else "B"
        return "Yes" if text.startswith("Adjust") else "No"

    with serving_chat(respond) as server:
        replica = Replica("m", endpoint=server.url)
        for question in ("A dog?", "A cat?"):
            answer = replica.ask(None, question, mode="volcano", max_rounds=1)
            assert answer.text == "Yes"
            assert [vote["reply"] for vote in answer.trace["rounds"][0]["votes"]] == ["A", "B"]
    scored = [str(body["messages"]) for body in server.requests if "logprobs" in body]
    assert scored
    assert not any("A cat?" in each for each in scored)
