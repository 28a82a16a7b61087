import re
import shutil

import pytest

from fastgrpo.config import load_config


@pytest.fixture
def weightless(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def dry_run(cli, weightless, tmp_path):
    def run(*arguments, model=weightless):
        done = cli("train", "--dry-run", "--model", model, "--output", tmp_path / "run", *arguments)
        assert not (tmp_path / "run").exists()
        return done

    return run


def test_it_shows_a_gpu_recipe_without_gpu_or_weights(dry_run, weightless, tmp_path):
    system = "Be\u2028brief\x1b[2J.\nmodel: {name: other}"
    done = dry_run("--config", "t4", "--set", f"prompt.system={system}")
    assert done.returncode == 0, done.stderr
    assert "# | <|im_start|>assistant" in done.stdout
    assert "\x1b" not in done.stdout
    lengths = re.search(r"# chain_sum +(\d+) +(\d+) +(\d+) +0\n", done.stdout)
    assert len(system) < int(lengths[1]) < int(lengths[2]) < int(lengths[3])
    assert "On this CPU, by the portable backend: an estimated" in done.stdout
    assert "On a GPU, by Unsloth with vLLM: an estimated" in done.stdout

    (tmp_path / "again.yaml").write_text(done.stdout)
    expected = load_config("t4", settings={"model.name": str(weightless), "prompt.system": system})
    assert load_config(tmp_path / "again.yaml") == expected


def test_it_shows_where_each_value_came_from(dry_run, weightless, tmp_path):
    system = "Work it out. " * 20 + "Go."
    settings = {"prompt.system": system, "task.params.max_terms": 5, "model.full_finetuning": True}
    done = dry_run("--steps", 2, *(f"--set={key}={value}" for key, value in settings.items()))
    for line in (
        "  steps: 2  # --steps",
        "  name: chain_sum  # cpu-sums.yaml",
        "  # params: cpu-sums.yaml, --set task.params.max_terms",
        "  # system: --set",
        "  learning_rate: 2.0e-05  # derived: full_fine_tuning",
        "  weight_decay: 0.1",
    ):
        assert f"{line}\n" in done.stdout
    assert "--model\n" in done.stdout
    (tmp_path / "again.yaml").write_text(done.stdout)
    expected = load_config("cpu-sums", None, {"model.name": str(weightless), "train.steps": 2, **settings})
    assert load_config(tmp_path / "again.yaml") == expected


def test_a_resumed_runs_values_come_from_its_config(cli, trained_run):
    done = cli("train", "--dry-run", "--output", trained_run.output, "--steps", 9)
    assert "  rank: 4  # the run's config\n" in done.stdout
    assert "  steps: 9  # --steps\n" in done.stdout
    assert "would refuse" not in done.stderr


@pytest.mark.parametrize(("free", "verdict"), [(15000, "It should fit."), (512, "It may not fit.")])
def test_the_estimate_is_held_against_the_card(dry_run, machine, free, verdict):
    machine.cards("t4", free=free)
    done = dry_run("--config", "t4", "--set", "prompt.system=")
    assert done.returncode == 0, done.stderr
    assert re.search(rf"On Tesla T4, .* of the {free / 1024:.1f} that are free. {verdict}", done.stdout)


def test_a_folder_with_another_run_is_a_warning_and_stays_as_it_is(cli, trained_run):
    before = {path: path.stat().st_mtime_ns for path in trained_run.output.rglob("*")}
    done = cli("train", "--dry-run", "--model", "an-owner/a-model", "--output", trained_run.output)
    assert "holds a run with other settings" in done.stderr
    assert {path: path.stat().st_mtime_ns for path in trained_run.output.rglob("*")} == before


def test_a_config_alone_gives_the_estimate(dry_run, weightless):
    for file in set(weightless.iterdir()) - {weightless / "config.json"}:
        file.unlink()
    done = dry_run("--set", "model.backend=unsloth")
    assert done.returncode == 0, done.stderr
    assert "Prompts are unchecked" in done.stderr
    assert "This machine would refuse the run. Unsloth is not installed" in done.stderr
    assert "On a GPU" in done.stdout
    assert "this CPU" not in done.stdout


def test_offline_it_prints_the_config_and_says_what_is_unchecked(dry_run):
    done = dry_run("--config", "80gb", model="an-owner/a-model")
    assert done.returncode == 0, done.stderr
    assert "name: an-owner/a-model" in done.stdout
    assert "are unchecked" in done.stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.max_seq_length=40", "Set model.max_seq_length="),
        ("lora.targets=[q_prog]", "Did you mean 'q_proj'?"),
        ("model.name=/no/such/model", "no model folder"),
        ("model.adapter=/no/such/adapter", "no adapter_config.json"),
    ],
)
def test_what_training_would_refuse_is_refused(dry_run, setting, message):
    done = dry_run("--set", setting)
    assert done.returncode == 2
    assert message in done.stderr


def test_it_warns_of_a_run_with_other_settings_unless_that_is_set_aside(cli, trained_run):
    command = ("train", "--dry-run", "--config", trained_run.output / "config.yaml", "--output", trained_run.output)
    assert "would refuse" not in cli(*command).stderr
    assert "would refuse" in cli(*command, "--set", "lora.rank=2").stderr
    restarted = cli(*command, "--set", "lora.rank=2", "--restart")
    assert (restarted.returncode, "would refuse" in restarted.stderr) == (0, False)
