import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from immo.evaluation import eval_folder, evaluate
from immo.report import write_report
from immo.runs.folder import Run
from tests.evaluation.helpers import scripted


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path / "my-run")
    run.save_config(scripted().config)
    return run


@pytest.fixture
def add_eval(run):
    def add(ensemble, task, stage="base", society=None, **options):
        ensemble = replace(ensemble, setup=replace(ensemble.setup, run=run, stage=stage))
        society = society or ensemble.society()
        folder = eval_folder(ensemble, task, society, **options)
        evaluate(ensemble, task, society=society, folder=folder, **options)
        return folder

    return add


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("No chromium on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_report(run, browser):
    """Opens the report offline. A script error, or a request for anything else, fails the test."""
    troubles = []
    with ExitStack() as stack:

        def open_page(width=1280):
            context = browser.new_context(viewport={"width": width, "height": 900}, offline=True)
            page, address = stack.enter_context(context).new_page(), write_report(run).as_uri()
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("console", lambda message: troubles.append(message.text))
            page.on("request", lambda r: r.url.startswith((address, "data:")) or troubles.append(r.url))
            page.goto(address)
            return page

        yield open_page
    assert not troubles
