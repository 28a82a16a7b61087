"""Each tracker's real client, offline, and what it stored read back."""

import json
import os
import pty
import shutil
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

import fastgrpo
from fastgrpo import tracking
from fastgrpo.config import load_config
from fastgrpo.core.errors import UserError
from fastgrpo.core.textfiles import read_records
from fastgrpo.runs.folder import RunFolder
from tests.tiny import quick_settings
from tests.tracking.conftest import forget_wandb_settings

pytestmark = pytest.mark.usefixtures("offline")


@dataclass
class Stored:
    runs: set = field(default_factory=set)
    """(project, name, id)"""
    series: dict = field(default_factory=lambda: defaultdict(dict))
    alerts: list = field(default_factory=list)
    config: dict = field(default_factory=dict)

    def add(self, step, metrics):
        for name, value in metrics.items():
            self.series[name][step] = value


def read_trackio(folder, project):
    import trackio
    from trackio.sqlite_storage import SQLiteStorage

    stored = Stored()
    for run in trackio.Api().runs(project):
        stored.runs.add((run.project, run.name, run.id))
        stored.alerts += [alert["title"] for alert in reversed(run.alerts())]
        stored.config = run.config
        for row in SQLiteStorage.get_logs(project, run.name, run_id=run.id):
            stored.add(row["step"], row)
    return stored


def read_wandb(folder, project):
    stored = Stored()
    for file in sorted(folder.path.glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime_ns):
        for record in wandb_records(file.read_bytes()):
            if record.HasField("run"):
                stored.runs.add((record.run.project, record.run.display_name, record.run.run_id))
                stored.config = {item.key: json.loads(item.value_json) for item in record.run.config.update}
            elif record.HasField("alert"):
                stored.alerts.append(record.alert.title)
            elif record.HasField("history"):
                row = {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in record.history.item}
                stored.add(row["step"], row)
    return stored


def wandb_records(data):
    """W&B's log is LevelDB's: after a header, chunks that never cross a block of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, pending = 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pending)
            pending = b""


def read_tensorboard(folder, project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    stored, texts = Stored(), []
    for run in folder.path.glob("tensorboard/*/*"):
        stored.runs.add((run.parent.name, run.name, None))
        events = EventAccumulator(str(run), {"scalars": 0, "tensors": 0}).Reload()
        for name in events.Tags()["scalars"]:
            for event in events.Scalars(name):
                assert event.step not in stored.series[name], "a resume must replace the steps that it repeats"
                stored.add(event.step, {name: event.value})
        texts += [(event, name) for name in events.Tags()["tensors"] for event in events.Tensors(name)]
    for event, name in sorted(texts, key=lambda text: text[0].wall_time):
        text = event.tensor_proto.string_val[0].decode()
        if name.startswith("alerts/"):
            stored.alerts.append(text.partition(". ")[0])
        else:
            stored.config = json.loads(text.strip("`"))
    return stored


READERS = {"trackio": read_trackio, "wandb": read_wandb, "tensorboard": read_tensorboard}


def follow(config, folder, start, end, *, publish):
    with tracking.Reporter(config, folder) as reporter:
        reporter.begin(start)
        for metrics in read_records(folder.metrics)[start:end]:
            reporter.log_step(metrics["step"], metrics | {"attempt": start, "unmeasured": float("nan")})
            for line in read_records(folder.validation):
                if line["step"] == metrics["step"]:
                    reporter.log_validation(line["step"], line["tasks"])
        if publish:
            reporter.publish()


@pytest.mark.parametrize("tool", READERS)
def test_a_resumed_run_reaches_the_tracker_whole(tool, finished, trained_run, capfd, caplog):
    pytest.importorskip(tool)
    config, folder = finished(tracking__tool=tool, tracking__project="sums", tracking__run_name="first")
    tracking.check(config)
    capfd.readouterr()
    follow(config, folder, 0, 5, publish=False)
    follow(config, folder, 3, 6, publish=True)
    assert capfd.readouterr().out == ""
    assert "failed" not in caplog.text

    stored = READERS[tool](folder, "sums")
    assert [run[:2] for run in stored.runs] == [("sums", "first")]
    assert stored.config["lora"]["rank"] == 4
    assert stored.series["entropy"] == pytest.approx({m["step"]: m["entropy"] for m in trained_run.metrics})
    assert stored.series["attempt"] == {1: 0, 2: 0, 3: 0, 4: 3, 5: 3, 6: 3}
    assert "unmeasured" not in stored.series
    assert stored.series["validation/chain_sum/reward"] == pytest.approx(
        {line["step"]: line["tasks"]["chain_sum"]["reward"] for line in read_records(folder.validation)[1:]}
    )
    trained = trained_run.evaluation.tasks["chain_sum"].trained
    assert stored.series["eval/chain_sum/trained/reward"] == pytest.approx({6: trained["reward"]})
    assert stored.alerts == [alert["title"] for alert in read_records(folder.alerts)]
    assert (stored.alerts[0], stored.alerts[-1]) == ("Training started", "Training finished")


@pytest.mark.slow
@pytest.mark.parametrize("tool", READERS)
def test_real_training_that_is_interrupted_stays_one_tracker_run(tool, tiny, tmp_path):
    from transformers import TrainerCallback

    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                raise KeyboardInterrupt

    pytest.importorskip(tool)
    settings = quick_settings(
        tiny(), train__steps=5, train__save_every=2, tracking__tool=tool, tracking__project="real"
    )
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train("cpu", output=tmp_path / "sums", settings=settings, callbacks=[Interrupt()])
    result = fastgrpo.train("cpu", output=tmp_path / "sums", settings=settings)

    stored = READERS[tool](RunFolder(result.output), "real")
    [(_, name, _)] = stored.runs
    assert name.startswith("sums-")
    assert stored.series["entropy"] == pytest.approx({m["step"]: m["entropy"] for m in result.metrics})
    assert list(stored.series["eval/chain_sum/gain/accuracy"]) == [5]
    assert stored.alerts.count("Training started") == stored.alerts.count("Training finished") == 1


@pytest.mark.parametrize("tool", READERS)
def test_a_missing_extra_is_refused_before_the_model_is_sought(tool, cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, tool, None)
    refused = cli("train", "--model", "no/such", "--output", tmp_path / "run", "--set", f"tracking.tool={tool}")
    assert refused.returncode == 2
    assert f"fastgrpo[{tool}]" in refused.stderr
    assert not (tmp_path / "run").exists()


def test_a_tracker_that_cannot_start_costs_one_warning(finished, caplog):
    pytest.importorskip("tensorboard")
    config, folder = finished(tracking__tool="tensorboard")
    (folder.path / "tensorboard").write_text("a file in the way")
    follow(config, folder, 0, 6, publish=True)
    assert caplog.text.count("tensorboard failed, and the run goes on") == 1
    assert read_records(folder.alerts)[-1]["kind"] == "end"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_tracker_that_fails_midway_costs_one_warning(finished, caplog):
    pytest.importorskip("tensorboard")
    config, folder = finished(tracking__tool="tensorboard")
    threads = set(threading.enumerate())
    with tracking.Reporter(config, folder) as reporter:
        reporter.begin(0)
        shutil.rmtree(folder.path / "tensorboard")
        for metrics in read_records(folder.metrics):
            reporter.log_step(metrics["step"], metrics)
        reporter.publish()
    for writer in set(threading.enumerate()) - threads:  # its error belongs to this test
        writer.join(60)
    assert caplog.text.count("tensorboard failed, and the run goes on") == 1
    assert read_records(folder.alerts)[-1]["kind"] == "end"


def test_trackio_asks_for_the_space_and_the_run_outlives_its_absence(finished, caplog):
    pytest.importorskip("trackio")
    config, folder = finished(tracking__tool="trackio", tracking__space="ada/board")
    follow(config, folder, 0, 6, publish=True)
    assert "spaces/ada/board: offline mode is enabled" in caplog.text
    assert read_records(folder.alerts)[-1]["kind"] == "end"


def test_wandb_without_a_login_keeps_the_run_for_a_later_sync(finished, hub, monkeypatch, caplog):
    pytest.importorskip("wandb")
    forget_wandb_settings()
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", hub.url)  # never a real server
    config, folder = finished(tracking__tool="wandb")
    follow(config, folder, 0, 6, publish=True)
    forget_wandb_settings()
    assert "wandb sync" in caplog.text
    assert len(read_wandb(folder, "fastgrpo").series["reward"]) == 6


@pytest.mark.parametrize("key", [None, "k" * 40])
def test_wandb_never_asks_for_a_login_in_a_terminal(hub, tmp_path, key):
    """With a key, it must still go online: the server here hears of it, and refuses."""
    pytest.importorskip("wandb")
    program = (
        "import pathlib; from fastgrpo.config import load_config; from fastgrpo.tracking.trackers import Tracker;"
        "tracker = Tracker(load_config(settings={'tracking.tool': 'wandb'}), pathlib.Path());"
        "tracker.open(0); tracker.log(1, {'reward': 0.5}); tracker.close(failed=False)"
    )
    environment = os.environ | {"WANDB_MODE": "online", "WANDB_BASE_URL": hub.url, "TERM": "xterm"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)} | ({"WANDB_API_KEY": key} if key else {})
    environment.pop("WANDB_SERVICE", None)  # left by an earlier test in this process
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard), os.fdopen(terminal):
        command = [sys.executable, "-c", program]
        subprocess.run(command, stdin=terminal, stderr=terminal, cwd=tmp_path, env=environment, timeout=120, check=True)
    assert read_wandb(RunFolder(tmp_path), "fastgrpo").series["reward"] == {1: 0.5}
    assert bool(hub.requests) == bool(key)


def test_names_stay_inside_the_run_folder(finished):
    pytest.importorskip("tensorboard")
    config, folder = finished(tracking__tool="tensorboard", tracking__project="..", tracking__run_name="/a/b")
    follow(config, folder, 0, 1, publish=False)
    assert read_tensorboard(folder, "..").runs == {("_.", "_a_b", None)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tracking.tool": "mlflow"}, "'trackio', 'wandb' or 'tensorboard'"),
        ({"tracking.tool": "wandb", "tracking.space": "a/b"}, "space is Trackio's"),
        ({"tracking.tool": "wandb", "tracking.project": "a/b"}, "W&B takes no '/'"),
        ({"tracking.space": "https://a/b"}, "OWNER/NAME"),
        ({"hub.token": "hf_secret"}, "Unknown key 'hub.token'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config(settings=settings)
