"""Episodes of several turns on the Unsloth backend."""

from dataclasses import replace

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.training.batches import make_batch
from tests import gradients
from tests.episodes.plays import Echo
from tests.episodes.test_training import LETTERS, played
from tests.gpu_stack import runs
from tests.gpu_stack.runs import ROUNDING, series

GAME = {"prompt__style": "none", "rollout__stop": LETTERS, "rollout__max_tokens": 30, "rollout__episode_tokens": 110}


@runs.on("l4")
def test_the_gradient_is_the_plain_masked_one(card, qwen, tmp_path):
    config = load_config("gpu", {"environment": Echo}, runs.settings(qwen, **GAME, rollout__temperature=1.0))
    with gradients.open_trainer(config, tmp_path) as trainer:
        gradients.nudge(trainer.backend.trainable_parameters, 0.03)
        groups = played(trainer, problems=2)
        episodes = gradients.trajectories_of(groups)
        assert max(each.outcome.turns for each in episodes) >= 3
        assert max(len(each.completion_ids) for each in episodes) <= 110
        groups = [g.with_values("score", [replace(t.score, reward=len(t.ids)) for t in g.trajectories]) for g in groups]
        assert trainer.learner.compute_gradient(make_batch(groups, config))["sampler_gap"] < ROUNDING
        found = gradients.gradient(trainer.backend)
        expected = gradients.gradient_of(trainer.backend, gradients.plain_loss(trainer, groups))
        assert gradients.relative_error(found, expected) < 0.05


def test_later_turns_follow_the_weights(qwen, tmp_path):
    settings = runs.settings(qwen, **GAME, train__steps=3, eval__size=2)
    fastgrpo.train("gpu", task={"environment": Echo}, output=tmp_path, settings=settings)
    assert min(series(tmp_path, "turns")) > 2
    runs.assert_rollouts_follow_the_weights(tmp_path)
