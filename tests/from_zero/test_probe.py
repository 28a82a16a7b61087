import json
import shlex
from types import SimpleNamespace

import pytest

from fastgrpo.commands.probe import Measurement, plan_probe, recommend, run_probe
from fastgrpo.config import load_config
from fastgrpo.config.settings import parse_settings
from fastgrpo.gym import Gym
from tests.from_zero.conftest import settings_for

SOLUTIONS = SimpleNamespace(exist=True, have_room_for_working=False)


def test_every_level_is_measured_and_nothing_is_written(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "probe", "--config", "cpu", "--model", tiny(), "--size", 2, "--set", "rollout.max_tokens=4"
    result = json.loads(cli(*command, "--json").stdout)
    with Gym() as gym:
        levels = gym.levels("chain_sum", load_config("cpu").task.params)
    assert [(each["level"], each["params"]) for each in result["levels"][1:]] == list(enumerate(levels))
    assert {(each["n"], each["accuracy"], each["pass_at_k"]) for each in result["levels"]} == {(2, 0, 0)}
    assert "unlikely to learn" in result["recommendations"][0]["reason"]
    assert "--set warm_start.steps=" in cli(*command).stdout
    assert list(tmp_path.iterdir()) == []


def test_the_figures_are_those_of_the_samples(tiny):
    verdicts = iter([True, False, False] + [False] * 3 + [True] * 3 + [False] * 3)
    task = {"task__rewards": [], "task__extract": lambda text: "x" if text else None, "task__match": "exact"}
    config = load_config(settings=settings_for(tiny(), prompt__style="none", **task))
    from fastgrpo.gym import Verdict
    from fastgrpo.problems.table_task import TableTask

    def judge(self, problems, answers):
        return [Verdict(len(problems) == 12 and next(verdicts, False)) for _ in problems]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TableTask, "judge", judge)
        [row] = run_probe(config, 4).levels
    assert (row.n, row.accuracy, row.pass_at_k, row.mixed, row.signal) == (4, pytest.approx(1 / 3), 0.5, 0.25, 0.25)


def advice(levels=(), settings=None, solutions=SOLUTIONS, **rates):
    own = Measurement("sums", None, {}, 10, **{"accuracy": 0, "mixed": 0, "signal": 1} | rates)
    return list(recommend(load_config("cpu", None, settings), own, levels, solutions))


@pytest.mark.parametrize(
    ("rates", "verdict", "keys"),
    [
        ({"accuracy": 0.3, "mixed": 0.6}, "can learn", []),
        ({"accuracy": None, "mixed": None}, "can learn", []),
        (
            {"accuracy": 0.3, "mixed": 0.6, "truncated": 0.5},
            "can learn",
            ["rollout.max_tokens", "model.max_seq_length"],
        ),
        ({"accuracy": 1}, "little left", []),
        ({}, "unlikely", ["warm_start.steps", "prompt.style", "rollout.max_tokens"]),
    ],
)
def test_the_advice_follows_the_figures(rates, verdict, keys):
    first, *changes = advice(**rates)
    assert verdict in first.reason
    assert [key for each in changes for key in each.settings] == keys


def test_the_printed_settings_can_be_pasted():
    params = {"min_terms": 2, "max_terms": 3, "allow_negation": False}
    levels = [Measurement("sums", 0, {}, 4, mixed=0), Measurement("sums", 1, params, 4, mixed=0.5)]
    given = advice(levels, {"prompt.style": "think"}, lenient_accuracy=0.5)[1:]
    assert [each.settings for each in (given[0], given[-1])] == [{"prompt.style": "answer"}, {"task.params": params}]
    for each in given:
        assert parse_settings(shlex.split(str(each).splitlines()[-1])[1::2]) == each.settings
        load_config("cpu", None, each.settings)


def test_advice_to_take_a_level_turns_the_curriculum_off():
    level = Measurement("sums", 1, {"max_terms": 3}, 4, mixed=0.5)
    assert advice([level], {"task.curriculum": True})[-1].settings["task.curriculum"] is False


def test_a_runs_checkpoint_is_probed_under_that_runs_settings(train, tiny):
    warm = train(warm_start__steps=1, train__steps=0).output / "checkpoints/warm-1"
    config = plan_probe(None, None, {"model.adapter": str(warm)})
    assert (config.model.name, config.prompt.style, config.warm_start.steps) == (str(tiny()), "think", 0)
    assert run_probe(config, 2).levels[0].n == 2
