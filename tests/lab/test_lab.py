import json
import math
from statistics import fmean

import pytest
import torch
from matplotlib.image import imread
from scipy.special import logit

from fastgrpo import objectives
from fastgrpo.commands.lab import experiment
from fastgrpo.commands.lab.settings import parse
from fastgrpo.config.algorithms import PRESETS


def rounds_of(**arguments):
    [run] = experiment.run_all(parse({"seeds": [0], "betas": [0]} | arguments))
    return run.rounds


def test_the_default_lab_learns_and_beta_holds_it_back(cli, tmp_path):
    result = cli("lab", "--output", tmp_path / "lab")
    assert result.returncode == 0
    saved = json.loads((tmp_path / "lab" / "lab.json").read_text())
    assert saved["settings"] == {
        "seeds": [0, 1, 2],
        "betas": [0, 1],
        "rounds": 20,
        "groups": 8,
        "group_size": 8,
        "updates": 3,
        "learning_rate": 0.5,
    }
    assert {name: (a["ratio"], a["epsilon"], a["epsilon_high"]) for name, a in saved["algorithms"].items()} == {
        "gspo": ("sequence", 0.2, 0.2)
    }
    last = {(run["beta"], run["seed"]): run["rounds"][19] for run in saved["runs"]}
    for seed in range(3):
        assert last[0, seed]["exact_reward"] > 0.9 > last[1, seed]["exact_reward"] > 0.6
        assert last[0, seed]["exact_kl"] > 5 * last[1, seed]["exact_kl"] > 0
    for run in saved["runs"]:
        assert all(one["first_ratio_error"] < 1e-15 and one["old_logprob_drift"] == 0 for one in run["rounds"])
    assert f"{fmean(last[0, seed]['exact_reward'] for seed in range(3)):.3f}" in result.stdout
    assert imread(tmp_path / "lab" / "lab.png").std() > 0


def test_a_seed_alone_decides_a_run():
    state = torch.get_rng_state()
    together = experiment.run_all(parse({"seeds": [1, 0], "betas": [0], "rounds": 3}))
    assert together[0].rounds != together[1].rounds == rounds_of(rounds=3)
    assert torch.equal(state, torch.get_rng_state())


def test_one_round_matches_the_gradient_worked_by_hand():
    choices = (torch.rand(64, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) < 0.5).double()
    rewards = choices.mean(1).reshape(8, 8)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    # A fair coin's log-prob has the slope (choice - 1/2), and GSPO's ratio averages the two tokens.
    p = (0.5 * (advantages.reshape(64, 1) * (choices - 0.5) / 2).mean(0)).sigmoid()
    [first] = rounds_of(rounds=1, updates=1)
    assert first.sampled_reward == rewards.mean()
    assert first.exact_reward == pytest.approx(p.mean().item(), abs=1e-14)
    kl = p * (2 * p).log() + (1 - p) * (2 * (1 - p)).log()
    assert first.exact_kl == pytest.approx(kl.sum().item(), abs=1e-14)


def test_the_penalty_balances_the_reward_where_theory_says():
    # Dr. GRPO's expected slope is p(1 - p)(1 - 1/8)/4 and the KL's is p(1 - p) x logit.
    last = rounds_of(algorithm=["dr_grpo"], betas=[0.5], groups=256, updates=1, learning_rate=4, rounds=30)[-1]
    assert logit(last.exact_reward) == pytest.approx(7 / 8 / 4 / 0.5, abs=0.02)


def test_the_share_of_zero_variance_groups_is_that_of_chance():
    [first] = rounds_of(rounds=1, groups=1024, group_size=2)
    assert first.zero_variance_groups == pytest.approx(1 / 16 + 1 / 4 + 1 / 16, abs=0.05)


def test_clipping_engages_and_limits_a_round():
    tight, loose = (rounds_of(rounds=1, updates=10, epsilon=epsilon)[0] for epsilon in (0.01, 0.9))
    assert tight.clip_fraction > 0.3 > loose.clip_fraction
    assert tight.exact_kl < loose.exact_kl / 10


def test_the_lab_runs_the_public_objective_and_would_notice_drift(monkeypatch):
    real = objectives.objective

    def careless(current, old, *arguments, **options):
        old -= 0.125
        return real(current, old, *arguments, **options)

    monkeypatch.setattr(objectives, "objective", careless)
    [first] = rounds_of(rounds=1)
    assert first.old_logprob_drift == pytest.approx(3 * 0.125)
    assert first.first_ratio_error == pytest.approx(math.expm1(0.125))


def test_old_logprobs_of_another_policy_than_the_samplers_show_as_drift(monkeypatch):
    real = experiment._logprobs
    monkeypatch.setattr(experiment, "_logprobs", lambda logits, choices: real(logits + 1, choices))
    [first] = rounds_of(rounds=1)
    assert first.first_ratio_error == 0  # current and old are wrong alike
    assert first.old_logprob_drift == pytest.approx(math.log(0.5) - math.log(1 / (1 + math.e)))


def test_presets_are_compared_with_their_own_bounds(cli, tmp_path):
    names = ["--algorithm", "grpo,dr_grpo, dapo", "--algorithm", "gspo cispo"]
    assert cli("lab", *names, "--seeds", 0, "--betas", 0, "--rounds", 4, "--output", tmp_path).returncode == 0
    saved = json.loads((tmp_path / "lab.json").read_text())
    rewards = {run["algorithm"]: run["rounds"][-1]["exact_reward"] for run in saved["runs"]}
    assert rewards.keys() == PRESETS.keys()
    assert 0.5 < rewards["dr_grpo"] < rewards["grpo"]
    assert 0.5 < rewards["gspo"] < rewards["grpo"]
    assert saved["algorithms"]["gspo"]["epsilon"] == PRESETS["gspo"].epsilon
    overridden = parse({"algorithm": ["dapo", "cispo"], "epsilon": 0.1}).algorithms()
    assert [algorithm.epsilon_high for algorithm in overridden.values()] == [0.1, 5]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--seeds", "0,x"),
        ("--seeds", "-1"),
        ("--seeds", "1,1"),
        ("--seeds", ","),
        ("--seeds", 2**64),
        ("--betas", "0,-1"),
        ("--betas", "0,nan"),
        ("--algorithm", "grpo,ppo"),
        ("--rounds", 0),
        ("--rounds", 10**9),
        ("--groups", 0),
        ("--groups", 10**9),
        ("--group-size", 1),
        ("--updates", 0),
        ("--learning-rate", "inf"),
        ("--learning-rate", 0),
        ("--epsilon", 1),
        ("--epsilon", "nan"),
        ("--output", __file__),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(cli, tmp_path, monkeypatch, flag, value):
    monkeypatch.setattr(experiment, "run_all", lambda _: pytest.fail("it ran"))
    refused = cli("lab", "--output", tmp_path / "lab", flag, value)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert flag in refused.stderr
    assert not (tmp_path / "lab").exists()


def test_divergence_is_an_error_and_never_a_figure(cli, tmp_path):
    failed = cli("lab", "--learning-rate", 1e300, "--betas", 1e300, "--output", tmp_path / "lab")
    assert failed.returncode == 1
    assert "--learning-rate" in failed.stderr
    assert not (tmp_path / "lab").exists()
