import subprocess
import sys

import pytest

import fastgrpo
from fastgrpo import tracking
from fastgrpo.config import load_config
from fastgrpo.core.errors import RunError
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.runs.folder import RunFolder
from tests.tiny import quick_settings

NO_SIGNAL = {"accuracy": 0.0, "reward": 0.0, "signal": 0.0, "loss": 0.0}


def follow(folder, start, end):
    with tracking.Reporter(load_config(), folder) as reporter:
        reporter.begin(start)
        for step in range(start + 1, end + 1):
            append_records(folder.metrics, [{"step": step, **NO_SIGNAL}])
            reporter.log_step(step, NO_SIGNAL)


def test_a_real_run_without_signal_is_told_why(tiny, tmp_path, capfd):
    settings = quick_settings(
        tiny(), prompt__style="think", rollout__max_tokens=1, rollout__prompts_per_step=11, eval__size=0
    )
    fastgrpo.train("cpu", output=tmp_path, settings=settings)
    start, alert, end = read_records(RunFolder(tmp_path).alerts)
    assert [(a["step"], a["kind"]) for a in (start, alert, end)] == [(0, "start"), (3, "no_signal"), (3, "end")]
    assert "rollout.max_tokens" in alert["text"]
    assert "no tags" in alert["text"]
    assert capfd.readouterr().err.count(alert["text"]) == 1


@pytest.mark.parametrize("checkpoint", [0, 2, 4, 6])
def test_a_resumed_run_has_the_alerts_of_an_unbroken_one(tmp_path, checkpoint):
    folder = RunFolder(tmp_path)
    follow(folder, 0, 12)
    unbroken = read_records(folder.alerts)
    for log in folder.logs:
        kept = [record for record in read_records(log) if record["step"] <= checkpoint]
        log.unlink(missing_ok=True)
        append_records(log, kept)
    follow(folder, checkpoint, 12)
    assert read_records(folder.alerts) == unbroken
    assert [alert["kind"] for alert in unbroken] == ["start", "no_signal"]


def test_the_end_is_told_once_with_the_held_out_figures(finished, trained_run):
    config, folder = finished()
    for _ in range(2):
        with tracking.Reporter(config, folder) as reporter:
            reporter.publish()
    [alert], task = read_records(folder.alerts), trained_run.evaluation.tasks["chain_sum"]
    assert (alert["step"], alert["kind"]) == (6, "end")
    assert f"from {task.base['accuracy']:.1%} to {task.trained['accuracy']:.1%}" in alert["text"]


@pytest.mark.parametrize(
    ("error", "text"),
    [(RunError("Out of memory."), "Out of memory."), (SystemExit(143), "Interrupted by Ctrl-C or a signal.")],
)
def test_what_ends_a_run_is_recorded_and_raised(tmp_path, error, text):
    folder = RunFolder(tmp_path)
    with pytest.raises(type(error)), tracking.Reporter(load_config(), folder) as reporter:
        reporter.begin(0)
        reporter.log_step(1, NO_SIGNAL)
        raise error
    last = read_records(folder.alerts)[-1]
    assert (last["step"], last["level"], last["text"]) == (1, "error", text)


def test_importing_loads_no_client():
    heavy = {"torch", "transformers", "huggingface_hub.hf_api", "trackio", "wandb", "tensorboard"}
    code = "import sys, fastgrpo.tracking, fastgrpo.cli, fastgrpo.commands.lab.settings; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
