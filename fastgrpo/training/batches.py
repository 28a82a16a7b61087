"""From problems to rows: take scored groups from the queue, compute advantages, and lay the tokens out for the loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from fastgrpo import objectives
from fastgrpo.config import Config, algorithms
from fastgrpo.config.schema import RewardScaling
from fastgrpo.core import ranks
from fastgrpo.core.records import Group, Metrics, Row, Trajectory, trajectories_of
from fastgrpo.rollouts import Draw, RolloutQueue, training_metrics


@dataclass
class Batch:
    """What one optimiser step learns from."""

    rows: list[Row]  # this rank's share
    tokens: int  # how many tokens are trained on, over all ranks
    groups: list[Group] = field(default_factory=list)  # all that was sampled, for the logs
    metrics: Metrics = field(default_factory=dict)
    policy_version: int | None = None  # the learner's version when the oldest token was sampled, if any was

    # The learner fills these in, on [rows, targets], and reads them if the batch is used again.
    # They stay on the CPU, so that a checkpoint can take the batch as it is.
    old_logprobs: torch.Tensor | None = None
    reference_logprobs: torch.Tensor | None = None

    def reused(self) -> "Batch":
        """Return a copy for a further update (`train.updates_per_batch`), without what the first one logged."""
        return replace(self, groups=[], metrics={})


class BatchSource:
    """Gives the trainer its batches. Rollouts, a warm start's examples and a TRL script's batches are sources."""

    def next(self, step: int, trainer_state: Any = None) -> Batch:
        """Return the batch of this step. `trainer_state` is passed on to reward functions."""
        raise NotImplementedError

    def state(self) -> Any:
        """Return the rollouts that are sampled and not yet used up, for a checkpoint. Every rank calls this."""

    def restore(self, state: Any) -> None:
        """Take back what `state` returned, which has been through JSON."""


DrawOption = Callable[[Draw, int, Any], None]
"""Changes a step's groups before they become rows, given the step and the trainer's state. See `options/`."""


@dataclass
class RolloutBatches(BatchSource):
    """GRPO's batches: groups of completions that the model sampled and the task scored."""

    config: Config
    queue: RolloutQueue
    options: Sequence[DrawOption] = ()

    def next(self, step: int, trainer_state: Any = None) -> Batch:
        draw = self.queue.take(self.config.rollout.prompts_drawn, step, 0, trainer_state)
        before_options = list(draw.groups)  # options favour some problems, which would distort the metrics
        for option in self.options:
            option(draw, step, trainer_state)

        version = step - 1
        versions = [each for trajectory in trajectories_of(draw.groups) for each in trajectory.versions] or [version]
        batch = make_batch(draw.groups, self.config, policy_version=min(versions))
        batch.groups += draw.dropped
        task_metrics = self.queue.problems.observe(draw.drawn)  # a curriculum also sees what options drew
        batch.metrics = training_metrics(before_options) | _sampling_metrics(draw)
        batch.metrics["lag"] = version - fmean(versions)
        batch.metrics |= _by_task(before_options, task_metrics)
        return batch

    def state(self) -> Any:
        return self.queue.state()

    def restore(self, state: Any) -> None:
        self.queue.restore(state)


def make_batch(groups: Sequence[Group], config: Config, policy_version: int = 0) -> Batch:
    """Turn scored groups into rows, leaving out those that cannot change `policy_loss`'s gradient."""
    algorithm = algorithms.resolve(config.train)
    mask_void = config.train.mask_void
    if not config.teacher.alone:  # pure distillation takes no advantages from rewards
        groups = with_advantages(groups, algorithm.scale_rewards)

    # Weights are set before any row is left out, so that leaving it out does not change the gradient.
    lengths = [trained_tokens(each, algorithm.mask_truncated, mask_void) for each in trajectories_of(groups)]
    weights = objectives.row_weights(torch.tensor(lengths).double(), algorithm.average, config.rollout.max_tokens)
    lengths_and_weights = zip(lengths, weights.tolist(), strict=True)

    needs_every_row = algorithm.beta or config.teacher.distils  # either gives a gradient without an advantage
    rows_by_group = []
    tokens = 0
    for group in groups:
        rows = []
        for trajectory in group.trajectories:
            length, weight = next(lengths_and_weights)
            if length and (trajectory.advantage or needs_every_row):
                rows.append(to_row(trajectory, weight))
                tokens += length
        if rows:
            rows_by_group.append(rows)

    # A whole group goes to one rank, where its rows share the forward pass of their prompt.
    own_rows = [row for rows in ranks.share(rows_by_group) for row in rows]
    return Batch(own_rows, tokens, list(groups), policy_version=policy_version)


def with_advantages(groups: Sequence[Group], scale: RewardScaling) -> list[Group]:
    """Give each trajectory its advantage: how much better it did than the others in its group."""
    rewards = []
    for group in groups:
        scores = [trajectory.score for trajectory in group.trajectories]
        rewards.append([math.nan if score.reward is None else score.reward for score in scores])
    advantages = objectives.group_advantages(torch.tensor(rewards, dtype=torch.float64), scale).tolist()
    return [group.with_values("advantage", values) for group, values in zip(groups, advantages, strict=True)]


def trained_tokens(trajectory: Trajectory, mask_truncated: bool, mask_void: bool = False) -> int:
    """Count the tokens that the loss covers: those that the model sampled, unless the trajectory is masked."""
    if mask_truncated and trajectory.truncated:
        return 0
    if mask_void and trajectory.is_void:  # an episode with a turn that was neither a tool call nor an answer
        return 0
    return sum(trajectory.mask)


def to_row(trajectory: Trajectory, weight: float) -> Row:
    advantages = (trajectory.advantage,) * len(trajectory.ids)  # every token gets the trajectory's
    return Row(trajectory.ids, trajectory.mask, advantages, trajectory.logprobs, weight, trajectory.versions)


def _sampling_metrics(draw: Draw) -> Metrics:
    """Add up what a step's sampling cost, including the groups that were dropped."""
    trajectories = trajectories_of(draw.groups + draw.dropped)
    tokens = sum(sum(trajectory.mask) for trajectory in trajectories)
    return draw.metrics | {
        "tokens": tokens,
        "tokens_per_second": tokens / draw.metrics.get("sampling_seconds", draw.metrics["rollout_seconds"]),
        "scorer_errors": sum(trajectory.score.error is not None for trajectory in trajectories),
        "replaced_groups": len(draw.dropped),
    }


def _by_task(groups: Sequence[Group], task_metrics: dict[str, Metrics]) -> Metrics:
    """Return a single task's metrics as they are. In a mix, put each task's under task/NAME/."""
    if len(task_metrics) == 1:
        return next(iter(task_metrics.values()))
    metrics = {}
    for task, own in task_metrics.items():
        task_groups = [group for group in groups if group.problem.task == task]
        for name, value in (training_metrics(task_groups) | own).items():
            metrics[f"task/{task}/{name}"] = value
    return metrics
