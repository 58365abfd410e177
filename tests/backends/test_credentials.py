"""Which key reaches which host. Requests go only to local servers."""

import os
import pickle
from unittest import mock

import pytest

from tests.support.servers import serving_chat
from volcano_ray import InputError, ModelSettings, Replica
from volcano_ray.backends.credentials import OPENAI_ENDPOINT, Credentials
from volcano_ray.builders.teacher import Teacher
from volcano_ray.eval.scoring.judge import Judge, JudgeSettings
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks import task_class
from volcano_ray.runtime.keys import Keys

ACCOUNT = {
    "OPENAI_API_KEY": "secret-key",
    "OPENAI_ADMIN_KEY": "secret-admin",
    "OPENAI_ORG_ID": "secret-org",
    "OPENAI_PROJECT_ID": "secret-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway : secret-gateway",
}
CALLS = {
    "ENDPOINT_API_KEY": lambda url: Replica("m", endpoint=url).ask(None, "Hi"),
    "JUDGE_API_KEY": lambda url: Judge(
        task_class("mmhal")(Sources()), JudgeSettings(model="m", endpoint=url)
    ).check_endpoint(),
    "TEACHER_API_KEY": lambda url: Teacher("m", url, 1).replies.check_endpoint(),
}


@pytest.fixture(autouse=True)
def _account(monkeypatch):
    for name in (*CALLS, "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in ACCOUNT.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("own", CALLS)
@pytest.mark.parametrize("more", ["", "\nAuthorization: secret", "\nauthorization: secret"])
def test_another_host_gets_its_role_s_key_and_nothing_else(monkeypatch, own, more):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", ACCOUNT["OPENAI_CUSTOM_HEADERS"] + more)
    for other in CALLS.keys() - {own}:
        monkeypatch.setenv(other, "secret-of-another-role")
    with serving_chat(lambda *_: "OK") as server:
        CALLS[own](server.url)
        monkeypatch.setenv(own, "mine")
        CALLS[own](server.url)
    assert [h.get_all("Authorization") for h in server.headers] == [
        ["Bearer none"],
        ["Bearer mine"],
    ]
    assert "secret" not in "".join(map(str, server.headers))


@pytest.mark.parametrize("own", CALLS)
def test_the_base_url_gets_the_account(monkeypatch, own):
    with serving_chat(lambda *_: "OK") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/")
        CALLS[own](server.url)
    names = ("Authorization", "OpenAI-Organization", "OpenAI-Project", "X-Gateway")
    sent = [server.headers[0][name] for name in names]
    assert sent == ["Bearer secret-key", "secret-org", "secret-project", "secret-gateway"]


@pytest.mark.parametrize("own", CALLS)
def test_a_401_gives_the_upgrade_step(own):
    with (
        serving_chat(lambda *_: (401, "{}")) as server,
        pytest.raises(InputError, match=rf'needs a key in {own} .*export {own}="\$OPENAI_API_KEY"'),
    ):
        CALLS[own](server.url)


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        (OPENAI_ENDPOINT, True),
        ("https://API.openai.com:443/v1/", True),
        ("https://eu.api.openai.com/v1", True),
        ("https://gateway.example/openai", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com:port/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://myapi.openai.com/v1", False),
        ("https://host.example/api.openai.com", False),
        ("https://gateway.example/another", False),
        ("http://gateway.example/openai", False),
    ],
)
def test_where_openai_s_key_belongs(monkeypatch, url, is_sent):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/openai")
    assert Credentials("judge", url).key == ("secret-key" if is_sent else "")


@pytest.mark.parametrize(
    ("driver", "node", "sent"),
    [
        ({"ENDPOINT_API_KEY": "mine"}, {}, "mine"),
        ({"OPENAI_BASE_URL": "URL"}, {}, "secret-key"),
        ({}, {"OPENAI_BASE_URL": "URL"}, "none"),
        ({"OPENAI_BASE_URL": "URL", "OPENAI_API_KEY": ""}, {"OPENAI_API_KEY": "node's"}, "none"),
    ],
)
def test_an_actor_sends_a_key_only_where_its_owner_would(driver, node, sent):
    with serving_chat(lambda *_: "OK") as server:
        driver, node = (
            {k: v.replace("URL", server.url) for k, v in e.items()} for e in (driver, node)
        )
        with mock.patch.dict(os.environ, driver):
            carried = pickle.dumps(Keys.of(ModelSettings(model="m", endpoint=server.url)))
        with mock.patch.dict(os.environ, node, clear=True):
            pickle.loads(carried).install()
            CALLS["ENDPOINT_API_KEY"](server.url)
    assert server.keys == {f"Bearer {sent}"}
