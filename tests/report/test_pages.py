"""The pages, in a real browser: Chromium or Chrome on the PATH, or the one that $BROWSER names."""

import dataclasses
import os
import shutil

import pytest
from graphs import cnn, inputs_for
from playwright.sync_api import sync_playwright

import onnxmpq
from onnxmpq.report import pages

HOSTILE = '</td><img src=x onerror="document.title=1"><script>document.title=1</script> $x^$ {{ 7*7 }} #040404'
PAGES = "nvidia-t4/report.html", "cpu/report.html", "comparison.html", "diagnosis.html", "sweep.html", "deep.html"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    out, model, data = tmp_path_factory.mktemp("pages"), cnn(), inputs_for(cnn(), 32)
    model.graph.node[0].name = HOSTILE
    options = {"max_size": "25%", "out": out, "cache": False}
    results = onnxmpq.quantize_many(model, data, ["nvidia-t4", "cpu"], **options)
    onnxmpq.diagnose(model, data, out=out)
    onnxmpq.sweep(model, data, out=out, target="nvidia-t4", effort="fast", cache=False)
    deep = dataclasses.replace(results[1].report, layers=results[1].report.layers * 100)
    (out / "deep.html").write_text(pages.render("report", deep), "utf-8")
    return out, results


@pytest.fixture(scope="module")
def browser():
    names = os.environ.get("BROWSER", ""), "chromium", "chromium-browser", "google-chrome"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("there is no Chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_stands_alone_fits_a_phone_and_follows_the_theme(made, browser, name):
    page, requests, complaints = browser.new_page(viewport={"width": 375, "height": 700}, offline=True), [], []
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(url := (made[0] / name).as_uri())
    assert (requests, complaints, page.title() == "1") == ([url], [], False)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (made[0] / name).stat().st_size < 1e6

    def ink(**media):
        page.emulate_media(**media)
        return page.locator("svg text").first.evaluate("text => getComputedStyle(text).fill")

    assert ink(color_scheme="dark") != ink(color_scheme="light") == ink(color_scheme="dark", media="print")
    page.close()


@pytest.mark.parametrize("name", ["cpu/report.html", "diagnosis.html"])
def test_the_layer_table_sorts_by_number_and_filters_and_names_stay_text(made, browser, name):
    page = browser.new_page()
    page.goto((made[0] / name).as_uri())
    names = page.locator("#layers tr:visible .name")
    assert names.first.text_content() == HOSTILE
    page.get_by_role("button", name="weights").click()
    assert names.all_text_contents() == ["make_b", "make_c", HOSTILE, "make_y", "make_d"]
    page.get_by_role("button", name="weights").click()
    assert names.first.text_content() == "make_d"
    page.get_by_role("searchbox").fill("MAKE_Y")
    assert names.all_text_contents() == ["make_y"]


def test_the_report_opens_with_the_verdict_and_shows_in_a_notebook(made, browser):
    result, page = made[1][0], browser.new_page()
    page.set_content(result._repr_html_())
    report = page.frame_locator("iframe")
    assert report.locator(".status").inner_text() == ("✓ Every budget and goal is met" if result.met else "✗ Missed")
    assert f"{result.path.stat().st_size / 1e3:.2f} kB" in report.locator(".cards").inner_text()
    assert "estimate" in report.locator(".cards").inner_text()
    assert report.locator("svg").count() == 7
    assert result.report.provenance.model_sha256 in (made[0] / "nvidia-t4/report.md").read_text("utf-8")
