"""Recipes that were tuned after a release."""

import pytest

import fastgrpo
from fastgrpo.api import plan_training
from fastgrpo.config import first_run, load_config, presets
from fastgrpo.config.earlier import EARLIER_RECIPES
from fastgrpo.core import hardware
from tests.resume.rig import ROWS, Crash, During, crash, noisy, outcome

TUNED = [(release, recipe) for release, recipes in EARLIER_RECIPES.items() for recipe in recipes]


@pytest.mark.parametrize(("release", "recipe"), TUNED)
def test_a_stored_run_keeps_its_recipes_values(release, recipe):
    today, earlier = load_config(recipe), load_config(recipe, as_of=release)
    assert today != earlier
    for reference in (recipe, presets.find("configs", recipe)):
        assert first_run.load_training_config(reference, None, {}) == today
        for config in (today, earlier):
            assert first_run.load_training_config(reference, None, {}, config.resolved()) == config


def test_so_does_the_default_run_on_a_cpu():
    for config in (load_config("cpu-sums", "chain_sum", as_of="76c334b"), load_config("cpu", "chain_sum")):
        assert first_run.load_training_config(None, "chain_sum", {}, config.resolved()) == config


def test_settings_that_only_one_version_of_a_recipe_allows_do_not_hide_it():
    short = {"model.max_seq_length": 160}
    today = load_config("cpu-sums", None, short)
    assert first_run.load_training_config("cpu-sums", None, short, today.resolved()) == today
    earlier = load_config("cpu-sums", as_of="76c334b")
    stored = earlier.updated("train", micro_batch_tokens=128).resolved()
    assert first_run.load_training_config(None, None, {}, stored) == earlier


def test_so_does_a_gpu_run_that_named_no_recipe(monkeypatch):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    stored = load_config(task="gcd", settings={"train.learning_rate": 5e-6, "rollout.steps_ahead": 1}).resolved()
    assert first_run.load_training_config(None, "gcd", {}).train.learning_rate == 1e-5
    assert first_run.load_training_config(None, "gcd", {}, stored).resolved() == stored
    assert (
        first_run.load_training_config(None, "gcd", {"train.learning_rate": 1e-4}, stored).train.learning_rate == 1e-4
    )


def test_a_file_of_the_same_name_is_not_taken_for_the_recipe(tmp_path):
    (own := tmp_path / "t4.yaml").write_text("train: {learning_rate: 7e-5}\n")
    assert load_config(own, as_of="234a9ca").train.learning_rate == 7e-5


def test_the_earlier_gpu_rate_has_a_recipe():
    assert load_config("gpu-5e-6") == load_config("gpu").updated("train", learning_rate=5e-6)


def test_full_fine_tuning_does_not_get_an_adapters_rate():
    whole = {"model.full_finetuning": True, "model.load_in_4bit": False}
    assert load_config("t4", None, whole).train.learning_rate == 5e-6


def test_an_older_run_resumes_with_the_same_call_and_a_restart_is_tuned(tiny, tmp_path):
    settings = {"model.name": str(tiny()), "task.data": ROWS, "task.rewards": [noisy], "eval.size": 0}
    settings |= {"train.steps": 3, "train.save_every": 1, "rollout.max_tokens": 3, "prompt.style": "none"}
    recipe = EARLIER_RECIPES["234a9ca"]["cpu-needle"]
    older = {f"{name}.{key}": value for name, own in recipe.items() for key, value in own.items()}
    whole = fastgrpo.train("cpu-needle", output=tmp_path / "whole", settings=settings | older)
    with pytest.raises(Crash):
        fastgrpo.train("cpu-needle", output=tmp_path / "run", settings=settings | older, callbacks=[During(2, crash)])
    resumed = fastgrpo.train("cpu-needle", output=tmp_path / "run", settings=settings)
    assert outcome(resumed.output) == outcome(whole.output)
    restarted, _ = plan_training("cpu-needle", None, None, tmp_path / "run", None, settings, restart=True)
    assert restarted.train == load_config("cpu-needle", None, settings).train
