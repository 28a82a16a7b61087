import subprocess
import sys
from functools import partial

import pytest

from fastgrpo.config import load_config, presets, yaml_files
from fastgrpo.config.settings import parse_settings
from fastgrpo.core.errors import UserError

TABLE = {"data": "a.csv", "prompt_column": "q", "rewards": ["r.py:f"], "size": 9}


def test_later_layers_win_key_by_key():
    recipe = {"train": {"steps": 1, "seed": 1, "warmup": 1}, "lora": None}
    config = load_config(recipe, {"task": "gcd", "train": {"steps": 2, "seed": 2}}, {"train.steps": 3})
    assert (config.train.warmup, config.train.seed, config.train.steps) == (1, 2, 3)
    assert (config.task.name, config.lora) == ("gcd", load_config().lora)


def test_params_belong_to_their_task():
    defaults = load_config().task.params
    assert defaults
    assert load_config(task="chain_sum").task.params == defaults
    assert load_config(settings={"task.params.max_terms": 5}).task.params == defaults | {"max_terms": 5}
    assert load_config(task={"params": {"max_terms": 5}}).task.params == {"max_terms": 5}
    for other in ("gcd", "a.csv", TABLE, {"mix": ["gcd", {"data": "a.csv"}]}):
        assert not any(part.params for part in load_config(task=other).task.parts)


def test_columns_and_rewards_stay_for_new_data_but_not_for_a_new_task():
    same = load_config({"task": TABLE}, "b.csv").task
    assert (same.title, same.prompt_column, len(same.rewards)) == ("b", "q", 1)
    assert load_config({"task": TABLE}, "gcd").task == load_config(task="gcd").task
    assert load_config({"task": TABLE}, "palindrome").task == load_config(task="palindrome").task
    assert load_config({"task": {"rewards": "r.py:f"}}, "gcd").task.rewards


def test_parts_inherit_what_they_do_not_give_and_can_use():
    parts = ["gcd", {"name": "lcm", "seed": 42, "weight": 2}, {"data": "a.csv"}]
    task = load_config(task={"mix": parts, "seed": 7, "weight": 5, "curriculum": True, "match": "exact"}).task
    assert [(part.title, part.seed, part.weight, part.curriculum, part.match) for part in task.parts] == [
        ("gcd", 7, 1, True, "auto"),
        ("lcm", 42, 2, True, "auto"),
        ("a", 7, 1, False, "exact"),
    ]


def test_tags_are_off_by_default_only_where_own_rewards_are_the_judge():
    default = load_config().prompt.style
    assert load_config(task=TABLE).prompt.style == "none" != default
    assert load_config("t4", TABLE).prompt.style == "none"
    assert load_config(task=TABLE | {"answer_column": "a"}).prompt.style == default
    assert load_config({"prompt": {"style": "think"}}, TABLE).prompt.style == "think"
    assert load_config(None, TABLE, {"prompt.style": "answer"}).prompt.style == "answer"


@pytest.mark.parametrize(
    ("data", "title"),
    [("my data/Week 3 (final).csv", "Week_3_final"), ("owner/some-set", "some-set"), ("...csv", "data")],
)
def test_titles_are_safe_folder_names(data, title):
    assert load_config(task={"data": data}).task.title == title


def test_paths_are_relative_to_their_file_and_the_resolved_config_works_from_anywhere(tmp_path, monkeypatch):
    project = tmp_path / "project"
    (project / "model").mkdir(parents=True)
    (project / "task.yaml").write_text("mix: [gcd, {data: a.csv}, {data: owner/set}]\nrewards: [r.py:f]\nseed: 3")
    (project / "run.yaml").write_text("model: {name: model}\ntask: task.yaml")
    monkeypatch.chdir(tmp_path)
    config = load_config("project/run.yaml")
    assert config.model.name == str(project / "model")
    assert [part.data for part in config.task.parts] == [None, str(project / "a.csv"), "owner/set"]
    assert config.task.rewards[0].function == f"{project / 'r.py'}:f"
    (tmp_path / "config.yaml").write_text(yaml_files.dump(config.resolved()))
    monkeypatch.chdir("/")
    assert load_config(tmp_path / "config.yaml").task.parts == config.task.parts


def test_a_class_of_ones_own_is_a_task_named_after_it(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/one.yaml").write_text("task: mine.py:Sums")
    (tmp_path / "project/mix.yaml").write_text("mix: [{name: mine.py:Sums}, mine.py:Words, package.mine:Grids]")
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "project/mine.py"
    for config in (load_config("project/one.yaml"), load_config(task="project/mine.py:Sums")):
        assert (config.task.name, config.task.title, config.task.params) == (f"{file}:Sums", "Sums", {})
    assert [(part.name, part.title) for part in load_config(task="project/mix.yaml").task.parts] == [
        (f"{file}:Sums", "Sums"),
        (f"{file}:Words", "Words"),
        ("package.mine:Grids", "Grids"),
    ]


def test_an_adapter_brings_its_base_unless_a_model_is_named(tmp_path):
    def model(config=None, **settings):
        return load_config(config, None, {"model.adapter": str(tmp_path), **settings}).model.name

    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    assert model() == model("t4") == "owner/base"
    assert model({"model": {"name": "owner/other"}}) == model(**{"model.name": "owner/other"}) == "owner/other"
    assert model(load_config().resolved()) == load_config().model.name
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": null}')
    with pytest.raises(UserError, match="names no base model"):
        model()


@pytest.mark.parametrize(
    ("config", "task", "settings", "rate"),
    [
        (None, "chain_sum", {}, 3e-4),
        (None, "gsm8k", {}, 2e-5),
        ("cpu", "math", {}, 2e-5),
        ("gpu", "gsm8k", {}, 1e-5),
        (None, "calculator", {"rollout.max_tokens": 256}, 3e-4),
        (None, "gsm8k", {"train.learning_rate": 1e-3}, 1e-3),
        ({"train": {"learning_rate": 1e-3}}, "gsm8k", {}, 1e-3),
        (None, None, {"model.full_finetuning": True}, 2e-5),
        ("cpu-needle", None, {"model.full_finetuning": True}, 2e-5),
        (None, None, {"model.full_finetuning": True, "train.learning_rate": 1e-3}, 1e-3),
    ],
)
def test_long_answers_and_full_fine_tuning_get_a_gentler_rate(config, task, settings, rate):
    assert load_config(config, task, settings).train.learning_rate == rate


def test_a_stored_runs_way_to_read_data_is_for_its_own_data_alone(tmp_path):
    for name, text in {"a.csv": "1", "copy.csv": "1", "other.csv": "2"}.items():
        (tmp_path / name).write_text(text)
    stored = load_config(None, str(tmp_path / "a.csv"), {"task.reader_version": 1}).resolved()
    versions = [
        load_config(stored, str(tmp_path / f"{name}.csv")).task.reader_version for name in ("a", "copy", "other")
    ]
    assert versions == [1, 1, 2]


SCRIPT = """
from functools import partial
from fastgrpo.config import load_config
def near(completions, words): ...
task = {"data": [{"prompt": "a"}], "rewards": [near, partial(near, words={*"abcdef"}), lambda: 1]}
print(load_config(task=task).resolved())
"""


def test_objects_from_python_get_the_same_names_in_every_process():
    first, second = (subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) for _ in range(2))
    assert first == second
    assert "<python>:near#" in first


def test_different_objects_get_different_names():
    def names(*rewards):
        return [reward.function for reward in load_config(task={"rewards": rewards}).task.rewards]

    def holding(thing):
        return lambda: thing

    alone = [partial(round, ndigits=1), partial(round, ndigits=2), lambda: 1, lambda: 2, holding(1), holding(2)]
    assert len({names(reward)[0] for reward in alone}) == 6
    assert len(set(names(holding(object()), holding(object())))) == 2
    assert load_config(task={"data": ["a"]}).task.data != load_config(task={"data": ["b"]}).task.data


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.step": 1}, "Unknown key 'train.step'. Did you mean 'train.steps'?"),
        ({"learning_rate": 1}, "Did you mean 'train.learning_rate'?"),
        ({"task.rewards": [{"function": "a:b", "wieght": 1}]}, "Did you mean 'task.rewards.0.weight'?"),
        ({"train.steps": -1}, "train.steps should be greater than or equal to 0, but is -1."),
        ({"train.steps": 0}, "train.steps should be at least 1, unless warm_start.steps is."),
        ({"train.steps": True}, "train.steps: should be a number, not true."),
        ({"train": 3}, "train should hold 'key: value' lines"),
        ({"task": 3}, "task should hold 'key: value' lines"),
        ({"task.format_weight": 1}, "could outrank a right one"),
        ({"task.rewards": "rewards.py"}, "should be file.py:name or module:name"),
        ({"task.answer_column": "a"}, "answer_column is for tasks with data"),
        ({"task.data": "a.csv", "task.curriculum": True}, "curriculum is for reasoning-gym's tasks"),
        ({"task.data": 3}, "task.data should be a path"),
        ({"task.data": "a.csv", "task.answer_pattern": "("}, "is not a regular expression"),
        ({"task.label": "../up"}, "cannot name a folder"),
        ({"task.mix": ["gcd", "gcd"]}, "'gcd' is in the mix twice"),
        ({"task.params.seed": 1}, "set task.seed"),
    ],
)
def test_mistakes_name_their_key(settings, message):
    with pytest.raises(UserError) as raised:
        load_config(settings=settings)
    assert message in str(raised.value)


def test_missing_presets_and_newer_files(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'palindrome-gpu'"):
        load_config("palindrome_gpu")
    with pytest.raises(UserError, match=r"There is no file absent\.yaml"):
        load_config(task="absent.yaml")
    (tmp_path / "new.yaml").write_text("format_version: 2")
    with pytest.raises(UserError, match="format version 2"):
        load_config(tmp_path / "new.yaml")


def test_set_reads_values_by_their_key():
    typed = ["train.learning_rate=5e-6", "prompt.system=Say: 007", "task.label=007", "task.rewards=[r.py:f]"]
    assert list(parse_settings([*typed, "task.data=null"]).values()) == [5e-6, "Say: 007", "007", ["r.py:f"], None]
    with pytest.raises(UserError, match="KEY=VALUE"):
        parse_settings(["train.steps"])


@pytest.mark.parametrize("task", [None, *presets.shipped("tasks")])
@pytest.mark.parametrize("recipe", presets.shipped("configs"))
def test_every_recipe_loads_with_every_task_and_resolves_to_itself(recipe, task):
    config = load_config(recipe, task)
    assert load_config(config.resolved()).resolved() == config.resolved()


def test_a_preset_may_start_from_another_but_not_from_itself(tmp_path):
    (tmp_path / "a.yaml").write_text("task: {preset: gsm8k, seed: 1}")
    (tmp_path / "b.yaml").write_text("task: {preset: b.yaml}")
    task = load_config(task={"preset": str(tmp_path / "a.yaml"), "size": 2}).task
    assert (task.data, task.seed, task.size) == ("openai/gsm8k", 1, 2)
    with pytest.raises(UserError, match="starts from itself"):
        load_config(task=tmp_path / "b.yaml")


@pytest.mark.parametrize(
    ("typed", "stop"), [("Question:", ["Question:"]), ('"\\n\\n"', ["\n\n"]), ("[a, b]", ["a", "b"]), ("null", [])]
)
def test_stop_texts_as_they_are_typed(typed, stop):
    assert load_config(settings=parse_settings([f"rollout.stop={typed}"])).rollout.stop == stop


@pytest.mark.parametrize(("typed", "stop"), [(r"\n\nQ:", "\n\nQ:"), ("[/INST]", "[/INST]"), ("['[a, b]']", "[a, b]")])
def test_a_stop_text_with_line_breaks_or_brackets(typed, stop):
    assert load_config(settings=parse_settings([f"rollout.stop={typed}"])).rollout.stop == [stop]
