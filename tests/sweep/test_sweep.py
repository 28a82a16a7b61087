"""Sweeps of a tiny model that answers 8, and can learn to answer 7."""

import gc
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import pytest

import fastgrpo
import fastgrpo.cli
from fastgrpo.backends.portable import loading
from fastgrpo.core.textfiles import read_records
from fastgrpo.rollouts import RolloutWorker
from fastgrpo.runs import RunFolder, Weights
from fastgrpo.sweep.standings import merit
from fastgrpo.training.learner import Learner
from tests.resume.rig import files, outcome, weights
from tests.resume.test_best import ROWS, make_guesser

FIXED = ["rollout.prompts_per_step=2", "rollout.max_tokens=4", "train.warmup=0", "eval.size=6", "lora.alpha=8"]
FIXED += ['prompt.system="It\'s $5, `now`"']
LISTS = ["train.learning_rate=1e-9,0.003", "lora.rank=2,4"]
REWARDS = """
import os, signal

def kill(completions, trainer_state=None, **_):
    if trainer_state and str(trainer_state.global_step) == os.environ.get("KILL_AFTER"):
        os.kill(os.getpid(), signal.SIGKILL)
    return [len(text) / 100 for text in completions]

def make(api_key):
    return kill
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    import fastgrpo.training.trainer  # noqa: F401

    folder = tmp_path_factory.mktemp("a project")
    make_guesser(folder / "model")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row | {"solution": "7"}) + "\n" for row in ROWS))
    (folder / "rewards.py").write_text(REWARDS)
    gc.freeze()  # each stretch collects garbage
    yield folder
    gc.unfreeze()


def test_a_trial_goes_on_with_the_length_that_its_labels_needed(project, cli, tmp_path):
    rows = [{"text": f"Pet {n}", "label": ("cat", "guinea_pig_of_the_andes")[n % 2]} for n in range(30)]
    (tmp_path / "pets.json").write_text(json.dumps(rows))
    given = ["--task", tmp_path / "pets.json", "--model", project / "model", "--output", tmp_path / "sweep"]
    settings = ["lora.rank=2,4", "eval.size=2", "eval.every=1", "rollout.prompts_per_step=1"]
    ended = cli("sweep", *given, "--steps", 2, *(f"--set={each}" for each in settings))
    assert "Skill by class" in ended.stdout
    assert Weights.find(tmp_path / "sweep").run.load_config().rollout.max_tokens > 16


def arguments(project, output, *assignments, steps=6):
    given = ["sweep", "--config", "cpu", "--task", project / "rows.jsonl", "--model", project / "model"]
    given += ["--steps", steps, "--output", output]
    return [*map(str, given), *(f"--set={each}" for each in (*FIXED, *assignments))]


@pytest.fixture(scope="module")
def swept(project):
    """A finished sweep with two seeds, with its loads and the questions that each rate was asked outside training."""
    loads, asked = [], []
    load, rollout = loading.load_pretrained, RolloutWorker.rollout

    def noting(worker, prompts, *more, **options):
        asked.append((worker.renderer.config, {prompt.problem.question for prompt in prompts}))
        return rollout(worker, prompts, *more, **options)

    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as printed:
        patch.setattr(loading, "load_pretrained", lambda *more, **options: loads.append(1) or load(*more, **options))
        patch.setattr(RolloutWorker, "rollout", noting)
        patch.setattr(
            sys, "argv", ["fastgrpo", *arguments(project, project / "swept", *LISTS), "--seeds=0,1", "--json"]
        )
        with pytest.raises(SystemExit, match="0"):
            fastgrpo.cli.main()
    return SimpleNamespace(output=project / "swept", loads=len(loads), asked=asked, **json.loads(printed.getvalue()))


def test_the_laggards_are_dropped_early_on_one_loaded_model(swept):
    shown = [(each["values"]["train.learning_rate"], each["outcome"], each["step"]) for each in swept.settings]
    assert shown == [("0.003", "winner", 6), ("0.003", "dropped", 4), ("1e-9", "dropped", 2), ("1e-9", "dropped", 2)]
    for each in swept.settings:
        assert [RunFolder(swept.output / name).last_step for name in each["trials"]] == [each["step"]] * 2
    assert swept.loads == 1
    assert not list(swept.output.rglob("set-aside-*"))
    assert (swept.output / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert all(name in (swept.output / "report.html").read_text() for name in swept.settings[-1]["trials"])


def test_only_the_winner_meets_held_out_problems_and_step_0_is_measured_once(swept):
    held_out = {record["question"] for record in read_records(Weights.find(swept.output).path / "eval_problems.jsonl")}
    assert len(held_out) == 6
    met = {(config.train.learning_rate, config.lora.rank) for config, questions in swept.asked if questions & held_out}
    assert met == {(0.003, int(swept.settings[0]["values"]["lora.rank"]))}
    assert list(swept.evaluations) == swept.settings[0]["trials"]
    validations = [questions for _, questions in swept.asked if not questions & held_out]
    assert len(validations) == 1 + 2 * (4 + 2 + 1) + 2  # the last two compare each seed's best weights with its last


def test_the_winners_command_gives_its_weights(swept, cli):
    echo = "printf '%s\\0' " + swept.command
    words = subprocess.run(["bash", "-c", echo], capture_output=True, text=True, check=True).stdout.split("\0")[1:-1]
    assert cli(*words).returncode == 0
    winner = Weights.find(swept.output).path
    assert str(winner) == swept.winner
    assert outcome(swept.output.with_name("swept-winner")) == outcome(winner)


def test_a_finished_sweep_loads_nothing_and_another_is_refused(swept, project, cli, monkeypatch, tmp_path):
    output = shutil.copytree(swept.output, tmp_path / "copy")
    (output / "sweep.png").write_text("mine")
    monkeypatch.setattr(loading, "load_pretrained", None)
    again = cli(*arguments(project, output, *LISTS, "train.save_every=1"), "--seeds=0,1")
    assert "mean over 2 seeds" in again.stdout
    assert (output / "set-aside-1/sweep.png").read_text() == "mine"
    before = files(output)
    other = cli(*arguments(project, output, *LISTS, "train.beta=0.1"), "--seeds=0,1")
    assert (other.returncode, "holds another sweep" in other.stderr, files(output)) == (2, True, before)


def test_a_restart_sets_the_sweep_aside_and_warm_starts_work(swept, project, cli, tmp_path):
    output = shutil.copytree(swept.output, tmp_path / "copy")
    warm = ["warm_start.steps=0,2", "task.solution_column=solution", "warm_start.learning_rate=0.05"]
    result = json.loads(cli(*arguments(project, output, *warm, steps=2), "--restart", "--json").stdout)
    assert weights(Weights.find(output / "set-aside-1").path) == weights(Weights.find(swept.output).path)
    firsts = [read_records(path)[0]["tasks"] for path in output.glob("*/validation.jsonl")]
    assert firsts[0] != firsts[1]
    assert cli(*shlex.split(result["command"])[1:]).returncode == 0
    assert weights(tmp_path / "copy-winner") == weights(Weights.find(output).path)


@pytest.mark.parametrize("step", [1, 5])
def test_a_trial_that_diverges_is_dropped_even_from_the_lead(project, cli, tmp_path, monkeypatch, step):
    take_step = Learner.step

    def ruining(learner, events):
        metrics = take_step(learner, events)
        if learner.trainer.run_config.train.learning_rate > 1e-6 and learner.version == step + 1:
            learner.backend.trainable_parameters[0].data.fill_(float("inf"))
        return metrics

    monkeypatch.setattr(Learner, "step", ruining)
    result = json.loads(cli(*arguments(project, tmp_path, "train.learning_rate=0.003,1e-9"), "--json").stdout)
    assert [(each["trials"][0][0], each["outcome"]) for each in result["settings"]] == [
        ("2", "winner"),
        ("1", "diverged"),
    ]
    assert [path.parent.name[0] for path in tmp_path.glob("*/eval.json")] == ["2"]


@pytest.mark.slow
def test_a_killed_sweep_ends_as_an_undisturbed_one_and_shows_no_secret(project, cli, tmp_path, monkeypatch):
    secret = "sk-" + "a1B2" * 8
    reward = json.dumps([{"function": f"{project}/rewards.py:make", "args": {"api_key": secret}}])
    given = [f"task.rewards={reward}", *LISTS, "model.dtype=float32", "rollout.max_lag=2"]
    command = [sys.executable, "-m", "fastgrpo", *arguments(project, tmp_path / "killed", *given)]
    killed = subprocess.run(command, env=os.environ | {"KILL_AFTER": "3"}, capture_output=True, check=False)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(fastgrpo.UserError, match="no winner yet"):
        Weights.find(tmp_path / "killed")

    runs = [cli(*arguments(project, tmp_path / name, *given), "--json") for name in ("killed", "whole")]
    resumed, whole = (json.loads(run.stdout) for run in runs)
    assert runs[0].stderr.count("until step 2") == 0 < runs[1].stderr.count("until step 2")
    assert (resumed["settings"], resumed["evaluations"]) == (whole["settings"], whole["evaluations"])
    winner = Weights.find(tmp_path / "killed").path
    assert outcome(winner) == outcome(Weights.find(tmp_path / "whole").path)

    assert not any(secret.encode() in content for content in files(tmp_path).values())
    assert secret not in runs[0].stdout + runs[0].stderr
    monkeypatch.setenv("FASTGRPO_TASK_REWARDS_0_ARGS_API_KEY", secret)
    assert cli(*shlex.split(resumed["command"])[1:]).returncode == 0
    assert weights(tmp_path / "killed-winner") == weights(winner)


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["lora.rank=4,0"], "With lora.rank=0: lora.rank should be greater"),
        (["lora.rnak=4,8"], "Did you mean 'lora.rank'"),
        (["train.learning_rate=1e-3,0.001"], "are the same setting"),
        (["lora.rank=4,4"], "are the same setting"),
        (["lora.targets=[attention],[nothing]"], "With lora.targets=[nothing]"),
        (["prompt.shots=0,1000"], "With prompt.shots=1000"),
        (["warm_start.batch_size=2,4"], "no effect without warm_start.steps"),
        (["rollout.temperature=0.5,1", "eval.samples=2"], "Set eval.temperature"),
        (["lora.rank=4,8", "train.seed=1,1"], "seed is given twice"),
        (["lora.rank=4,8", "eval.every=0"], "chooses by validation"),
        (["lora.rank=4,8", "eval.target=0.5"], "cannot take eval.target"),
        (["lora.rank=4,8", "train.minutes=5"], "cannot take train.minutes"),
        (["train.updates_per_batch=1,2", "train.epochs=1"], "different numbers of steps"),
    ],
)
def test_a_bad_combination_is_refused_before_any_work(project, cli, tmp_path, monkeypatch, assignments, message):
    monkeypatch.setattr(loading, "load_pretrained", None)
    result = cli(*arguments(project, tmp_path / "sweep", *assignments))
    assert (result.returncode, files(tmp_path)) == (2, {})
    assert message in result.stderr


@pytest.mark.parametrize("name", ["sweep.json", "sweep.png", "report.html", "1-rank=4/notes.txt"])
def test_the_users_files_are_not_written_over(project, cli, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    result = cli(*arguments(project, tmp_path, "lora.rank=4,8"), "--restart")
    assert (result.returncode, list(files(tmp_path).values())) == (2, [b"{}"])


def test_a_dry_run_shows_that_six_settings_take_well_under_half_the_steps(project, cli, tmp_path):
    given = arguments(project, tmp_path / "sweep", "train.learning_rate=1e-4,3e-4,1e-3", "lora.rank=4,8", steps=100)
    plan = json.loads(cli(*given, "--dry-run", "--json").stdout)
    assert [tuple(each.values()) for each in plan["schedule"]] == [(20, 6), (40, 3), (60, 2), (100, 1)]
    assert "260 steps, of the 600" in cli(*given, "--dry-run").stdout
    assert not list(tmp_path.iterdir())


def test_settings_rank_by_their_mean_and_then_by_reward(tmp_path):
    def setting(name, *seeds):
        trials = [SimpleNamespace(folder=RunFolder(tmp_path / f"{name}{seed}")) for seed in range(len(seeds))]
        for trial, (score, reward) in zip(trials, seeds, strict=True):
            trial.folder.path.mkdir()
            record = {"step": 2, "score": score, "tasks": {"task": {"reward": reward}}}
            trial.folder.validation.write_text(json.dumps(record) + "\n")
        return merit(trials, 2)

    lucky, steady = setting("lucky", (0.9, 2), (0.1, 0)), setting("steady", (0.6, 0), (0.6, 0))
    assert lucky < steady
    assert setting("plain", (0.1, 0.1), (0.2, 0.1)) < setting("tidy", (0.15, 0.3), (0.15, 0.3))
