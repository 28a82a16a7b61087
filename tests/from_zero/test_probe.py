import json
import shlex
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.config.settings import parse_settings
from fastgrpo.core import console
from fastgrpo.gym import Gym, Verdict
from fastgrpo.probe import Request, plan_probe, run_probe
from fastgrpo.probe.bench import Bench
from fastgrpo.probe.results import Measurement, Trial
from fastgrpo.probe.run import _conclude
from fastgrpo.probe.search import search
from fastgrpo.problems import open_mix
from fastgrpo.problems.table_task import TableTask
from fastgrpo.rollouts.label_room import labelled_examples
from fastgrpo.runs import RunFolder
from tests.from_zero.conftest import ROWS

PETS = [{"text": f"{'xxxxxxxx' if n % 2 else 'oooooooo'} {n}", "label": "cat" if n % 2 else "dog"} for n in range(120)]
PLAIN = [{"question": row["question"], "answer": row["answer"]} for row in ROWS]
LEVEL = Measurement("chain_sum", 1, {"max_terms": 3}, 4, mixed=0.5)


def saved(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_level_is_measured_and_nothing_is_written(cli, tiny, tmp_path):
    command = "probe", "--config", "cpu", "--model", tiny(), "--size", 2, "--set", "rollout.max_tokens=4"
    result = json.loads(cli(*command, "--set", "warm_start.batch_size=1", "--json").stdout)
    with Gym() as gym:
        levels = gym.levels("chain_sum", load_config("cpu").task.params)
    assert [(each["level"], each["params"]) for each in result["levels"][1:]] == list(enumerate(levels))
    assert {(each["n"], each["accuracy"], each["pass_at_k"]) for each in result["levels"]} == {(2, 0, 0)}
    assert "unlikely to learn" in result["recommendations"][0]["reason"]
    assert "too few to be sure" in result["recommendations"][1]["reason"]
    assert "--set warm_start.steps=200 --set prompt.style=think --set rollout.max_tokens=256" in result["command"]
    assert "max_tokens=4" not in result["command"] and "max_seq_length" not in result["command"]
    assert list(tmp_path.iterdir()) == []


def test_from_a_raw_file_to_a_model_that_has_learnt_it(cli, tiny, tmp_path):
    (tmp_path / "outputs/my_pets").mkdir(parents=True)  # as an earlier run would leave it
    flags = ["--task", saved(PETS, tmp_path / "my pets.jsonl"), "--model", tiny(), "--size", 8]
    for setting in ("warm_start.learning_rate=0.01", "train.steps=1", "prompt.system=Say it's one.\nBe brief."):
        flags += ["--set", setting]
    shown = cli("probe", *flags).stdout
    assert all(text in shown for text in ("asked  ", "wanted ", "(wrong", "4 shots", "warm start's first 30 steps"))
    program, *words = shlex.split(shown.partition("To train:\n")[2])
    assert subprocess.run([program, "--version"], check=False).returncode == 0
    assert cli(*words).returncode == 0
    run = RunFolder(tmp_path / "outputs/my_pets-2")
    assert run.load_config().prompt.system == "Say it's one.\nBe brief."
    task = fastgrpo.EvalResult.load(run.evaluation).tasks["my_pets"]
    assert task.base["accuracy"] == 0 and task.trained["accuracy"] > 0.8


def test_the_figures_are_those_of_the_samples(tiny, tmp_path, monkeypatch):
    verdicts = iter([True, False, False] + [False] * 3 + [True] * 3 + [False] * 3)

    def judge(self, problems, answers):
        return [Verdict(len(problems) == 12 and next(verdicts, False)) for _ in problems]

    monkeypatch.setattr(TableTask, "judge", judge)
    request = Request(None, saved(PLAIN, tmp_path / "sums.jsonl"), str(tiny()), ["rollout.num_generations=3"])
    [row] = run_probe(request, 4).levels
    assert (row.n, row.accuracy, row.pass_at_k, row.mixed, row.signal) == (4, pytest.approx(1 / 3), 0.5, 0.25, 0.25)
    assert [sample.verdict.partition(",")[0] for sample in row.samples] == ["right", "wrong", "right"]


@contextmanager
def scripted(task, settings, rates_for):
    """A bench whose model gives the rates that `rates_for` returns for a trial's settings."""

    def config_with(more):
        return load_config("cpu", task, settings | more)

    def attempt(name, more, warm_steps=0):
        config_with(more)
        rates = {"accuracy": 0, "mixed": 0, "signal": 0, "truncated": 0, "distinct": 1} | rates_for(more)
        return Trial(name, more, [Measurement(config.task.title, None, {}, 10, **rates)])

    config = config_with({})
    with open_mix(config) as mix:
        labelled = labelled_examples(mix.tasks.values())
        yield SimpleNamespace(config=config, mix=mix, labelled=labelled, config_with=config_with, attempt=attempt)


def when(key, then, otherwise=None):
    return lambda settings: then if key in settings else otherwise or {}


GOOD = {"accuracy": 0.3, "mixed": 0.6}
WARM = {"warm_start.steps": 200, "prompt.style": "think", "rollout.max_tokens": 256}
WORKED = {"data": ROWS, "solution_column": "how"}


@pytest.mark.parametrize(
    ("task", "settings", "rates_for", "tried", "chosen", "said"),
    [
        (PLAIN, {}, lambda _: GOOD, 0, {}, "can learn"),
        (PLAIN, {}, lambda _: {"accuracy": None, "mixed": None, "signal": 1}, 0, {}, "can learn"),
        (PLAIN, {}, lambda _: {"accuracy": 1}, 0, {}, "little left"),
        (PLAIN, {}, lambda _: {}, 1, {}, "Give them with task.solution_column"),
        (PLAIN, {}, when("rollout.temperature", GOOD), 1, {"rollout.temperature": 0.7}, "from 0% to 60%"),
        (PLAIN, {}, when("rollout.temperature", GOOD, {"distinct": 0.2}), 1, {"rollout.temperature": 1.5}, "1.5"),
        (PLAIN, {}, when("rollout.max_tokens", GOOD, {"truncated": 0.9}), 1, {"rollout.max_tokens": 32}, "32 tokens"),
        (PLAIN, {}, lambda _: GOOD | {"truncated": 0.9}, 1, {}, "can learn"),
        (
            PLAIN,
            {"prompt.style": "think"},
            when("prompt.style", GOOD, {"lenient_accuracy": 0.5}),
            1,
            {"prompt.style": "answer"},
            "the answer alone",
        ),
        (WORKED, {}, when("prompt.shots", GOOD), 1, {"prompt.shots": 4}, "4 shots"),
        (WORKED, {}, when("warm_start.steps", GOOD), 3, WARM, "warm start"),
        (PETS, {}, when("warm_start.steps", {"accuracy": 0.9}, GOOD), 2, {"warm_start.steps": 42}, "30% to 90%"),
        (PETS, {}, when("prompt.shots", {"accuracy": 0.5, "mixed": 0.9}, GOOD), 2, {"prompt.shots": 4}, "4 shots"),
        ("chain_sum", {}, when("warm_start.steps", GOOD), 2, WARM, "At level 1"),
        ("chain_sum", {}, lambda _: {}, 2, {"task.params": LEVEL.params}, "At level 1"),
        (
            "chain_sum",
            {"task.curriculum": True},
            lambda _: {"accuracy": 1},
            0,
            {"task.params": LEVEL.params, "task.curriculum": False},
            "little left",
        ),
    ],
)
def test_the_command_has_what_was_seen_to_help(task, settings, rates_for, tried, chosen, said):
    with scripted(task, settings, rates_for) as bench:
        as_set = bench.attempt("as set", {})
        levels = {bench.config.task.title: [LEVEL] if task == "chain_sum" else []}
        trials, advice, found = _conclude(bench, as_set, levels, search(bench, as_set))
    assert (len(trials), found) == (tried, chosen)
    assert said in " ".join(each.reason for each in advice)
    request = Request("cpu", "chain_sum")
    assert parse_settings(shlex.split(request.command(found))[7::2]) == found


def test_shots_get_the_length_that_they_need_and_no_more(tiny, tmp_path):
    rows = [row | {"text": row["text"] * 3} for row in PETS]
    request = Request(None, saved(rows, tmp_path / "pets.jsonl"), str(tiny()), ["model.max_seq_length=256"])
    shots = run_probe(request, 2).trials[0]
    assert shots.settings == {"prompt.shots": 4, "model.max_seq_length": 512}


def test_a_trials_warm_start_never_sees_the_measured_problems(tiny, tmp_path, monkeypatch):
    seen = {}
    warm_up = Bench._warm_up

    def noting(self, *arguments):
        seen["measured"] = {problem.question for problem in self._problems["pets"]}
        warm_up(self, *arguments)

    monkeypatch.setattr(Bench, "_warm_up", noting)
    monkeypatch.setattr("fastgrpo.training.warm_start.try_warm_start", lambda *given: seen.update(taught=given[2]))
    run_probe(Request(None, saved(PETS[:40], tmp_path / "pets.jsonl"), str(tiny())), 4)
    assert len(seen["measured"]) == 4 and len({each.prompt for each in seen["taught"]}) == 24
    assert seen["measured"].isdisjoint(example.prompt for example in seen["taught"])


def test_the_command_names_a_secret_and_does_not_show_it():
    reward = '[{"function": "judge.py:make", "args": {"api_key": "sk-0123456789abcdefghij"}}]'
    command = Request("cpu", None, None, [f"task.rewards={reward}"]).command({})
    assert "0123456789" not in command and "${" in command


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1, max_size=3))
def test_a_shell_reads_a_printed_command_as_its_words(words):
    line = console.printable(console.command_line(["printf", r"%s\0", *words]))
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words


def test_a_runs_checkpoint_is_probed_under_that_runs_settings(train, tiny):
    warm = train(warm_start__steps=1, train__steps=0).output / "checkpoints/warm-1"
    request = plan_probe(Request(assignments=[f"model.adapter={warm}"]))
    config = request.plan()
    assert (config.model.name, config.prompt.style, config.warm_start.steps) == (str(tiny()), "think", 0)
    assert run_probe(request, 2).levels[0].n == 2
