import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    found = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not found and not os.environ.get("STEPWELL_TEST_BROWSER"):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found or "chromium", args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a page. Afterwards no script may have failed, and nothing else may have been asked for."""
    size, clipboard = {"width": 1280, "height": 720}, ["clipboard-read", "clipboard-write"]
    page, trouble, opened = browser.new_page(viewport=size, permissions=clipboard), [], set()
    page.set_default_timeout(60_000)
    for event in ("pageerror", "console", "dialog", "request"):
        page.on(event, lambda what: trouble.append(getattr(what, "url", what)))

    def go(path):
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield go
    page.close()
    assert [each for each in trouble if each not in opened] == []
