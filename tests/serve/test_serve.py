"""`serve` on its private Ray, through the openai client and a browser."""

import asyncio
import http.client
import json
import stat
import tempfile
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import openai
import PIL.Image
import psutil
import pytest
from playwright.sync_api import expect

from tests.batch.test_batch import write_questions
from tests.support import chat_page
from tests.support.browser import SCREENS, opened
from tests.support.cluster import Head, answers_in, environment, processes_named, wait_until
from tests.support.data import chat, encoded, photo
from tests.support.engines import to_rounding
from tests.support.modes import MODES
from tests.support.servers import Handler, serving
from tests.support.service import image_part, messages, served
from volcano_ray import Image, MethodSettings
from volcano_ray.methods import CHECK

TEXTS = ("Describe the image.", "There is a dog.", "Is there a dog?")
ASKED = {"messages": messages(photo(1), *TEXTS), "max_tokens": 12}


@pytest.fixture(scope="module")
def photos():
    class Photos(Handler):
        def do_GET(self):
            self.server.paths.append(self.path)
            if self.path.startswith("/to/"):
                return self.reply(302, headers={"Location": self.path[4:]})
            return self.reply(200, photo(1).data)

    with serving(Photos, paths=[]) as allowed, serving(Photos, paths=[]) as other:
        yield allowed, other


@pytest.fixture(scope="module")
def alone():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        yield Head(Path(home), environment(home), None)


@pytest.fixture(scope="module")
def service(alone, hostile_folder, photos):
    allowed = f"127.0.0.1:{photos[0].server_port}"
    with served(
        alone,
        "--model",
        hostile_folder,
        "--threads",
        1,
        "--replicas",
        1,
        "--allow-image-host",
        allowed,
    ) as running:
        yield running
    assert not list(alone.home.glob("volcano-ray/pools/*"))


def expected(replica, mode, **settings):
    method = MethodSettings(mode=mode, **{"max_new_tokens": 12} | settings)
    return asyncio.run(replica.answer(chat(photo(1), *TEXTS), method))


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def raw(service, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=30)
    connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
    reply = connection.getresponse()
    return reply.status, json.loads(reply.read())


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_replica_s_answer_whole_and_streamed(service, hostile, mode):
    answer, reply = expected(hostile, mode), service.ask(model=mode, **ASKED)
    trace = to_rounding(answer.trace)
    assert (reply.choices[0].message.content, reply.trace) == (answer.text, trace)
    assert (reply.model, reply.choices[0].finish_reason) == (mode, "length")
    assert reply.usage.completion_tokens == answer.trace["usage"]["new_tokens"]
    chunks = list(
        service.ask(model=mode, stream=True, stream_options={"include_usage": True}, **ASKED)
    )
    assert (text_of(chunks), chunks[-2].trace, chunks[-1].usage) == (
        answer.text,
        trace,
        reply.usage,
    )
    assert [c.choices[0].finish_reason for c in chunks[:-1]] == [None] * (len(chunks) - 2) + [
        "length"
    ]
    assert chunks[0].choices[0].delta.role == "assistant"


def test_the_loop_s_stages_arrive_as_progress_and_not_as_content(service, hostile):
    rule = {"decide": "none", "max_rounds": 2}
    answer = expected(hostile, "volcano", **rule)
    chunks = list(service.ask(model="volcano", stream=True, extra_body=rule, **ASKED))
    progress = [chunk.progress for chunk in chunks if hasattr(chunk, "progress")]
    assert [text_of([c]) for c in chunks if text_of([c])] == [answer.text]
    assert [(p["round"], p["decision"]) for p in progress if "decision" in p] == [
        (1, "accepted"),
        (2, "accepted"),
    ]
    second = "".join(
        t for p in progress if (p["stage"], p["round"]) == ("critique", 2) for t in p["tokens"]
    )
    assert second.strip() == answer.trace["rounds"][1]["feedback"]


def test_stop_seed_and_logprobs(service, hostile):
    whole = expected(hostile, "direct").text
    cut = whole.index(" ", len(whole) // 2)
    stop = whole[cut - 11 : cut + 14]  # from within one token to within the next
    wanted = whole[: whole.index(stop)].strip()
    reply = service.ask(model="direct", stop=["never", stop], **ASKED)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (wanted, "stop")
    assert reply.usage.completion_tokens < 12
    assert text_of(service.ask(model="direct", stop=stop, stream=True, **ASKED)) == wanted

    def drawn(**seed):
        return (
            service.ask(model="direct", temperature=1.5, **seed, **ASKED).choices[0].message.content
        )

    assert drawn(seed=3) == expected(hostile, "direct", temperature=1.5, seed=3).text
    assert drawn() != drawn()

    options = {"model": "vcd", "logprobs": True, "top_logprobs": 20, **ASKED}
    choice = service.ask(**options).choices[0]
    tokens = choice.logprobs.content
    assert "".join(token.token for token in tokens) == choice.message.content
    assert all(
        t.logprob == t.top_logprobs[0].logprob >= t.top_logprobs[-1].logprob >= -9999
        for t in tokens
    )
    assert tokens[1].top_logprobs[0].token == tokens[1].token
    chunks = [c.choices[0].logprobs for c in service.ask(stream=True, **options)]
    assert [token for each in chunks if each for token in each.content] == tokens


@pytest.mark.parametrize(
    ("given", "param", "code"),
    [
        ({"n": 17}, "n", "invalid_value"),
        ({"logit_bias": {"1": 5}}, "logit_bias", "unsupported_parameter"),
        ({"tools": [{"type": "function"}]}, "tools", "unsupported_parameter"),
        ({"extra_body": {"beta": 4}}, "beta", "unsupported_parameter"),
        ({"max_tokens": 0}, "max_tokens", "invalid_value"),
        ({"stop": [""]}, "stop", "invalid_value"),
        ({"messages": messages(photo(1), *["Hi"] * 129)}, "messages", "invalid_value"),
        ({"messages": messages(photo(1), "Hi", "Hello")}, "messages", "invalid_value"),
        (
            {"messages": messages(photo(1), "dog " * 5000), "stream": True},
            "messages",
            "context_length_exceeded",
        ),
        ({"messages": messages(Image(b"junk"), "Hi")}, "messages", "invalid_image"),
        (
            {"messages": messages(Image(encoded(PIL.Image.new("1", (9000, 9000)))), "Hi")},
            "messages",
            "image_too_large",
        ),
        (
            {"messages": [{"role": "user", "content": [image_part(photo(1))] * 9}]},
            "messages",
            "too_many_images",
        ),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(service, given, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        service.ask(**{"model": "direct"} | ASKED | given)
    assert (refusal.value.param, refusal.value.code) == (param, code)


def test_the_other_routes_and_harmless_parameters(service):
    assert [model.id for model in service.client.models.list()] == list(MODES)
    assert service.client.models.retrieve("volcano+rvd").id == "volcano+rvd"
    with pytest.raises(openai.NotFoundError, match="use one of direct"):
        service.ask(model="gpt-4o", **ASKED)
    assert raw(service, "GET", "/health") == (200, {"status": "ok", "replicas": 1})
    assert raw(service, "GET", "/docs")[1]["error"]["type"] == "invalid_request_error"
    assert raw(service, "POST", "/v1/chat/completions", b"{")[0] == 400
    assert raw(service, "POST", "/v1/chat/completions", Content_Length=str(2**30))[0] == 413
    with_no_length = iter([bytes(2**20)] * 32 + [b" "])
    assert raw(service, "POST", "/v1/chat/completions", with_no_length)[0] == 413
    reply = service.ask(
        model="direct", n=1, frequency_penalty=0, user="me", metadata={"a": "b"}, **ASKED
    )
    again = [
        *ASKED["messages"],
        reply.choices[0].message.model_dump(),
        {"role": "user", "content": "Why?"},
    ]
    assert (
        service.ask(model="direct", messages=again, max_completion_tokens=3).usage.completion_tokens
        == 3
    )


def test_only_allowed_hosts_are_fetched_and_no_file_is_read(service, hostile, photos, tmp_path):
    allowed, other = photos
    (tmp_path / "a.png").write_bytes(photo(1).data)

    def ask(url):
        return service.ask(model="direct", messages=messages(url, *TEXTS), max_tokens=12)

    assert (
        ask(f"{allowed.url}/to//a.png").choices[0].message.content
        == expected(hostile, "direct").text
    )
    for url in (
        f"{other.url}/a.png",
        f"{allowed.url}/to/{other.url}/a.png",
        f"{allowed.url}@{other.url.removeprefix('http://')}/a.png",
        f"{allowed.url}/to/file://{tmp_path}/a.png",
        f"file://{tmp_path}/a.png",
        f"{tmp_path}/a.png",
    ):
        with pytest.raises(openai.BadRequestError, match="fetches only from"):
            ask(url)
    assert other.paths == []


def test_a_private_ray_listens_only_on_loopback(service):
    processes = psutil.Process(service.process.pid).children(recursive=True)
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            listening = (c for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
            addresses |= {(each.laddr.ip, process.name()) for each in listening}
    assert len(addresses) > 4
    assert {each for each in addresses if not ip_address(each[0]).is_loopback} == set()


def test_with_no_key_only_this_machine_may_call(service, alone):
    assert raw(service, "GET", "/v1/models", Host="rebound.example")[0] == 403
    assert raw(service, "GET", "/v1/models", Origin="http://elsewhere.example")[0] == 403
    said = alone.call("volcano-ray", "serve", "--host", "0.0.0.0", status=2)[1]
    assert "set VOLCANO_RAY_API_KEY" in said


def settled(service, name):
    """A counter, once a request that is made now has shown in the metrics."""
    before = sum(service.metric("answer_seconds_count"))
    service.ask(model="volcano", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    wait_until(lambda: sum(service.metric("answer_seconds_count")) > before, "the metrics")
    time.sleep(5)
    return sum(service.metric(name))


def test_64_clients_of_which_a_fifth_leave(service, hostile):
    async def client(api, number):
        asked = messages(photo(100 + number % 8), f"Is there a person{'?' * number}")
        leaves = number % 5 == 0
        if leaves and number % 2:  # it has not asked for a stream
            with pytest.raises(openai.APITimeoutError):
                await api.chat.completions.create(
                    model="volcano", messages=asked, max_tokens=3500, timeout=2, extra_body=endless
                )
            return None
        stream = await api.chat.completions.create(
            model="volcano" if leaves else "direct",
            messages=asked,
            stream=True,
            **({"max_tokens": 1500, "extra_body": endless} if leaves else {"max_tokens": 40}),
        )
        async with stream:
            return (
                (await anext(stream)).id if leaves else text_of([chunk async for chunk in stream])
            )

    async def everyone():
        async with openai.AsyncOpenAI(**service.options) as api:
            return await asyncio.gather(*(client(api, number) for number in range(64)))

    endless = {"decide": "none", "max_rounds": 8}
    before = settled(service, "vision_passes_total")
    answered = sum(service.metric("answer_seconds_count"))
    for number, text in enumerate(asyncio.run(everyone())):
        if number % 5:
            alone = hostile.ask(
                photo(100 + number % 8),
                f"Is there a person{'?' * number}",
                mode="direct",
                max_new_tokens=40,
            )
            assert text == alone.text
    assert settled(service, "vision_passes_total") == before + 8
    assert (
        sum(service.metric("answer_seconds_count")) == answered + 51 + 1
    )  # the others never ended
    gauges = ("kv_tokens_in_use", "running_requests", "waiting_requests")
    wait_until(
        lambda: [service.metric(name) for name in gauges] == [[0]] * 3, "an empty engine", 10
    )
    assert all(
        sum(service.metric(n))
        for n in ("generated_tokens_total", "cached_tokens_total", "rounds_count")
    )


@pytest.mark.slow
def test_a_batch_job_uses_the_live_replica(service, alone, hostile, tmp_path):
    file, rows = write_questions(tmp_path, photos=30)
    assert stat.S_IMODE((alone.home / "volcano-ray/pools/default.json").stat().st_mode) == 0o600
    before, command = settled(service, "vision_passes_total"), ["run", file, "--max-new-tokens", 5]
    with alone.start(
        "volcano-ray", *command, "--pool", "default", "--out", tmp_path / "out"
    ) as job:
        (worker,) = wait_until(
            lambda: processes_named("MapWorker", service.process), "the job's actor"
        )
        mapped = set()
        while job.poll() is None:
            with suppress(psutil.Error):
                mapped |= {each.path for each in worker.memory_maps()}
            time.sleep(0.2)
        assert job.returncode == 0, job.communicate()
    assert mapped
    assert not any("libtorch" in path for path in mapped)
    assert settled(service, "vision_passes_total") >= before + 29
    for asked, row in zip(rows, answers_in(tmp_path / "out"), strict=True):
        assert (
            row["answer"]
            == hostile.ask(tmp_path / asked["image"], asked["question"], max_new_tokens=5).text
        )
    assert (
        "no pool named 'other'"
        in alone.call("volcano-ray", *command, "--pool", "other", status=2)[1]
    )
    assert (
        "drop --model"
        in alone.call("volcano-ray", *command, "--pool", "default", "--model", "m", status=2)[1]
    )


@pytest.mark.parametrize("screen", SCREENS)
def test_the_page_shows_modes_side_by_side_and_as_text(service, hostile, screen):
    answers = {mode: expected(hostile, mode) for mode in ("direct", "anchor", "volcano")}
    with opened(service.url, **screen) as page:
        chat_page.choose(page, photo(2).data)
        chosen = page.wait_for_selector(".drop img").get_attribute("src")
        chat_page.drop(page, photo(1).data)
        page.wait_for_selector(f'.drop img:not([src="{chosen}"])')
        chat_page.set_up(page, answers, max_tokens=12)
        stop = page.get_by_role("button", name="Stop")
        place = stop.bounding_box()
        for question in (TEXTS[0], TEXTS[2]):
            chat_page.ask(page, question)
            assert stop.bounding_box() == place
            expect(stop).to_be_disabled(timeout=60_000)
            page.locator(".turn").last.locator("textarea").fill(TEXTS[1])
        cards = page.locator(".turn").last.locator("section")
        for at, mode in enumerate(answers):
            final = cards.nth(at).locator(".final .tokens, .final:not(:has(.tokens))")
            assert final.text_content() == answers[mode].text
        assert "<script>" in cards.first.inner_text()
        assert "Cut off" in cards.first.inner_text()
        assert {"critique", "revision", "decision"} <= {
            t.split()[0] for t in cards.nth(2).locator("dt").all_inner_texts()
        }
        token = cards.nth(1).locator(".token").nth(2)
        token.tap() if screen else token.click()
        weight = float(cards.nth(1).locator("output").inner_text().split()[-1])
        assert weight == pytest.approx(answers["anchor"].trace["alpha"][2], abs=0.006)


def test_the_page_loses_nothing_unasked_and_sends_only_what_was_set(service):
    with opened(service.url) as page:
        chat_page.set_up(page, ["rvd"], max_tokens=2)
        chat_page.ask(page, "What is it?")
        assert "no photo" in page.inner_text("form .note")
        large = encoded(PIL.Image.effect_noise((4000, 3000), 20), "JPEG")
        chat_page.choose(page, large)
        page.wait_for_selector(".drop img")
        page.get_by_text("Options of rvd").click()
        beta = page.locator(".mode", has=page.get_by_label("rvd", exact=True)).get_by_label("beta")
        assert beta.input_value() == "2"
        beta.fill("")
        with page.expect_request("**/completions") as sent:
            chat_page.ask(page, "What is it?")
        body = sent.value.post_data_json
        assert body.keys() == {"model", "messages", "stream", "max_tokens"}
        assert len(body["messages"][0]["content"][0]["image_url"]["url"]) < len(large)
        page.wait_for_selector("textarea")
        for answer, turns in (("dismiss", 1), ("accept", 0)):  # the same file, twice more
            with page.expect_event("dialog") as asked:
                chat_page.choose(page, large)
            getattr(asked.value, answer)()
            expect(page.locator(".turn")).to_have_count(turns)
        page.get_by_label("Question").fill("Left over")
        page.get_by_role("button", name="New conversation").click()
        assert page.get_by_label("Question").input_value() == ""


def test_a_text_is_checked_as_the_replica_checks_it(service, hostile):
    text, url = " There is a dog and a cat by the table.", image_part(photo(1))["image_url"]["url"]

    def posted(**fields):
        return raw(service, "POST", "/v1/check", json.dumps({"image": url, "text": text} | fields))

    for least in (0, 1):
        local = asyncio.run(
            hostile.answer(chat(photo(1), text), MethodSettings(mode=CHECK, min_support=least))
        )
        assert [claim["text"] for claim in local.trace["claims"]] == ["dog", "cat", "table"]
        assert (local.text == text) == (least == 0)
        assert posted(min_support=least) == (
            200,
            {"answer": local.text, "trace": to_rounding(local.trace)},
        )
    for wrong in ({"min_support": 2}, {"beta": 1}, {"text": ""}, {"image": "/etc/hostname"}):
        assert posted(**wrong)[0] == 400
