import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastgrpo
from fastgrpo.core.textfiles import append_records
from fastgrpo.evaluation import harness, lines
from fastgrpo.evaluation.examples import choose_examples
from fastgrpo.runs import RunFolder, locked
from fastgrpo.tracking import live_report
from tests.evaluation.outcomes import make_run
from tests.evaluation.test_report import STEPS, Page
from tests.resume.rig import During, interrupt, table_settings


def rollout(step, text="text"):
    verdicts = {"truncated": False, "correct": True, "reward": 1.0}
    return {"step": step, "group": 0, "task": "sums", "prompt": f"question {step}", "completion": text, **verdicts}


def test_the_page_is_there_before_the_first_step_with_its_validation(tiny):
    run, seen = RunFolder(Path("run")), []
    settings = table_settings(tiny(), train__steps=2, eval__size=3, eval__every=2)
    fastgrpo.train(output=run.path, settings=settings, callbacks=[During(1, lambda: seen.append(Page(run.report)))])
    [first], last = seen, Page(run.report)
    assert "0 of 2 steps" in first.text and "Validation at step 0" in first.text
    assert "data-written" in first.attributes
    assert "data-written" not in last.attributes and "Still running" not in last.text


def test_a_stopped_run_says_so_and_keeps_its_page_when_resumed(tiny, monkeypatch):
    run, seen = RunFolder(Path("run")), []
    settings = table_settings(tiny(), train__steps=3, eval__size=3)
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train(output=run.path, settings=settings, callbacks=[During(2, interrupt)])
    stopped = Page(run.report)
    assert "unfinished: 2 of 3 steps" in stopped.text and "data-written" not in stopped.attributes

    evaluate = harness.evaluate
    monkeypatch.setattr(harness, "evaluate", lambda *given: (seen.append(Page(run.report)), evaluate(*given))[1])
    fastgrpo.train(output=run.path, settings=settings)
    assert "3 steps" in seen[0].text and "data-written" in seen[0].attributes
    assert not list(run.path.glob("set-aside-*"))


def test_a_page_that_cannot_be_written_costs_only_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setattr(live_report, "write_report", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(logging.getLogger("fastgrpo"), "handlers", [caplog.handler])
    result = fastgrpo.train(output="run", settings=table_settings(tiny(), train__steps=2))
    assert len(result.metrics) == 2
    assert "Could not update run/report.html" in caplog.text


@pytest.mark.parametrize(("step_seconds", "page_seconds"), [(0.1, 0.001), (0.1, 0.5), (30, 0.05)])
def test_the_page_keeps_up_for_a_hundredth_of_the_time(monkeypatch, step_seconds, page_seconds):
    now, writes = [0.0], []

    def write(*_, **__):
        writes.append(now[0])
        now[0] += page_seconds

    monkeypatch.setattr(live_report, "monotonic", lambda: now[0])
    monkeypatch.setattr(live_report, "write_report", write)
    monitor = live_report.LiveReport(RunFolder(Path("run")))
    monitor.begin(0)
    for step in range(1, 100_000):
        now[0] += step_seconds
        monitor.log_step(step, {})
    assert len(writes) * page_seconds < 0.0101 * now[0]
    assert len(writes) < 500 + now[0] / 60
    assert max(after - before for before, after in zip(writes, [*writes[1:], now[0]], strict=True)) < 61 + step_seconds


def test_only_the_two_ends_of_the_rollouts_are_read(tmp_path):
    run = make_run(tmp_path / "run", STEPS)
    append_records(run.rollouts, map(rollout, range(100)))
    append_records(run.rollouts, [{"step": "no reader would accept this"}])
    append_records(run.rollouts, map(rollout, range(100, 200)))
    assert [answer["question"] for answer in choose_examples(run).rows[0]] == ["question 0", "question 199"]
    append_records(run.rollouts, [{"step": "nor this"}])
    with pytest.raises(fastgrpo.UserError, match=r"rollouts\.jsonl is damaged near its end"):
        choose_examples(run)


@given(st.lists(st.text(max_size=30)), st.integers(0, 40), st.integers(1, 100))
def test_reading_backwards_gives_the_same_lines(texts, torn, block):
    content = "".join(json.dumps({"step": 1, "text": text}) + "\n" for text in texts)
    with TemporaryDirectory() as folder, patch.object(lines, "_BLOCK", block):
        file = Path(folder, "log.jsonl")
        file.write_text(content[: len(content) - torn])
        backwards = list(lines.read_lines_backwards(file, lines.StepLine))
        assert backwards[::-1] == list(lines.read_lines(file, lines.StepLine))


def test_the_command_knows_which_runs_are_going(cli, tmp_path):
    going, _ = (make_run(tmp_path / "runs" / name, STEPS) for name in ("going", "stopped"))
    with locked(going.path):
        cli("report", "runs")
        cli("report", going.path)
        cli("report", going.path, "--output", "copy.html")
    text = Page("report.html").text
    assert text.count("running: 5 of 100 steps") == 1 and "unfinished: 5 of 100 steps" in text
    # Only the page that the run rewrites waits for news.
    is_live = ["data-written" in Page(path).attributes for path in (going.report, "copy.html", "report.html")]
    assert is_live == [True, False, False]
    cli("report", going.path)
    assert "Still running" not in Page(going.report).text
