"""`fastgrpo rollouts`, and the suite at a run's end."""

import json

import pytest

import fastgrpo
from fastgrpo.core.records import Group, Problem, Score, Trajectory
from fastgrpo.evaluation.summary import EvalSet, summarise
from fastgrpo.tracking.monitors import Journal
from tests.tiny import quick_settings


def group(task, *rewards, text="same"):
    scores = (Score(correct=reward == 1, lenient=reward == 1, reward=reward) for reward in rewards)
    return Group(Problem(task, "Why?", "1"), tuple(Trajectory(text=text, score=score) for score in scores))


@pytest.fixture
def run(tmp_path):
    journal = Journal(tmp_path / "metrics.jsonl", tmp_path / "rollouts.jsonl")
    journal.log_step(1, {}, [group("a", 1, 1), group("b", 0, 0, text="\x1b[2J=== step 9")])
    journal.log_step(2, {}, [group("a", 0, 1), group("b", None, None)])
    journal.log_step(3, {}, [group("a", 0.2, 0)])
    with (tmp_path / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 4, "gr')
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ([], [(3, 0), (2, 0), (2, 1)]),
        (["--best", "--size", 2], [(1, 0), (2, 0)]),
        (["--worst", "--task", "a", "--size", 1], [(3, 0)]),
        (["--no-signal"], [(2, 1), (1, 0), (1, 1)]),
        (["--worst", "--step", "2-"], [(3, 0), (2, 0)]),
        (["--step", 1, "--task", "b"], [(1, 1)]),
        (["--step", 8], []),
    ],
)
def test_groups_are_chosen(run, cli, flags, chosen):
    lines = [json.loads(line) for line in cli("rollouts", run, "--json", *flags).stdout.splitlines()]
    assert [(line["step"], line["group"]) for line in lines[::2]] == chosen


def test_a_completion_stays_text(run, cli):
    shown = cli("rollouts", run, "--worst", "--size", 1).stdout
    assert "\x1b" not in shown and shown.count("\n===") == 0
    assert shown.startswith("=== step 1, group 1, b, mean reward 0.00, no signal")
    assert "--- reward 0.00, wrong, 2 times" in shown


@pytest.mark.parametrize(("flags", "message"), [(["--task", "c"], "no task 'c'"), (["--step", "last"], "a range")])
def test_mistakes_are_named(run, cli, flags, message):
    refused = cli("rollouts", run, *flags)
    assert (refused.returncode, message in refused.stderr) == (2, True)


@pytest.mark.parametrize("line", [b"\xff\0", b"[1]", b'{"step": 1, "group": 0}'])
def test_a_damaged_line_is_named(run, cli, line):
    (run / "rollouts.jsonl").write_bytes(line + b"\n")
    refused = cli("rollouts", run)
    assert (refused.returncode, "rollouts.jsonl, line 1 is damaged" in refused.stderr) == (2, True)


def test_a_run_checks_a_suite_at_its_end_and_only_once(tiny, tmp_path):
    suite = tmp_path / "skills.yaml"
    suite.write_text("categories: [{category: counting, datasets: [leg_counting, gcd]}]")
    settings = quick_settings(tiny(), train__steps=1, eval__suite=str(suite), eval__suite_size=3)
    run = fastgrpo.train("cpu", output=tmp_path / "run", settings=settings)
    assert {name: task.n for name, task in run.suite.tasks.items()} == {"leg_counting": 3, "gcd": 3}
    page = (run.output / "report.html").read_text()
    assert "Other skills" in page and "No task got worse" in page
    written = (run.output / "suite.json").stat().st_mtime_ns
    assert fastgrpo.train("cpu", output=run.output, settings=settings).suite == run.suite
    assert (run.output / "suite.json").stat().st_mtime_ns == written
    smaller = fastgrpo.train("cpu", output=run.output, settings=settings | {"eval.suite_size": 2})
    assert smaller.suite.tasks["gcd"].n == 2

    suite.write_text("categories: [{category: counting, datasets: [leg_countin]}]")
    with pytest.raises(fastgrpo.UserError, match="leg_counting"):
        fastgrpo.train("cpu", output=tmp_path / "other", settings=settings)
    assert not (tmp_path / "other").exists()


def test_what_was_forgotten_is_named():
    def groups(task, right):
        return [group(task, float(at < right)) for at in range(50)]

    eval_sets = [EvalSet(task, [each.problem for each in groups(task, 0)], "all") for task in ("lost", "kept")]
    policies = {"base": {"lost": 40, "kept": 30}, "trained": {"lost": 10, "kept": 29}}
    rolled_out = {name: {task: groups(task, right) for task, right in own.items()} for name, own in policies.items()}
    line = summarise(eval_sets, rolled_out, None).forgetting()
    assert line.startswith("Forgotten: lost (skill -60.0") and "kept" not in line
