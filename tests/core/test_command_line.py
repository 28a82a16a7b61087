import json
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from fastgrpo.core.textfiles import read_records
from fastgrpo.runs.weights import Weights
from tests.tiny import quick_settings

HEAVY = {"torch", "transformers", "trl", "peft", "datasets", "reasoning_gym", "scipy", "matplotlib", "pandas"}


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def test_train_prints_results_on_stdout_and_progress_on_stderr(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished = cli("train", "--config", "cpu", "--task", "chain_sum", *flags(quick_settings(tiny())))
    assert finished.returncode == 0
    assert finished.stdout.startswith("chain_sum: 8 problems")
    assert all(word in finished.stdout for word in ("base", "trained", "lenient accuracy", "gain"))
    assert all(word in finished.stderr for word in ("ETA", "accuracy", "reward", "signal", "tokens/s"))

    run = tmp_path / "outputs" / "chain_sum"
    names = {"config.yaml", "adapter_model.safetensors", "tokenizer.json", "eval.json", "report.html"}
    assert names <= {path.name for path in run.iterdir()}
    metrics = read_records(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert len(read_records(run / "rollouts.jsonl")) == 3 * 4 * 8

    assert cli("train", "--config", run / "config.yaml", "--output", "again").returncode == 0
    assert (tmp_path / "again/adapter_model.safetensors").read_bytes() == (
        run / "adapter_model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--task", "chain_sun"], "'chain_sum'"),
        (["train", "--set", "task.params.max_term=3"], "'max_terms'"),
        (["train", "--set", "train.learning_rat=1"], "'train.learning_rate'"),
        (["train", "--steps", "-1"], "train.steps"),
        (["train", "--config", "cpu", "--steps", "0"], "train.steps"),
        (["train", "--config", "cpus"], "'cpu'"),
        (["train", "--model", "nobody/nothing"], "nobody/nothing"),
        (["train", "--model", "./no/such/folder"], "no/such/folder"),
        (["train", "--output", "file/run"], "Cannot write to file/run"),
        (["train", "--set", "model.adapter=nowhere"], "nowhere"),
        (["train", "--set", "model.full_finetuning=true", "--set", "model.load_in_4bit=true"], "4-bit"),
        (["train", "--set", "model.backend=unsloth"], "portable"),
        (["train", "--set", "model.attention=flash_attention_2"], "flash-attn"),
        (["eval", "--adapter", "nowhere"], "nowhere"),
        (["eval", "--adapter", "."], "no adapter"),
        (["eval"], "--adapter"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    finished = cli(*arguments)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert message in finished.stderr
    assert re.fullmatch(r"(Recipe: [\w-]+\.\n)?Error: .*\n", finished.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_version(cli):
    finished = cli("--version")
    assert (finished.returncode, finished.stdout) == (0, f"fastgrpo {metadata.version('fastgrpo')}\n")


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["train", "--set", "train.step=1"], ["eval", "--adapter", "x"]]
)
def test_help_and_config_errors_need_no_heavy_import(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fastgrpo", *arguments]
    stderr = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    imported = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "typer" in imported
    assert not imported & HEAVY


def test_a_full_fine_tune_and_a_starting_adapter(cli, tiny, trained_run, tmp_path):
    ways = {"full": {"model__full_finetuning": True}, "warm": {"model__adapter": trained_run.output}}
    for name, way in ways.items():
        settings = quick_settings(tiny(), train__beta=0.1, train__updates_per_batch=2, train__steps=4, **way)
        assert cli("train", "--config", "cpu", "--output", tmp_path / name, *flags(settings)).returncode == 0
        metrics = read_records(tmp_path / name / "metrics.jsonl")
        assert metrics[0]["kl"] < 1e-9 < metrics[1]["kl"]
        assert ["accuracy" in step for step in metrics] == [True, False, True, False]
        again = json.loads(cli("eval", "--adapter", tmp_path / name, "--json").stdout)
        assert again == json.loads((tmp_path / name / "eval.json").read_text())


def test_a_readme_in_the_output_folder_is_not_overwritten(cli, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    finished = cli("train", "--output", tmp_path)
    assert finished.returncode == 2
    assert "README.md" in finished.stderr


def test_a_parent_gives_its_run_and_not_a_newer_export(trained_run, tiny, tmp_path):
    shutil.copytree(trained_run.output, tmp_path / "run")
    shutil.copytree(tiny(), tmp_path / "merged", copy_function=shutil.copyfile)
    assert Weights.find(tmp_path).path == tmp_path / "run"


@pytest.mark.parametrize("name", ["lab.json", "lab.png"])
def test_the_lab_replaces_only_its_own_files(cli, tmp_path, name):
    command = ("lab", "--seeds", 0, "--betas", 0, "--rounds", 1, "--output", tmp_path)
    (tmp_path / name).write_text("[1]")
    assert (cli(*command).returncode, (tmp_path / name).read_text()) == (2, "[1]")
    (tmp_path / name).unlink()
    assert [cli(*command).returncode for _ in range(2)] == [0, 0]


def test_a_terminal_that_lacks_a_letter_gets_its_escape(cli, tmp_path, monkeypatch):
    (tmp_path / "p.csv").write_text("prompt,answer\n" + "".join(f"Łódź {n},{n}\n" for n in range(9)), "utf-8")
    with (tmp_path / "out").open("w", encoding="ascii") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert cli("tasks", tmp_path / "p.csv").returncode == 0
    assert r"\u0141\xf3d\u017a" in (tmp_path / "out").read_text()
