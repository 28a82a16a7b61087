"""Which recipe a training command takes, and what follows from it."""

import pytest

from fastgrpo.config import load_config
from fastgrpo.config.load import load_training_config
from fastgrpo.core import hardware
from fastgrpo.core.errors import UserError

WHOLE = {"model.full_finetuning": True, "model.load_in_4bit": False}


@pytest.mark.parametrize("task", [None, "chain_sum"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.steps": 0},
        {"train.steps": 500},
        {"model.name": "owner/other"},
        {"model.max_seq_length": 128},
        {"rollout.max_tokens": 20},
        {"prompt.style": "think"},
        {"task.name": "chain_sum", "task.params.max_terms": 5},
        WHOLE,
    ],
)
def test_no_setting_changes_the_recipe(task, settings):
    config = load_training_config(None, task, settings)
    assert config == load_config("cpu-sums", None, settings)
    assert config.origin.recipe == "cpu-sums"


@pytest.mark.parametrize(
    ("config", "task", "settings"),
    [
        ("cpu", "chain_sum", {}),
        (None, "gcd_easy", {}),
        (None, {"name": "chain_sum"}, {}),
        (None, None, {"task.name": "gcd"}),
        (None, "chain_sum", {"task.data": "a.csv"}),
        (None, None, {"task.mix": ["gcd", "lcm"]}),
        (None, None, {"task.environment_factory": "game.py:Game"}),
    ],
)
def test_another_task_or_recipe_does(config, task, settings):
    assert load_training_config(config, task, settings) == load_config("cpu", task, settings)


def test_so_does_the_device(monkeypatch):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    config = load_training_config(None, "chain_sum", {})
    assert (config, config.origin.recipe) == (load_config(), "gpu")


def test_a_task_of_ones_own_may_name_a_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {steps: 7, seed: 1}")
    task = tmp_path / "task.yaml"
    task.write_text("recipe: {cpu: mine.yaml}\ndata: a.csv\ntrain: {seed: 2}")
    train = load_training_config(None, task, {"task.data": "b.csv"}).train
    assert (train.steps, train.seed) == (7, 2)
    assert load_config(None, task).train.steps == load_config().train.steps
    task.write_text("recipe: cpu-sums\nname: gcd")
    with pytest.raises(UserError, match="recipe should name one for cpu or gpu"):
        load_training_config(None, task, {})


def test_another_task_does_not_get_the_way_that_sums_are_read():
    other = load_config("cpu-sums", "syllogism")
    assert (other.task.extract, other.prompt) == (None, load_config("cpu").prompt)
    assert load_config("cpu-sums", "gcd", {"task.extract": "last_number"}).prompt == load_config("cpu-sums").prompt
    assert load_config("cpu-sums", {"data": "a.csv", "rewards": ["r.py:f"]}).prompt.style == "none"
    # An adapter that was trained without tags is still read without them.
    assert load_config(load_config("cpu-sums").resolved(), "gcd").task.extract == "last_number"


def test_an_adapters_base_wins_over_a_shipped_recipes_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    assert load_training_config(None, None, {"model.adapter": str(tmp_path)}).model.name == "owner/base"


def test_the_earlier_gpu_rate_has_a_recipe():
    assert load_config("gpu-5e-6") == load_config("gpu").updated("train", learning_rate=5e-6)


@pytest.mark.parametrize("recipe", ["gpu", "gpu-5e-6", "t4", "24gb", "80gb"])
def test_full_fine_tuning_does_not_get_an_adapters_rate(recipe):
    config = load_config(recipe, None, WHOLE)
    assert (config.train.learning_rate, config.warm_start.learning_rate, config.rollout.max_lag) == (5e-6, 1e-4, 0)
    assert load_config(recipe, None, {**WHOLE, "rollout.steps_ahead": 2}).rollout.steps_ahead == 2


def test_nor_from_a_recipe_that_starts_from_a_preset():
    config = load_config("cpu-game", None, WHOLE)
    assert (config.train.learning_rate, config.warm_start.learning_rate) == (2e-5, 1e-4)
