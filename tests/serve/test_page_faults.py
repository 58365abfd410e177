"""The chat page, while its real server hangs, fills up, loses its replica and stops."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
from playwright.sync_api import expect

from tests.support import chat_page
from tests.support.browser import SCREENS, is_in_view, opened
from tests.support.cluster import Head, environment, processes_named, wait_until
from tests.support.data import photo
from tests.support.service import messages, served

pytestmark = pytest.mark.slow


def test_each_fault_is_told_in_view_and_can_be_retried(toy_folder):
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        ExitStack() as serving,
    ):
        flags = "--model", toy_folder, "--replicas", 1, "--threads", 1, "--max-requests", 1
        head = Head(Path(home), environment(home), None)
        service = serving.enter_context(served(head, *flags, "--max-queued", 1))
        with opened(service.url, **SCREENS[1]) as page, ThreadPoolExecutor(6) as others:
            page.clock.install()
            chat_page.choose(page, photo(1).data)
            chat_page.set_up(page, ["direct"], max_tokens=3)
            turn = page.locator(".turn").last
            retry = turn.get_by_role("button", name="Try again")

            def is_told(words):
                expect(turn.locator(".error")).to_contain_text(words, timeout=90_000)
                assert is_in_view(turn.locator(".error"))
                assert is_in_view(retry)

            def recovers():
                retry.click()
                expect(turn.locator("textarea")).to_be_visible(timeout=120_000)

            (replica,) = processes_named(":model", service.process)
            replica.suspend()
            chat_page.ask(page, "Does it hang?")
            page.clock.fast_forward(31_000)
            is_told("Nothing has come for 30 seconds")
            replica.resume()  # the request was not given up
            expect(turn.locator("textarea")).to_be_visible(timeout=60_000)

            replica.suspend()
            asked = {"model": "direct", "messages": messages(photo(2), "Hi"), "max_tokens": 1}
            crowd = [others.submit(service.ask, **asked) for _ in range(6)]
            wait_until(lambda: any(each.done() for each in crowd), "a refusal")
            chat_page.ask(page, "Is it full?")
            is_told("queue is full")
            replica.resume()
            assert all(isinstance(each.exception(), openai.APIError | None) for each in crowd)
            recovers()

            page.get_by_label("max_tokens").fill("3000")
            chat_page.ask(page, "Does it die?")
            turn.locator(".final").wait_for()
            replica.kill()
            is_told("process stopped")
            page.get_by_label("max_tokens").fill("3")
            recovers()

            serving.close()
            chat_page.ask(page, "Is it there?")
            is_told("cannot be reached")
