"""Debian's Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# A laptop in light mode, and a phone in dark mode.
SCREENS = [{}, {"width": 375, "height": 700, "color_scheme": "dark", "has_touch": True}]


def tab_to(page, target):
    """Reaches an element by the keyboard alone."""
    for _ in range(120):
        if target.evaluate("each => each === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the keyboard does not reach {target}")


def is_in_view(target):
    """Whether its middle is on the screen, with nothing over it."""
    return target.evaluate("""each => {
      const { x, y, width, height } = each.getBoundingClientRect();
      return each.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


@contextmanager
def opened(url, width=1280, height=800, **options):
    """Fails if the page errs, asks for anything outside, runs a model's script or overflows."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page, problems = (
            browser.new_page(viewport={"width": width, "height": height}, **options),
            [],
        )
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda r: r.url.startswith((url, "data:", "blob:")) or problems.append(r)
        )
        page.goto(url)
        page.wait_for_selector("h1")
        yield page
        assert page.evaluate("[window.ran, document.scripts.length]") == [None, 3]
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert not problems
        browser.close()
