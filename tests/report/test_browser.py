"""The page in real Chromium."""

import os
import shutil

import pytest
from kit import play
from playwright.sync_api import sync_playwright
from toys import pictures

from fedpeel.report.run_page import write_report

ODD = "</script><img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    assert chromium, "CI needs Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


def test_the_reader_picks_a_round_and_a_client_offline_and_without_an_error(browser):
    def data():
        return [(x, label, domain.replace("east", ODD)) for x, label, domain in pictures()]

    run = play("run", data=data, analysis={"studies": ["restoration", "probes", "tsne"]})
    report, page, problems, requests = write_report(run).as_uri(), browser.new_page(), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report)
    assert page.locator("#round").input_value() == "3"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    for round, client, studied in ((1, "west", False), (3, ODD, True)):
        page.select_option("#round", str(round))
        page.select_option("#client", client)
        shown = page.locator("#by-depth > .post title").all_text_contents()
        rows = run.layers.query("round == @round and client == @client and stage == 'post'")
        rows = rows[rows.metric == "within_variance"]
        assert [text.partition(",")[0] for text in shown] == list(rows.layer)
        values = [float(text.rpartition(" ")[2]) for text in shown]
        assert values == pytest.approx(list(rows.value), rel=1e-3)
        assert page.locator("#restored").count() == page.locator("#embedded").count() == studied
    for measure in page.locator("#measure option").all():
        page.select_option("#measure", measure.get_attribute("value"))
        assert page.locator("#by-depth > polyline").count()

    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [report]
