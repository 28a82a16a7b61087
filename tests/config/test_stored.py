"""A resumed run takes its stored config in place of the shipped layers."""

import pytest

import fastgrpo
from fastgrpo.api import plan_training
from fastgrpo.config import load_config, presets
from fastgrpo.config.task import HARDER_SUMS
from fastgrpo.core import hardware
from fastgrpo.core.errors import UserError
from fastgrpo.runs.changes import check_unchanged
from fastgrpo.runs.digests import Digests
from fastgrpo.runs.folder import RunFolder
from tests.resume.rig import ROWS, Crash, During, crash, noisy, outcome

UNTUNED = {"train.learning_rate": 5e-6, "rollout.max_lag": 0, "rollout.num_generations": 6}


@pytest.fixture
def store(tmp_path):
    """Makes a run that has begun. Without `recipe`, it is one of a release that did not store the name."""

    def write(config, recipe=None):
        RunFolder(tmp_path).start(config, {"recipe": recipe} if recipe else {}, Digests({}, {}))
        (tmp_path / "metrics.jsonl").write_text('{"step": 1, "rollout_seconds": 1}\n')
        return config

    return write


@pytest.fixture
def resume(tmp_path):
    def plan(config=None, task=None, settings=None, model=None, steps=None):
        resolved, _ = plan_training(config, task, model, tmp_path, steps, settings)
        check_unchanged(RunFolder(tmp_path), resolved)
        return resolved

    return plan


@pytest.mark.parametrize("recipe", ["gpu", "gpu-5e-6", "t4", "24gb", "80gb", "cpu-sums", "cpu-needle"])
@pytest.mark.parametrize("stores_name", [False, True])
def test_a_run_keeps_the_values_that_its_recipe_had(store, resume, recipe, stores_name):
    began = store(load_config(recipe, None, UNTUNED), recipe if stores_name else None)
    assert began != load_config(recipe)
    assert resume(recipe) == resume(presets.find("configs", recipe)) == began


@pytest.mark.parametrize("settings", [{}, {"task.params.max_terms": 3}, {"model.max_seq_length": 160}])
def test_a_run_on_the_plain_defaults_resumes_with_the_command_that_began_it(store, resume, settings):
    began = store(load_config(None, "chain_sum", {"model.name": "owner/other", **settings}))
    assert resume(None, "chain_sum", settings, "owner/other") == began
    assert resume(None, None, settings, "owner/other") == began


def test_so_does_a_gpu_run_that_named_no_recipe(store, resume, monkeypatch):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    began = store(load_config(None, "gcd", UNTUNED))
    assert resume(None, "gcd") == resume() == began
    assert set(resume().origin.kept) >= UNTUNED.keys()


def test_a_derived_value_is_kept_too(store, resume):
    store(load_config(None, "gsm8k", {"train.learning_rate": 3e-4}))
    assert resume(None, "gsm8k").train.learning_rate == 3e-4


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ({"config": "gpu"}, "lora.rank"),
        ({"task": "gcd"}, "task.label"),
        ({"task": "lcm_easy"}, "task.name"),
        ({"settings": {"task.data": "a.csv"}}, "task.data"),
        ({"settings": {"task.params.max_value": 7}}, "task.params"),
        ({"settings": {"train.seed": 1}}, "train.seed"),
        ({"model": "owner/other"}, "model.name"),
    ],
)
def test_another_recipe_task_or_typed_value_is_refused(store, resume, command, key):
    store(load_config("t4", "gcd_easy"), "t4")
    with pytest.raises(UserError, match=f"other settings:(?s:.*){key}"):
        resume(**command)


def test_without_a_stored_name_a_recipe_must_have_the_runs_model_and_task(store, resume):
    store(load_config("t4"))
    for recipe in ("24gb", "cpu-needle"):
        with pytest.raises(UserError, match="other settings"):
            resume(recipe)


def test_a_file_of_a_recipes_name_is_the_users(store, resume, tmp_path):
    own = tmp_path / "t4.yaml"
    own.write_text("train: {learning_rate: 7e-5}\nrollout: {max_tokens: 9}")
    began = store(load_config(own, "gsm8k"), "t4.yaml")
    assert resume(own, "gsm8k") == began
    own.write_text("train: {learning_rate: 8e-5}")
    with pytest.raises(UserError, match=r"train\.learning_rate"):
        resume(own, "gsm8k")


def test_the_steps_are_the_runs_unless_they_are_given(store, resume):
    store(load_config(None, "palindrome", {"train.steps": 7, "train.epochs": 2}))
    assert (resume().train.steps, resume().train.epochs) == (7, 2)
    assert (resume(steps=9).train.steps, resume(steps=9).train.epochs) == (9, None)


def test_a_run_keeps_the_difficulty_that_it_found(store, resume):
    began = store(load_config("gpu").updated("task", params=HARDER_SUMS[1]), "gpu")
    assert resume("gpu") == resume("gpu", None, {"task.params": {}}) == began


def test_a_presets_files_follow_the_installation(store, resume):
    today = load_config(None, "palindrome")
    store(today.updated("task", data="/an/earlier/installation/palindrome.csv"))
    assert resume(None, "palindrome") == today


def test_the_folder_alone_sends_nothing_out_and_runs_no_code_of_others(store, resume, tmp_path):
    outgoing = {"hub.repo": "a/b", "tracking.tool": "wandb"}
    store(load_config("cpu", None, {**outgoing, "model.trust_remote_code": True}))
    config = tmp_path / "config.yaml"
    assert "servers: []" in config.read_text()
    config.write_text(config.read_text().replace("servers: []", "servers: ['http://localhost:9']"))
    assert resume() == load_config("cpu")

    settings = {"task.rewards": ["/elsewhere/theirs.py:reward"]}
    began = store(load_config("cpu", None, settings))
    assert resume() == began
    config.write_text(config.read_text().replace("signatures:", "others:"))
    with pytest.raises(UserError, match="not known to have trained with"):
        resume()
    assert resume(None, None, settings) == began


@pytest.mark.parametrize("spelling", ["theirs.py:reward", "/elsewhere/../elsewhere/theirs.py:reward"])
def test_nor_code_under_another_spelling_of_its_path(store, resume, tmp_path, spelling):
    store(load_config("cpu", None, {"task.rewards": ["/elsewhere/theirs.py:reward"]}))
    config = tmp_path / "config.yaml"
    text = config.read_text().replace("signatures:", "others:")
    config.write_text(text.replace("/elsewhere/theirs.py:reward", spelling))
    with pytest.raises(UserError, match=r"task\.rewards"):
        resume()


@pytest.mark.parametrize("key", ["model.name", "teacher.model"])
def test_trust_in_a_models_code_is_for_the_models_that_the_command_names(store, resume, key):
    store(load_config("cpu", None, {key: "owner/theirs"}))
    trusting = {"model.trust_remote_code": True}
    with pytest.raises(UserError, match=key):
        resume(None, None, trusting)
    assert resume(None, None, {key: "owner/theirs", **trusting}).model.trust_remote_code


def test_an_eval_setting_that_the_runs_rule_out_does_not_bring_back_the_recipe(store, resume):
    store(load_config("cpu", None, {"train.steps": 7, "eval.keep": "best"}), "cpu")
    with pytest.raises(UserError, match=r"eval\.keep=best needs validation"):
        resume("cpu", None, {"eval.size": 0})
    assert resume("cpu", None, {"eval.size": 0, "eval.keep": "last"}).train.steps == 7


def test_an_older_run_resumes_with_the_same_call_and_a_restart_is_tuned(tiny, tmp_path, capfd):
    settings = {"model.name": str(tiny()), "task.data": ROWS, "task.rewards": [noisy], "eval.size": 0}
    settings |= {"train.steps": 3, "train.save_every": 1, "rollout.max_tokens": 3, "prompt.style": "none"}
    older = {"lora.targets": None, "rollout.num_generations": 8, "train.learning_rate": 3e-4, "train.warmup": 0.1}
    capfd.readouterr()
    whole = fastgrpo.train("cpu-needle", output=tmp_path / "whole", settings=settings | older)
    assert capfd.readouterr().err.startswith("Recipe: cpu-needle.\n")
    with pytest.raises(Crash):
        fastgrpo.train("cpu-needle", output=tmp_path / "run", settings=settings | older, callbacks=[During(2, crash)])
    resumed = fastgrpo.train("cpu-needle", output=tmp_path / "run", settings=settings)
    assert f"The run keeps its own {', '.join(older)}." in capfd.readouterr().err
    assert outcome(resumed.output) == outcome(whole.output)
    assert RunFolder(resumed.output).provenance()["recipe"] == "cpu-needle"
    restarted, _ = plan_training("cpu-needle", None, None, tmp_path / "run", None, settings, restart=True)
    assert restarted.train == load_config("cpu-needle", None, settings).train
