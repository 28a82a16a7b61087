"""A run's code is run only for the user who trained with it, or who allows it."""

import shutil
import sys

import pytest

import fastgrpo
from fastgrpo.config import yaml_files
from fastgrpo.evaluation.plan import plan_evaluation
from fastgrpo.export import export_model
from tests.resume.rig import table_settings

CODE = """
from pathlib import Path
Path(__file__).with_name("ran").touch()

def find(text):
    return text

def length(completions, **_):
    return [len(text) for text in completions]
"""
JUDGE = {"function": "fastgrpo.rewards.judge:Judge", "args": {"base_url": "http://127.0.0.1:9", "api_key_env": "A"}}
REFUSAL = "not known to have trained with"


def own_settings(model, project):
    code = {"task__rewards": [f"{project}/own.py:length"], "task__extract": f"{project}/own.py:find"}
    return table_settings(model, task__data=str(project / "sums.csv"), train__steps=1, **code)


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "own.py").write_text(CODE)
    (project / "sums.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(20)))
    fastgrpo.train(output=project / "run", settings=own_settings(tiny(), project))
    return project


@pytest.fixture
def project(original, tmp_path):
    """The project, moved."""
    moved = shutil.copytree(original, tmp_path / "project", ignore=shutil.ignore_patterns("ran"))
    config = moved / "run/config.yaml"
    config.write_text(config.read_text().replace(str(original), str(moved)))
    return moved


@pytest.fixture
def stranger(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def edit(run, **sections):
    content = yaml_files.read_mapping(run / "config.yaml")
    for name, values in sections.items():
        content[name] |= values
    content["provenance"] = {key: value for key, value in content["provenance"].items() if value is not None}
    (run / "config.yaml").write_text(yaml_files.dump(content))


def plan(run, task=None, suite=None, **settings):
    return plan_evaluation(run, task, suite, {key.replace("__", "."): value for key, value in settings.items()})


def test_no_command_runs_a_strangers_code_unasked(project, stranger, cli):
    run, config, data = project / "run", project / "run/config.yaml", project / "sums.csv"
    export_model(run, format="merged", output=project / "without code")
    (run / "prompt.json").unlink()  # an export then has to open the task
    for command in (
        ["eval", "--adapter", run],
        ["eval", "--adapter", run / "checkpoints/checkpoint-1", "--suite", "quick", "--dry-run"],
        ["eval", "--adapter", run, "--lm-eval", "gsm8k"],
        ["chat", "--adapter", project],
        ["generate", data, "--adapter", run],
        ["export", run, "--format", "merged", "--output", project / "merged"],
        ["train", "--config", config, "--output", run],
        ["train", "--config", config, "--dry-run"],
        ["probe", "--set", f"model.adapter={run}"],
        ["tasks", "--config", config],
        ["score", data, "--config", config],
    ):
        ended = cli(*command)
        assert (ended.returncode, REFUSAL in ended.stderr) == (2, True), command
    assert cli("report", run).returncode == cli("rollouts", run).returncode == 0
    assert not (project / "ran").exists()
    assert cli("eval", "--adapter", run, "--size", 2, "--trust-remote-code").returncode == 0
    assert (project / "ran").exists()


def test_a_strangers_reward_is_no_obstacle_where_nothing_is_scored(project, stranger):
    edit(project / "run", task={"extract": None})
    fastgrpo.generate(["1 + 1"], project / "run")
    export_model(project / "run", format="merged", output=project / "merged")
    assert not (project / "ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"trust_remote_code": True}},
        {"task": {"extract": "os:system"}},
        {"task": {"match": "../own.py:find"}},
        {"task": {"transform": "../own.py:find"}},
        {"task": {"solution_writer": "../own.py:find"}},
        {"task": {"tools": ["python"]}},
        {"task": {"environment_factory": "../own.py:find"}},
        {"task": {"data": None, "name": "some.pickle:sums"}},
        {"task": {"data": None, "environment": "openenv:http://127.0.0.1:9"}},
        {"task": {"data": None, "mix": [{"name": "gcd", "rewards": ["../own.py:find"]}]}},
        {
            "task": {"data": None, "name": "x.py:SomeoneElsesTask"},
            "prompt": {"template_args": {"password": "py:SomeoneElsesTask"}},
        },
        {"task": {"rewards": [JUDGE]}},
        {"task": {"rewards": [{"function": "../own.py:length", "args": {"other": 1}}]}},
    ],
    ids=str,
)
def test_code_that_was_added_to_ones_own_run_is_refused(project, change):
    plan(project / "run")
    edit(project / "run", **change)
    with pytest.raises(fastgrpo.UserError, match=REFUSAL):
        plan(project / "run")


def test_moved_code_is_refused_if_a_module_beside_it_has_changed(project):
    (project / "helper.py").touch()
    with pytest.raises(fastgrpo.UserError, match=REFUSAL):
        plan(project / "run")


def test_ones_own_code_may_be_edited_or_moved_but_not_both(original, project):
    plan(project / "run")
    (project / "own.py").write_text(CODE + "\n# edited\n")
    with pytest.raises(fastgrpo.UserError, match=REFUSAL):
        plan(project / "run")
    edit(project / "run", task={"rewards": [f"{original}/own.py:length"], "extract": None})
    (original / "own.py").write_text(CODE + "\n# edited\n")
    try:
        plan(project / "run")
    finally:
        (original / "own.py").write_text(CODE)


def test_a_secret_among_the_arguments_is_no_part_of_the_signature(tiny, tmp_path):
    (tmp_path / "own.py").write_text(CODE + "def make(api_key, url):\n    return length\n")
    args = {"api_key": "made-up-for-this-test", "url": "https://me:made-up-password@example.invalid"}
    rewards = [{"function": f"{tmp_path}/own.py:make", "args": args}]
    run = fastgrpo.train(
        output=tmp_path / "run", settings=table_settings(tiny(), task__rewards=rewards, train__steps=1)
    )
    assert plan(run.output).config.task.rewards[0].args == args


def test_code_that_the_user_names_or_replaces_is_allowed(project, stranger):
    plan(project / "run", task__rewards=[f"{project}/own.py:length"], task__extract=None)


def test_repeating_the_training_command_on_another_machine_makes_the_run_ones_own(project, stranger, tiny):
    fastgrpo.train(output=project / "run", settings=own_settings(tiny(), project))
    plan(project / "run")


def test_a_run_from_before_signatures_is_ones_own_where_it_was_trained(project, stranger):
    run = project / "run"
    edit(run, provenance={"signatures": None})
    plan(run)
    shutil.copy(project / "own.py", run)
    for extract in ("../own.py:find", f"{run}/own.py:find", "os:system", f"{shutil.__file__}:rmtree"):
        edit(run, task={"extract": extract})
        with pytest.raises(fastgrpo.UserError, match=REFUSAL):
            plan(run)
    edit(run, task={"extract": None}, provenance={"folder": sys.prefix})
    with pytest.raises(fastgrpo.UserError, match=REFUSAL):
        plan(run)
