import json
import re
from pathlib import Path

import pytest
import reasoning_gym
from reasoning_gym.utils import SYSTEM_PROMPTS

from fastgrpo.config import load_config, presets
from fastgrpo.evaluation.plan import plan_evaluation
from fastgrpo.evaluation.suites import SLOW_TASKS, load_suite
from fastgrpo.problems.gym_task import GymTask, split_of
from fastgrpo.problems.mix import open_mix
from fastgrpo.runs.digests import Digests
from fastgrpo.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("shared_gym")

# The three layouts of reasoning-gym's files: for a local model, for an API, and its older one for an API.
LOCAL = """
model_path: ../models/mine
dtype: bfloat16
max_tokens: 300
temperature: 0.4
top_p: 0.8
developer_prompt: DeepSeekZero
developer_role: user
eval_repeats: 5
output_dir: out
save_metadata: true
save_full_results: false
categories:
  - category: sums
    datasets:
      - {dataset: gcd, size: 3, seed: 0, params: {max_value: 50}}
"""
API = """
model: maker/model
provider: Somewhere
max_concurrent: 2
default_size: 2
default_seed: 9
system_prompt_id: simple
system_role: system
completions_per_prompt: 4
categories:
- category: sums
  datasets:
  - dataset: gcd
    params:
  - {dataset: gcd, max_value: 50, params: {size: 3, seed: 0}}
- category: logic
  datasets:
  - dataset: syllogism
    params: {allow_some: False}
"""
OLDER = """
model: maker/model
category: sums
datasets: [gcd, acre]
eval_dir: out
dataset_size: 2
dataset_seed: 7
developer_prompt: Be brief.
"""
ONE = "categories: [{category: a, datasets: [%s]}]\n"


def saved(text):
    Path("suite.yaml").write_text(text)
    return "suite.yaml"


def entries(name):
    return [(group.category, entry) for group in load_suite(name).categories for entry in group.datasets]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LOCAL, {"gcd": (3, 0, {"max_value": 50})}),
        (API, {"gcd": (2, 9, {}), "gcd#2": (3, 0, {"max_value": 50}), "syllogism": (2, 9, {"allow_some": False})}),
        (OLDER, {"gcd": (2, 7, {}), "acre": (2, 7, {})}),
    ],
    ids=["local", "api", "older"],
)
def test_reasoning_gyms_files_give_reasoning_gyms_problems(gym, text, expected):
    _, eval_sets = load_suite(saved(text)).open(gym)
    assert [eval_set.name for eval_set in eval_sets] == list(expected)
    for eval_set, (size, seed, params) in zip(eval_sets, expected.values(), strict=True):
        dataset = reasoning_gym.create_dataset(eval_set.name.split("#")[0], size=size, seed=seed, **params)
        assert [problem.question for problem in eval_set.problems] == [entry["question"] for entry in dataset]


def test_a_suite_sets_the_prompt_and_the_sampling_and_flags_win():
    config = plan_evaluation(None, None, saved(LOCAL), {}).config
    assert (config.eval.temperature, config.eval.top_p, config.eval.samples) == (0.4, 0.8, 5)
    assert (config.rollout.max_tokens, config.prompt.role, config.prompt.style) == (300, "user", "think")
    assert config.prompt.system == SYSTEM_PROMPTS["DeepSeekZero"]
    assert plan_evaluation(None, None, saved(OLDER), {}).config.prompt.system == "Be brief."
    plan = plan_evaluation(None, None, saved(API), {"eval.samples": 2, "eval.size": 7})
    assert (plan.config.eval.samples, plan.config.prompt.system) == (2, SYSTEM_PROMPTS["simple"])
    assert plan.counts() == {"gcd": ("sums", 7), "gcd#2": ("sums", 7), "syllogism": ("logic", 7)}


def test_a_held_out_suite_takes_only_questions_that_are_never_trained_on(gym):
    _, [eval_set] = load_suite(saved(ONE % "lcm" + "held_out: true\ndefault_size: 30")).open(gym)
    assert len({problem.question for problem in eval_set.problems}) == 30
    assert {split_of(problem.question) for problem in eval_set.problems} == {"eval"}


def test_a_dry_run_counts_problems_without_a_model(cli):
    arguments = ("eval", "--suite", saved(API), "--model", "no/such-model", "--dry-run")
    assert json.loads(cli(*arguments, "--json").stdout)["tasks"]["gcd#2"] == {"n": 3, "category": "sums"}
    assert cli(*arguments).stdout.split()[-2:] == ["total", "7"]
    assert cli("eval", "--task", "gcd", "--size", 5, "--dry-run").stdout.split()[-2:] == ["total", "5"]
    assert [path.name for path in Path().iterdir()] == ["suite.yaml"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ONE % "gdc", "Unknown task 'gdc'"),
        (ONE % "{dataset: gcd, params: {max_valu: 3}}", "Did you mean 'max_value'"),
        (ONE % "{dataset: gcd, params: {min_value: 9, max_value: 3}}", "Invalid params for gcd"),
        (ONE % "{dataset: gcd, params: [3]}", "params"),
        (ONE % "{dataset: gcd, size: 0}", "size"),
        (ONE % "{size: 3}", "dataset is missing"),
        (ONE % "", "datasets"),
        (ONE % "gcd" + "temprature: 1", "Did you mean 'temperature'"),
        (ONE % "gcd" + "top_p: 2", "suite.yaml: top_p"),
        (ONE % "gcd" + "system_prompt_id: simpel", "Did you mean 'simple'"),
        (ONE % "string_splitting" + "held_out: true", "too small"),
        ("default_size: 3", "categories is missing"),
    ],
)
def test_a_dry_run_finds_mistakes(cli, text, words):
    ended = cli("eval", "--suite", saved(text), "--dry-run")
    assert (ended.returncode, ended.stdout) == (2, "")
    assert words in ended.stderr


def test_the_shipped_suites_cover_every_task_and_category(gym):
    catalog = {(task.category, task.name) for task in gym.catalog()}
    categories = {category for category, _ in catalog}
    assert presets.shipped("eval").keys() == {"all", "quick", *categories}
    assert sorted((category, entry.dataset) for category, entry in entries("all")) == sorted(catalog)
    assert [pair for category in sorted(categories) for pair in entries(category)] == entries("all")
    assert {(category, entry.dataset) for category, entry in entries("quick")} < catalog
    assert {name for _, name in catalog} > SLOW_TASKS
    assert all(load_suite(name).held_out for name in presets.shipped("eval"))


@pytest.mark.parametrize("name", ["quick", pytest.param("all", marks=pytest.mark.slow)])
def test_a_shipped_suite_can_fill_its_sizes(cli, name):
    ended = cli("eval", "--suite", name, "--dry-run", "--json")
    assert ended.returncode == 0, ended.stderr
    assert len(json.loads(ended.stdout)["tasks"]) == len(entries(name))


@pytest.mark.parametrize("name", presets.shipped("configs"))
def test_a_shipped_recipe_has_valid_params(gym, name):
    for part in load_config(name).task.parts:
        if part.data:
            assert Path(part.data).exists() or re.fullmatch(r"[\w-]+/[\w-]+", part.data)  # on the Hub
        elif part.environment:
            with open_mix(load_config(name)) as mix:
                assert mix.next_problem()
        else:
            assert GymTask(part, gym, run_seed=0).first_items(1)


@pytest.mark.parametrize("name", sorted(presets.shipped("tasks").keys() - {"banking77", "gsm8k", "math"}))  # on the Hub
def test_a_shipped_task_can_train_and_fill_its_evaluation(name):
    config = load_config(task=name)
    assert config.task.title == name
    with open_mix(config) as mix:
        for task in mix.tasks.values():
            held_out = task.held_out("eval", 2 if task.config.name in SLOW_TASKS else config.eval.size)
            assert task.next_problem().question not in {problem.question for problem in held_out}


@pytest.mark.parametrize(
    ("suite", "settings", "expected"),
    [
        ("quick", {}, (None, "answer")),
        ("arithmetic", {}, ("last_number", "none")),
        ("quick", {"prompt.system": "Be brief."}, ("last_number", "none")),
    ],
)
def test_a_run_on_numbers_is_asked_for_tags_in_a_broad_suite(tmp_path, suite, settings, expected):
    RunFolder(tmp_path).start(load_config("cpu-sums"), {}, Digests({}, {}))
    (tmp_path / "adapter_config.json").write_text("{}")
    config = plan_evaluation(tmp_path, None, suite, settings).config
    assert (config.task.extract, config.prompt.style) == expected
