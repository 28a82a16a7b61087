"""Makes the default task hard enough for the model. A group that is all right teaches nothing."""

import logging

from fastgrpo import backends
from fastgrpo.config import Config
from fastgrpo.config.task import HARDER_SUMS
from fastgrpo.core import derive_seed, ranks
from fastgrpo.gym import Gym
from fastgrpo.problems import GymTask
from fastgrpo.rollouts import RolloutWorker, training_metrics

log = logging.getLogger(__name__)

_PROBLEMS = 32
_SAMPLES = 2
_NEARLY_ALL = 0.75  # of sampled answers. Greedy ones, which the evaluation takes, are right more often


def with_room_to_learn(config: Config, backend: "backends.Backend") -> Config:
    """Return the config with the easiest sums that the model often gets wrong, or else with the hardest."""
    with Gym() as gym:
        for params in HARDER_SUMS:
            accuracy = _lenient_accuracy(config, backend, gym)
            if accuracy < _NEARLY_ALL:
                break
            if ranks.is_writer():
                log.info("The model gets %.0f%% of these sums right. Moving to task.params=%s.", 100 * accuracy, params)
            config = config.updated("task", params=params)
    return config


def _lenient_accuracy(config: Config, backend: "backends.Backend", gym: Gym) -> float:
    """Measure accuracy on training problems, leniently: a model that lacks only the tags soon learns them."""
    # train.seed has no say, so that runs which differ only in it meet the same held-out problems.
    task = GymTask(config.task.model_copy(update={"rewards": []}), gym, run_seed=0)
    worker = RolloutWorker.for_tasks(config, {task.name: task}, backend)
    renderer = worker.renderer
    prompts = [renderer.render(task.next_problem()) for _ in range(_PROBLEMS)]
    sampling = renderer.sampling(_SAMPLES, config.rollout.temperature, derive_seed(config.task.seed, "difficulty"))
    groups = worker.rollout_on_all_ranks(list(filter(renderer.fits, prompts)), sampling)
    return training_metrics(groups).get("lenient_accuracy", 0.0)
