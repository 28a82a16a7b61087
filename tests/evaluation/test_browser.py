"""The report in a real Chromium, opened as a file."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import fastgrpo
from fastgrpo.core.textfiles import append_records
from fastgrpo.evaluation.report import write_report
from fastgrpo.runs import RunFolder
from fastgrpo.tracking import live_report
from tests.evaluation.outcomes import make_run, outcomes, sample
from tests.evaluation.test_live_report import rollout
from tests.evaluation.test_report import STEPS
from tests.resume.rig import During, table_settings

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")]

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HOSTILE = "</pre></title></style><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser, tmp_path):
    """A tab with a clock that a test can move. It must show no error, and ask for nothing but the report."""
    page = browser.new_page(viewport={"width": 900, "height": 400})
    page.clock.install()
    page.errors, page.requests = [], []
    page.on("console", lambda message: page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(error))
    page.on("request", lambda request: page.requests.append(request.url))
    yield page
    page.close()
    assert page.errors == []
    [asked_for] = {url.removesuffix("?written") for url in page.requests}
    assert asked_for.startswith(tmp_path.as_uri()) and asked_for.endswith("/report.html")


def write_live(run):
    write_report([run], run.report, running=[run])


def test_an_open_page_follows_a_run_to_its_end(page, tiny, monkeypatch):
    monkeypatch.setattr(live_report, "_MIN_SECONDS", 0)
    monkeypatch.setattr(live_report, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(live_report, "_SHARE", 1e9)
    run = RunFolder(Path("run").resolve())

    def open_and_scroll():
        page.goto(run.report.as_uri())
        expect(page.locator("#notice")).to_contain_text("Running. This page updates itself")
        expect(page.locator("figure").first.locator(".held-out")).to_have_count(1)
        page.get_by_text("All settings").click()
        page.evaluate("scrollTo(0, document.getElementById('settings').offsetTop + 300)")

    def check_place():
        expect(page.locator("#settings")).to_have_attribute("open", "")
        assert page.locator("#settings").bounding_box()["y"] == pytest.approx(-300, abs=2)

    def see_two_steps():
        expect(page.locator(".facts")).to_contain_text("2 of 4 steps")
        expect(page.locator("figure").first.locator(".held-out")).to_have_count(2)
        check_place()

    settings = table_settings(tiny(), train__steps=4, eval__size=3, eval__every=2)
    fastgrpo.train(output=run.path, settings=settings, callbacks=[During(1, open_and_scroll), During(3, see_two_steps)])
    expect(page.locator(".headlines")).to_be_visible()
    expect(page.locator("#notice")).to_have_count(0)
    check_place()
    page.clock.run_for(60_000)
    assert page.locator("iframe").count() == 0  # it has stopped looking for news


def test_a_killed_run_is_soon_doubted_and_shows_again_once_resumed(page, tmp_path):
    run = make_run(tmp_path / "run", STEPS)
    write_live(run)
    page.goto(run.report.as_uri())
    page.clock.fast_forward("02:00")
    expect(page.locator("#notice")).to_contain_text("Running")
    page.clock.fast_forward("02:00")
    expect(page.locator("#notice")).to_contain_text("The run has stopped")

    append_records(run.metrics, [{"step": 6}])
    write_live(run)
    expect(page.locator(".facts")).to_contain_text("6 of 100 steps")


def test_a_page_waits_while_its_file_is_gone_or_text_is_selected(page, tmp_path):
    run = make_run(tmp_path / "run", STEPS)
    append_records(run.rollouts, [rollout(1, "a long answer\n" * 200)])
    write_live(run)
    page.goto(run.report.as_uri())
    answer = page.locator(".answer pre").first
    answer.evaluate("each => each.scrollTo(0, 500)")
    answer.select_text()
    run.report.unlink()
    page.wait_for_event("requestfailed")

    append_records(run.metrics, [{"step": 6}])
    write_live(run)
    page.evaluate("new Promise(heard => addEventListener('message', () => heard()))")
    page.evaluate("new Promise(heard => addEventListener('message', () => heard()))")
    expect(page.locator(".facts")).to_contain_text("5 of 100 steps")
    page.evaluate("getSelection().empty()")
    expect(page.locator(".facts")).to_contain_text("6 of 100 steps")
    expect(answer).to_have_js_property("scrollTop", 500)


def test_hostile_text_stays_text(page, tmp_path):
    answers = outcomes(sample(False, HOSTILE), answers=[HOSTILE])
    metrics = [{"step": 1, f"reward/{HOSTILE}": 1}]
    runs = [make_run(tmp_path / name, metrics, answers, answers, note=name + HOSTILE) for name in ("<img src=x>", "b")]
    for shown in (runs[:1], runs):
        write_report(shown, runs[0].report, running=runs)
        page.goto(runs[0].report.as_uri())
        assert page.locator(".answer pre").first.text_content() == HOSTILE
        assert (page.evaluate("window.ran"), page.locator("img").count()) == (None, 0)


def test_twelve_runs_can_be_told_apart_picked_out_and_hidden(page, tmp_path):
    runs = [make_run(tmp_path / f"trial-{seed}", STEPS[: 2 + seed % 4], seed=seed) for seed in range(12)]
    write_report(runs, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    look = "lines => lines.map(line => getComputedStyle(line).stroke + getComputedStyle(line).strokeDasharray)"
    chart = page.locator("figure").first
    in_chart = chart.locator("polyline").evaluate_all(look)
    assert len(set(in_chart)) == 12
    assert page.locator(".legend polyline").evaluate_all(look) == in_chart

    row = page.locator(".legend tr", has_text="trial-9")
    row.hover()
    opacities = chart.locator(".curve").evaluate_all("lines => lines.map(line => getComputedStyle(line).opacity)")
    assert [number for number, opacity in enumerate(opacities) if opacity == "1"] == [9]
    row.get_by_role("checkbox").uncheck()
    expect(chart.locator(".curve").nth(9)).to_have_css("display", "none")
    expect(chart.locator(".curve").nth(1)).to_have_css("opacity", "1")
