"""What people's own clients send, to a served SmolVLM."""

import base64
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from playwright.sync_api import expect

from tests.support.browser import opened, tab_to
from tests.support.cluster import Head, environment
from tests.support.data import SMOLVLM, photo
from tests.support.service import image_part, messages, served

QUESTION = "Is there a dog?"
ASKED = {"model": "direct", "messages": messages(photo(1), QUESTION), "max_tokens": 12}
URL = image_part(photo(1))["image_url"]["url"]
INPUT = [
    {
        "role": "user",
        "content": [
            {"type": "input_image", "image_url": URL, "detail": "auto"},
            {"type": "input_text", "text": QUESTION},
        ],
    }
]


class Seen(pydantic.BaseModel):
    dog: bool
    count: int = pydantic.Field(ge=0, le=9)


@pytest.fixture(scope="module")
def service():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        head = Head(Path(home), environment(home), None)
        with served(head, "--model", SMOLVLM, "--threads", 1, "--replicas", 1) as running:
            yield running


def said(service, **changes):
    return service.ask(**ASKED | changes).choices[0].message.content


def test_what_changes_nothing_is_accepted(service):
    def shown(url=URL, **more):
        image = {"type": "image_url", "image_url": {"url": url, **more}}
        return [
            {"role": "user", "name": "u", "content": [image, {"type": "text", "text": QUESTION}]}
        ]

    odd = next(d for d in (photo(1).data + bytes(n) for n in range(3)) if len(d) % 3)
    changes = [
        *({"messages": shown(detail=detail)} for detail in ("low", "high", "auto")),
        {"messages": shown("data:;base64," + base64.b64encode(odd).decode().rstrip("="))},
        {"messages": shown("data:;base64," + base64.encodebytes(odd).decode())},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False},
        {"temperature": 2, "extra_body": {"do_sample": False}},
        {"temperature": 2, "extra_body": {"top_k": 1}},
        {"model": SMOLVLM},
    ]
    assert {said(service, **change) for change in changes} == {said(service)}
    assert service.ask(**ASKED | {"model": SMOLVLM}).model == "anchor"
    assert service.client.models.retrieve(SMOLVLM).id == "anchor"
    assert said(service, max_tokens=10**6, stop=".") == said(service).partition(".")[0]


def test_the_sampling_settings_reach_the_model(service, smolvlm):
    asked = messages(photo(1), "Describe the image.")
    settings = {"frequency_penalty": 2, "presence_penalty": 1, "repetition_penalty": 1.5}
    alone = smolvlm.ask(
        photo(1), "Describe the image.", mode="direct", max_new_tokens=12, **settings
    )
    assert said(service, messages=asked, extra_body=settings) == alone.text
    assert said(service, messages=asked) != alone.text


def test_several_choices_whole_and_streamed(service):
    asked = ASKED | {"n": 3, "temperature": 2, "seed": 1}
    reply = service.ask(**asked)
    ChatCompletion.model_validate(reply.model_dump())
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len(set(texts)) > 1
    assert reply.usage.completion_tokens == sum(
        c.trace["usage"]["new_tokens"] for c in reply.choices
    )
    streamed = ["", "", ""]
    for chunk in service.ask(stream=True, **asked):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


@pytest.mark.parametrize("most", [7, 8, 30])  # the first two end within a character
def test_the_tokens_bytes_are_the_content_s(service, most):
    schema = {"name": "a", "schema": {"const": "😀这里有狗"}}
    asked = ASKED | {"logprobs": True, "max_tokens": most}
    asked["response_format"] = {"type": "json_schema", "json_schema": schema}
    choice = service.ask(**asked).choices[0]
    assert "😀" in choice.message.content
    assert (
        bytes(b for t in choice.logprobs.content for b in t.bytes)
        == choice.message.content.encode()
    )
    chunks = [chunk.choices[0].logprobs for chunk in service.ask(stream=True, **asked)]
    assert [token for each in chunks if each for token in each.content] == choice.logprobs.content


@pytest.mark.parametrize("mode", ["direct", "verify"])
def test_parse(service, mode):
    asked = ASKED | {"model": mode, "max_tokens": 24}
    message = (
        service.client.chat.completions.parse(response_format=Seen, **asked).choices[0].message
    )
    assert isinstance(message.parsed, Seen)
    assert said(
        service, messages=[*ASKED["messages"], message, {"role": "user", "content": "Why?"}]
    )
    response = service.client.responses.parse(
        model=mode, input=INPUT, text_format=Seen, max_output_tokens=24
    )
    assert response.output_parsed == message.parsed


def test_json_mode_and_a_bad_schema(service):
    assert isinstance(
        json.loads(said(service, max_tokens=200, response_format={"type": "json_object"})), dict
    )
    wrong = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "dog"}}}
    with pytest.raises(openai.BadRequestError) as refusal:
        said(service, response_format=wrong)
    assert refusal.value.param == "response_format"


def test_responses_whole_and_streamed(service):
    asked = {"model": "direct", "input": INPUT, "max_output_tokens": 12}
    raw = service.client.responses.with_raw_response.create(**asked)
    response = Response.model_validate_json(raw.http_response.content)
    assert response.output_text == said(service)
    assert response.usage.total_tokens == service.ask(**ASKED).usage.total_tokens
    with service.client.responses.with_streaming_response.create(stream=True, **asked) as stream:
        lines = [line[6:] for line in stream.iter_lines() if line.startswith("data: ")]
    events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type.endswith(".delta")) == response.output_text
    with service.client.responses.stream(**asked | {"max_output_tokens": 99}) as stream:
        assert stream.get_final_response().output_text.startswith(response.output_text)
    later = [*INPUT, *response.output, {"role": "user", "content": "Describe it."}]
    cut = service.client.responses.create(
        model="anchor", input=later, instructions="Be brief.", max_output_tokens=2
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert service.client.responses.create(
        model="direct", input="Hi", max_output_tokens=3
    ).output_text
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        service.client.responses.create(previous_response_id=response.id, **asked)


OTHER_CLIENTS = """
import json, sys
import litellm, pydantic
from langchain_openai import ChatOpenAI

url, messages = sys.argv[1], json.loads(sys.argv[2])
class Seen(pydantic.BaseModel):
    dog: bool

texts, objects = [], []
for uses_responses in (False, True):
    place = {"base_url": url, "api_key": "none", "use_responses_api": uses_responses}
    chat = ChatOpenAI(model="direct", max_tokens=40, **place)
    texts += (reply := chat.invoke(messages)).text, "".join(c.text for c in chat.stream(messages))
    objects.append(chat.with_structured_output(Seen).invoke(messages))
    chat.invoke([*messages, reply, ("user", "Why?")])
asked = {"model": "openai/direct", "api_base": url, "api_key": "none", "max_tokens": 40}
message = litellm.completion(messages=messages, **asked).choices[0].message
chunks = litellm.completion(messages=messages, stream=True, **asked)
texts += message.content, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
litellm.completion(messages=[*messages, message, {"role": "user", "content": "Why?"}], **asked)
shaped = litellm.completion(messages=messages, response_format=Seen, **asked)
objects.append(Seen.model_validate_json(shaped.choices[0].message.content))
print(json.dumps([texts, [each.dog for each in objects]]))
"""


@pytest.mark.slow
def test_langchain_and_litellm(service, tmp_path):
    """They are installed apart, so that their many dependencies change none of ours."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    subprocess.run(
        [tmp_path / "bin/pip", "install", "-q", "langchain-openai", "litellm"], check=True
    )
    arguments = service.options["base_url"], json.dumps(ASKED["messages"])
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    done = subprocess.run(
        [tmp_path / "bin/python", "-c", OTHER_CLIENTS, *arguments],
        env=offline,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    texts, objects = json.loads(done.stdout.splitlines()[-1])
    assert texts == [said(service, max_tokens=40)] * 6
    assert objects in ([True] * 3, [False] * 3)


@pytest.mark.slow
def test_the_page_s_examples_by_keyboard_alone(service):
    with opened(service.url) as page:

        def played(name):
            for target in ("New conversation", name):
                tab_to(page, page.get_by_role("button", name=target))
                page.keyboard.press("Enter")
            expect(page.get_by_role("button", name="Stop")).to_be_disabled(timeout=180_000)
            return page.locator(".turn").last

        assert played("Catch a false claim").locator("mark").all_inner_texts() == ["laptop"]
        direct, anchor = played("Undo a snowball").locator(".final").all_inner_texts()
        assert (direct[:3], anchor[:2]) == ("Yes", "No")
        assert played("Let it check itself").locator("mark").count() > 0
