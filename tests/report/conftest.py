import shutil
from contextlib import ExitStack
from functools import partial

import pytest
from playwright.sync_api import sync_playwright

from immo.report import write_report
from tests.report import runs


@pytest.fixture
def run(tmp_path):
    return runs.new_run(tmp_path / "my-run")


@pytest.fixture
def add_eval(run):
    return partial(runs.add_eval, run)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("No chromium on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_report(run, browser):
    """Opens a report, by default `run`'s, offline.

    A script error, or a request for anything else, fails the test.
    """
    troubles = []
    with ExitStack() as stack:

        def open_page(report=None, width=1280, height=900):
            context = browser.new_context(viewport={"width": width, "height": height}, offline=True)
            page, address = stack.enter_context(context).new_page(), (report or write_report(run)).as_uri()
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("console", lambda message: troubles.append(message.text))
            page.on("request", lambda r: r.url.startswith((address, "data:")) or troubles.append(r.url))
            page.set_default_timeout(15_000)
            page.goto(address)
            return page

        yield open_page
    assert not troubles
