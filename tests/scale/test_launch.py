"""`fastgrpo train --gpus N` on a scripted machine. tests/gpu_stack/test_launch.py runs it with the real vLLM."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from transformers import AutoConfig

from fastgrpo.core.textfiles import read_records
from tests.doctor.machines import machine  # noqa: F401
from tests.tiny import make_tokenizer, quick_settings

SHAPES = {  # Qwen2.5's
    "1.5B": (1536, 8960, 28, 12, 2),
    "14B": (5120, 13824, 48, 40, 8),
    "72B": (8192, 29568, 80, 64, 8),
}
# It leaves a child in another session that ignores SIGTERM, as a hung engine would.
VLLM = """
import json, os, subprocess, sys, threading
model, port = sys.argv[2], int(sys.argv[sys.argv.index("--port") + 1])
print(json.dumps({"arguments": sys.argv, "cards": os.environ["CUDA_VISIBLE_DEVICES"]}), flush=True)
if os.environ.get("BROKEN"):
    sys.exit("CUDA is out of memory")
stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(3600)"
subprocess.Popen([sys.executable, "-c", stubborn], start_new_session=True)
from tests.scale.stand_in import StandIn
StandIn(model, port=port)
threading.Event().wait()
"""
# In a rank, TRL would try to import that vLLM.
ONLY_WHERE_NEEDED = """
import os, sys
if any(argument == "serve" or argument.startswith("--gpus") for argument in sys.orig_argv):
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "apart"))
"""


@pytest.fixture
def dry_run(machine, cli, tmp_path):  # noqa: F811
    def run(size, card, gpus, *more):
        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        shape = dict(zip(names, SHAPES[size], strict=True))
        AutoConfig.for_model("qwen2", **shape, vocab_size=152064).save_pretrained(tmp_path / size)
        make_tokenizer().save_pretrained(tmp_path / size)
        machine.cards(*[card] * gpus)
        flags = ["--model", tmp_path / size, "--gpus", gpus, "--output", tmp_path / "run", "--set", "prompt.system="]
        return cli("train", *flags, "--dry-run", *more)

    return run


@pytest.mark.parametrize(
    ("size", "card", "gpus", "more", "expected"),
    [
        ("1.5B", "l4", 2, [], (1, False, 1, 1)),
        ("1.5B", "h100", 8, [], (3, False, 5, 1)),
        ("1.5B", "h100", 8, ["--replicas", 7], (1, False, 7, 1)),
        ("1.5B", "h100", 4, ["--replicas", 0], (4, False, 0, 1)),
        ("1.5B", "h100", 4, ["--set", "rollout.servers=http://elsewhere:8000"], (4, False, 0, 1)),
        ("1.5B", "h100", 8, ["--set", "train.shard=true"], (3, True, 5, 1)),
        ("14B", "l4", 8, [], (4, True, 2, 2)),
        ("72B", "h100", 8, [], (4, True, 1, 4)),
    ],
)
def test_a_dry_run_shows_the_division(dry_run, tmp_path, size, card, gpus, more, expected):
    shown = dry_run(size, card, gpus, *more)
    assert shown.returncode == 0, shown.stderr
    rows = [line for line in shown.stdout.splitlines() if "NVIDIA" in line]
    ranks, is_split, replicas, width = expected
    assert len(rows) == gpus
    assert sum("learns" in row for row in rows) == ranks
    assert sum("replica" in row for row in rows) == replicas * width
    assert ("--tensor-parallel-size" in shown.stdout) == (width > 1)
    assert all(0 < float(row.split()[-2]) < 0.9 * float(row.split()[-1]) for row in rows)
    config = yaml.safe_load(shown.stdout)
    assert (config["train"]["shard"], config["model"]["backend"]) == (is_split, "portable")
    if replicas:
        assert (config["rollout"]["max_lag"], config["model"]["load_in_4bit"]) == (1, False)
    assert not (tmp_path / "run").exists()


def test_a_model_that_is_too_large_is_said_to_be(dry_run):
    assert "It may not fit" in dry_run("72B", "l4", 4).stdout


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--replicas", 2], "leaves none of the 2 cards"),
        (["--replicas", 1, "--set", "rollout.servers=http://host"], "not both"),
        (["--set", "model.backend=unsloth"], "its own vLLM engine"),
        (["--task", "no_such_task"], "no_such_task"),
    ],
)
def test_refusals(dry_run, more, message):
    refused = dry_run("1.5B", "l4", 2, *more)
    assert (refused.returncode, message in refused.stderr) == (2, True)


def test_cards_that_are_not_there_are_refused(machine, cli, tiny, tmp_path):  # noqa: F811
    machine.cards("l4", "l4")
    refused = cli("train", "--model", tiny(), "--gpus", 3, "--output", tmp_path / "run")
    assert (refused.returncode, "this machine shows 2" in refused.stderr) == (2, True)


@pytest.fixture
def launch(machine, tiny, tmp_path, monkeypatch):  # noqa: F811
    machine.cards(*["l4"] * 8)
    package = machine.packages / "apart/vllm/entrypoints/cli"
    package.mkdir(parents=True)
    (package / "main.py").write_text(VLLM)
    machine.package("sitecustomize", source=ONLY_WHERE_NEEDED)
    started = []

    def start(*more, **variables):
        settings = quick_settings(tiny(), train__steps=30, eval__size=2, rollout__max_tokens=3, rollout__max_lag=1)
        settings |= {"train.format_when_wrong": True, "train.save_every": 0, "rollout.num_generations": 2}
        command = [sys.executable, "-m", "fastgrpo", "train", "--config=cpu", f"--output={tmp_path / 'run'}", *more]
        command += [f"--set={key}={value}" for key, value in settings.items()]
        # No card has these names, so torch stays on the CPU.
        variables |= {"CUDA_VISIBLE_DEVICES": "GPU-5abc,GPU-2abc,GPU-7abc", "LAUNCHED_BY": str(tmp_path)}
        with (tmp_path / "stderr").open("w") as stderr:
            options = {"cwd": Path(__file__).parents[2], "env": os.environ | variables, "stderr": stderr}
            started.append(subprocess.Popen(command, **options, start_new_session=True))
        return started[-1]

    yield start
    for process in left_by(tmp_path):
        process.kill()


def left_by(test):
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("LAUNCHED_BY") == str(test)]


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_nothing_outlives_the_command_and_the_run_goes_on(launch, tmp_path):
    run, stderr = tmp_path / "run", tmp_path / "stderr"

    def steps():
        return [line["step"] for line in read_records(run / "metrics.jsonl")]

    assert launch("--gpus=2", BROKEN="1").wait() == 1
    assert "CUDA is out of memory" in stderr.read_text()

    command = launch("--gpus=3", "--replicas=1", "--set=train.shard=true")
    wait_until(lambda: len(steps()) >= 2 or command.poll())
    listening = [each for process in left_by(tmp_path) for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    os.killpg(command.pid, signal.SIGINT)  # as a terminal sends it
    assert command.wait() == 130, stderr.read_text()[-3000:]
    assert not left_by(tmp_path)
    assert (run / f"checkpoints/checkpoint-{steps()[-1]}").exists()
    started = [
        json.loads(line) for line in (run / "replicas/replica-0.log").read_text().splitlines() if line[:1] == "{"
    ]
    assert [each["cards"] for each in started] == ["GPU-2abc", "GPU-7abc"]

    saved = len(steps())
    command = launch("--gpus=2")
    wait_until(lambda: len(steps()) > saved or command.poll())
    os.killpg(command.pid, signal.SIGKILL)
    wait_until(lambda: not left_by(tmp_path))
    assert (run / f"checkpoints/checkpoint-{steps()[-1]}").exists()

    assert launch("--gpus=2").wait() == 0, stderr.read_text()[-3000:]
    assert steps() == list(range(1, 31))
    assert not left_by(tmp_path)

    assert launch("--gpus=2", BROKEN="1").wait() == 0, "a finished run needs no replica"
