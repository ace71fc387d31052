"""The HTML report in a real browser: `make test-browser`."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

import ettap
from ettap import demo
from ettap.report.types import Failure, Language, PartLoss
from tests.support import lossy
from tests.support.reports import HOSTILE, made_up_report, made_up_row

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def real():
    return ettap.diagnose(*demo.build(), check_fidelity=False)


@pytest.fixture
def opened(browser, tmp_path):
    """Any error in the page, and any request beyond its own file, fails the test."""
    context, trouble = browser.new_context(offline=True), []

    def open_page(report):
        report.to_html(tmp_path / "r.html")
        page = context.new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda sent: sent.url.startswith("file:") or trouble.append(sent.url))
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_page
    context.close()
    assert not trouble


def modules(page):
    return page.locator("#rows tbody td:nth-child(2)")


def test_the_verdict_comes_first_and_the_culprit_is_shown_in_detail(opened, real):
    page = opened(real)

    assert page.inner_text("body").startswith("FAULTY attention.weigh, demo.py line")
    expect(page.locator("#overview .legendtext")).to_have_text(
        ["noise floor", "accumulated", "local", "local, wrong"]
    )
    expect(page.locator("#detail-name")).to_contain_text("attention.weigh (wrong)")
    expect(page.locator("#detail-facts")).to_contain_text("demo.py:")
    expect(page.locator("#histogram .trace.bars")).to_have_count(2)
    expect(page.locator("#channels .point")).to_have_count(8)
    expect(page.locator("#worst tbody tr")).to_have_count(5)


def test_sorting_filtering_and_choosing_by_keyboard(opened, real):
    page = opened(real)

    page.get_by_role("button", name="Local", exact=True).press("Enter")
    expect(modules(page).first).to_have_text("attention.weigh")
    page.locator("#rows th button").last.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#detail-name")).to_contain_text(modules(page).nth(1).inner_text())
    page.keyboard.press("/")
    page.keyboard.type("tanh")
    expect(modules(page)).to_have_text(["refine.1"])
    page.fill("#filter", "")
    page.locator("#tree .name", has_text="attention").press("Enter")
    expect(modules(page)).to_have_text(["attention.weigh", "attention.score", "attention"])
    page.get_by_label("Worst first").press("Space")
    expect(page.locator("#tree .name").first).to_contain_text("attention")


def test_light_and_dark(opened, real):
    page = opened(real)
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 244, 246)")

    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")
    expect(page.locator("#overview .legendtext").first).to_have_css("fill", "rgb(154, 165, 180)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 244, 246)")


def test_five_thousand_rows_draw_only_what_is_looked_at(opened):
    rows = [
        made_up_row(f"layers.{i // 10}.part{i % 10}", 5.0 if i == 4321 else 130.0)
        for i in range(5000)
    ]

    page = opened(made_up_report(rows))

    expect(modules(page)).to_have_count(11)
    page.get_by_label("Group repeated blocks").uncheck()
    expect(modules(page)).to_have_count(100)
    page.get_by_label("Only rows that are not ok").check()
    expect(modules(page)).to_have_text(["layers.432.part1"])


def test_names_stay_text(opened):
    page = opened(made_up_report([made_up_row(name, 3.0) for name in HOSTILE]))

    expect(modules(page)).to_have_text(HOSTILE)
    page.locator("#overview .point").last.hover(force=True)
    expect(page.locator("#overview .hovertext")).to_contain_text(HOSTILE[2])
    assert (page.title(), page.locator("img").count()) == ("ettap: faulty", 0)


def test_a_program_that_does_not_run_has_a_page_too(opened):
    page = opened(ettap.Report.of_failure(Failure("load", "no such <kernel>")))

    expect(page.locator("h1")).to_contain_text("fails at load, and no layer")
    expect(page.locator("body")).to_contain_text("no such <kernel>")


def test_a_notebook_shows_the_same_page(browser, real):
    page = browser.new_page(offline=True)

    page.set_content(real._repr_html_())

    expect(page.frame_locator("iframe").locator("#rows tbody tr")).to_have_count(len(real.rows))


def test_the_plots_of_loss_and_of_the_search(opened, tmp_path):
    model, inputs, options = lossy.uneven_channels()
    options |= {"metric": ettap.metrics.sqnr, "min_score": 28, "journal": tmp_path / "journal"}
    fix = ettap.fix(model, inputs, **options)

    page = opened(fix.before)
    page.click("#theme")

    assert page.locator("#sensitivity .point").count() >= len(fix.before.quantization)
    figures = page.locator("#suspects figure")
    expect(figures.first.locator(".point")).to_have_count(len(fix.curve))
    expect(figures.nth(1)).to_contain_text("1: float values, and the range that is kept")
    expect(figures.nth(1).locator(".shapelayer path")).to_have_count(1)


def test_a_language_models_loss_is_a_heat_map(opened, real):
    places = [("feed-forward", None), ("head", None), (None, 0), (None, 1), ("feed-forward", 1)]
    parts = map(PartLoss, *zip(*places, strict=True), (0.9, 0.001, 0.1, 0.8, 0.75))
    language = Language("the float model", HOSTILE[0], 9, 0.9, 0.1, 0.5, 6, 0.5, {}, tuple(parts))

    page = opened(replace(real, language=language))

    expect(page.locator("#heat thead th")).to_have_text(["Role", "all", "0", "1"])
    expect(page.locator("#heat tbody th")).to_have_text(["feed-forward", "head", "all roles"])
    cells = page.locator("#heat tbody tr").first.locator("td")
    expect(cells).to_have_text(["0.900", "", "0.750"])
    colours = cells.evaluate_all("all => all.map(cell => getComputedStyle(cell).backgroundColor)")
    assert len(set(colours)) == 3
