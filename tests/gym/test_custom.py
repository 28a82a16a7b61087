"""Users' own ProceduralDataset classes as tasks."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from reasoning_gym import factory

from fastgrpo.config import TaskConfig
from fastgrpo.core.errors import UserError
from fastgrpo.gym import Gym
from fastgrpo.problems.gym_task import GymTask

EXAMPLE = Path(__file__).parents[2] / "examples" / "divisors.py"
SOURCE = EXAMPLE.read_text()
REGISTER = """
from reasoning_gym.factory import register_dataset
register_dataset("{}", Divisors, DivisorsConfig, DivisorsCurriculum)
"""


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def task(gym, tmp_path):
    """The task of the example's source, after some replacements."""

    def make(*edits, name="Divisors", **keys):
        source, file = SOURCE, tmp_path / f"own{len(list(tmp_path.iterdir()))}.py"
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        file.write_text(source + (REGISTER.format(name) if name.islower() else ""))
        return GymTask(TaskConfig(name=f"{file}:{name}", **keys), gym, 0)

    return make


def number(problem):
    return int(problem.question.split()[4])


@pytest.mark.parametrize("name", ["Divisors", "registered_in_a_file"])
def test_its_params_scorer_and_curriculum_are_used(task, name):
    own = task(name=name, params={"max_factor": 90}, curriculum=True)
    assert max(map(number, own.held_out("eval", 30))) > 60**2
    problem = own.next_problem()
    assert (problem.task, problem.level, problem.columns["task"]) == (name, 0, name)
    assert number(problem) <= 12**2
    other = str(number(problem) // int(problem.answer))
    verdicts = own.judge([problem] * 4, [problem.answer, other, "1", "many"])
    assert [(each.correct, each.error) for each in verdicts] == [(True, None)] * 2 + [(False, None)] * 2


def test_without_a_scorer_the_answer_is_compared_as_the_librarys_are(task):
    own = task("def score_answer", "def unused")
    problem = own.next_problem()
    answers = [f"${problem.answer}.0$", f"-{problem.answer}", f"{problem.answer}1"]
    assert [each.correct for each in own.judge([problem] * 3, answers)] == [True, False, False]


def test_a_dataset_that_ends_at_its_size_goes_on_with_later_seeds(task):
    own = task("size: int = 500", "size: int = 3", "self.seed + idx", "self.seed + range(self.size)[idx]")
    assert len({problem.question for problem in own.first_items(12)}) > 6


def test_the_digest_follows_the_code_and_not_the_files_place(task):
    assert task().digest() == task().digest() != task("1 < divisor", "0 < divisor").digest()
    assert task("import random", "import random  # a comment").digest() == task().digest()


@pytest.mark.parametrize(
    ("edits", "keys", "message"),
    [
        ((), {"name": "Divisor"}, "has no dataset 'Divisor'. Did you mean 'Divisors'"),
        ((), {"params": {"max_facto": 3}}, "Unknown param 'max_facto' for Divisors. Did you mean"),
        ((), {"params": {"max_factor": 1}}, "Invalid params for Divisors: max_factor"),
        (("import random", "import randum"), {}, r"Cannot load Divisors: ModuleNotFoundError.*own0.py, line \d"),
        (("rng.randint", "rng.rand"), {}, r"AttributeError.*own0.py, line \d+"),
        (('"question":', '"prompt":'), {}, "should be a dict with a text `question`"),
        (("Random(self.seed + idx)", "Random()"), {}, "other problems from the same seed"),
        (("    seed: int | None = None\n", ""), {}, "DivisorsConfig needs a field `seed`"),
        (("(BaseCurriculum)", ""), {"curriculum": True}, "has no levels"),
    ],
)
def test_mistakes_are_named_before_any_model_loads(task, edits, keys, message):
    with pytest.raises(UserError, match=message):
        task(*edits, **keys)


def test_a_scorer_that_fails_is_reported(task, caplog):
    own = task('entry["metadata"]', 'entry["meta"]')
    assert "does not give 1 to the dataset's own answers: KeyError: 'meta'" in caplog.text
    [verdict] = own.judge([own.next_problem()], ["2"])
    assert not verdict.correct and "own0.py, line" in verdict.error


def test_a_module_reads_files_from_the_users_folder():
    Path("verb.txt").write_text("Find")
    Path("mine.py").write_text(SOURCE.replace('f"Name a', 'open("verb.txt").read() + f" a'))
    with Gym() as gym:
        assert GymTask(TaskConfig(name="mine:Divisors"), gym, 0).next_problem().question.startswith("Find a")


def test_a_task_may_be_registered_by_the_file_of_its_rewards(gym, tmp_path, monkeypatch):
    monkeypatch.setattr(factory, "DATASETS", dict(factory.DATASETS))
    Path("both.py").write_text(SOURCE + REGISTER.format("beside") + "def one(completions, **_): ...")
    own = GymTask(TaskConfig(name="beside", rewards=[f"{tmp_path}/both.py:one"]), gym, 0)
    assert "divisor" in own.next_problem().question


def test_a_task_may_be_registered_in_a_script_or_notebook():
    use = """
from fastgrpo.config import load_config
from fastgrpo.problems.mix import open_mix
with open_mix(load_config(task="mine", settings={"task.curriculum": True})) as mix:
    problem, task = mix.next_problem(), mix.tasks["mine"]
    print([each.correct for each in task.judge([problem] * 2, [f"+{problem.answer}", "1"])], task.digest())
"""
    script = SOURCE + REGISTER.format("mine") + use
    first, again = (subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2))
    assert re.fullmatch(r"\[True, False\] \w{64}\n", first) and again == first


def test_tasks_score_and_suites_take_it(cli):
    name, classes = f"{EXAMPLE}:Divisors", runpy.run_path(EXAMPLE)
    shown = cli("tasks", name).stdout
    assert all(words in shown for words in ("Divisors (your own): Name a", "max_factor: 60", "level 2", "answer: "))

    entry = classes["Divisors"](classes["DivisorsConfig"](seed=3))[5]
    line = {"task": name, "seed": 3, "index": 5, "completion": f"<answer>{entry['answer']}</answer>"}
    Path("lines.jsonl").write_text(json.dumps(line))
    for flags in ([], ["--task", name]):
        assert json.loads(cli("score", "lines.jsonl", *flags).stdout)["correct"]

    Path("suites").mkdir()
    Path("suites/own.py").write_text(SOURCE)
    Path("suites/mine.yaml").write_text("categories: [{category: a, datasets: ['own.py:Divisors', 'own.py:Divisors']}]")
    counted = cli("eval", "--suite", "suites/mine.yaml", "--dry-run", "--json")
    assert list(json.loads(counted.stdout)["tasks"]) == ["Divisors", "Divisors#2"]


@pytest.mark.slow
def test_a_run_trains_on_it_and_is_evaluated_again(cli, tiny):
    settings = ["rollout.max_tokens=4", "rollout.prompts_per_step=2", "eval.size=4", "task.curriculum=true"]
    flags = [word for setting in settings for word in ("--set", setting)]
    trained = cli("train", "--task", f"{EXAMPLE}:Divisors", "--model", tiny(), "--steps", 1, *flags)
    assert trained.returncode == 0, trained.stderr
    assert "Divisors" in json.loads(cli("eval", "--adapter", "outputs/Divisors", "--json").stdout)["tasks"]
