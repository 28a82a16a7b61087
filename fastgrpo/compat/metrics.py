"""Our records under TRL's metric names."""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import nan
from statistics import fmean, stdev
from typing import Any, Literal

import torch
from torch import Tensor

from fastgrpo import objectives
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.core import ranks
from fastgrpo.core.records import Group, Metrics, Trajectory, trajectories_of
from fastgrpo.rollouts import training_metrics
from fastgrpo.training.loss import LossInputs, LossOutput, policy_loss

Mode = Literal["train", "eval"]


class ScriptLog:
    """Collects values where TRL's `log` looks for them. That averages them, and prints the completions on request.

    The values are over all ranks, so every rank must make the same calls.
    """

    def __init__(self, trainer: Any) -> None:
        # For each micro-batch of the update in progress, [rows, 2]: the shares of tokens clipped below and above.
        self.clipped_shares: list[Tensor] = []
        self._trainer = trainer
        self._steps: list[Metrics] = []
        self.entropy = nan

    def logged_loss(self, logprobs: Tensor, inputs: LossInputs, algorithm: Algorithm) -> LossOutput:
        """Return `policy_loss`, with the further figures that TRL logs."""
        loss, metrics = policy_loss(logprobs, inputs, algorithm)
        below = metrics["clip_fraction"] & (inputs.advantages < 0)
        above = metrics["clip_fraction"] & (inputs.advantages > 0)
        lengths = inputs.mask.sum(1, keepdim=True).clamp(min=1)
        self.clipped_shares.append(torch.stack([below.sum(1), above.sum(1)], 1) / lengths)
        metrics["clipped_above"] = above
        current = logprobs.detach()
        old = current if inputs.old_logprobs is None else inputs.old_logprobs
        reference = inputs.reference_logprobs
        if algorithm.beta and reference is not None:
            metrics["kl_penalty"] = objectives.kl_penalty(current, old, reference, inputs.mask, algorithm)
        if algorithm.clip == "gamma":
            sampled = inputs.sampled_logprobs if algorithm.sampler_correction else None
            weights = objectives.gamma_weights(current, old, inputs.mask, inputs.advantages, algorithm, sampled)
            metrics["gamma_weight_sum"] = weights.sum()
        if inputs.entropies is not None and inputs.bonus_weights is not None:  # for the adaptive bonus to follow
            metrics["bonus_share"] = inputs.bonus_weights > 0
            metrics["bonus_entropy"] = inputs.entropies * metrics["bonus_share"]
        return loss, metrics

    def add_groups(self, mode: Mode, groups: Sequence[Group]) -> None:
        """Add all ranks' groups, with their advantages, and what each rank's reward functions logged for them."""
        trainer = self._trainer
        trajectories = trajectories_of(groups)
        if mode == "train":
            prompts = sum(len(each.ids) - len(each.completion_ids) for each in trajectories)
            trainer.state.num_input_tokens_seen += prompts + sum(sum(each.mask) for each in trajectories)
        trainer._metrics[mode]["num_tokens"] = [trainer.state.num_input_tokens_seen]
        self._add(mode, _rollout_metrics(groups, trainer.args))
        trainer._logs["advantages"].extend(each.advantage for each in trajectories)
        for name in _reward_names(trajectories):
            values = (each.score.rewards.get(name) for each in trajectories)
            trainer._logs["rewards"][name].extend(nan if value is None else value for value in values)
        self._add_rewards_own(mode, len(trajectories))

    def _add_rewards_own(self, mode: Mode, rows: int) -> None:
        """Add what reward functions gave to `log_metric` and `log_extra`. A rank may have given nothing."""
        trainer = self._trainer
        metrics, extras = zip(*ranks.gather((trainer._pending_metrics, trainer._pending_extra_logs)), strict=True)
        for name in dict.fromkeys(chain(*metrics)):
            self._add(mode, {name: fmean(chain.from_iterable(own.get(name, ()) for own in metrics))})
        blank = [None] * (rows // ranks.count())
        for column in dict.fromkeys(chain(*extras)):
            for own in extras:
                trainer._logs["extra"][column].extend(own.get(column, blank))
        trainer._pending_metrics.clear()
        trainer._pending_extra_logs.clear()

    def add_update(self, mode: Mode, ours: Metrics, rows: int) -> None:
        """Add an update's metrics. They and the number of `rows` are over all ranks."""
        shares = list(chain(*ranks.gather([each.cpu() for each in self.clipped_shares])))
        args = self._trainer.args
        self._add(mode, _update_metrics(ours, shares, rows, args.loss_type))
        accumulation = args.gradient_accumulation_steps if mode == "train" else 1
        self._add(mode, _further_terms(ours, args.loss_type, accumulation))
        self._add(mode, {"entropy": ours["entropy"]})
        self.clipped_shares.clear()

    def add_step(self, ours: Metrics) -> None:
        args = self._trainer.args
        self.entropy = ours.get("entropy", self.entropy)  # a step that samples nothing has none of its own
        rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks.count()
        self.add_update("train", ours | {"entropy": self.entropy}, rows)
        self._add("train", {"step_time": ours["seconds"]})
        self._steps.append(ours)

    def flush(self) -> None:
        """Log the steps since the last time."""
        steps, self._steps = self._steps, []
        if steps:
            self._trainer.model.train()  # by which TRL tells training's metrics from an evaluation's
            latest = {name: steps[-1][name] for name in ("grad_norm", "learning_rate")}
            self._trainer.log({"loss": fmean(step["loss"] for step in steps), **latest})

    def _add(self, mode: Mode, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._trainer._metrics[mode][name].append(value)


def _rollout_metrics(groups: Sequence[Group], args: Any) -> Metrics:
    trajectories = trajectories_of(groups)
    scores = [each.score for each in trajectories]
    ours = training_metrics(groups)
    metrics = {"completions/clipped_ratio": ours["truncated"]}
    ended = [each for each in trajectories if not each.truncated]
    for name, own in {"length": trajectories, "terminated_length": ended}.items():
        lengths = [sum(each.mask) for each in own] or [0]
        found = {"mean": fmean(lengths), "min": min(lengths), "max": max(lengths)}
        metrics |= {f"completions/{kind}_{name}": float(value) for kind, value in found.items()}
    if "tool_calls" in ours:
        metrics["tools/call_frequency"] = ours["tool_calls"]
        metrics["tools/failure_frequency"] = ours["tool_failures"] / ours["tool_calls"] if ours["tool_calls"] else 0.0
    for name in _reward_names(trajectories):
        mean, deviation = _spread(score.rewards.get(name) for score in scores)
        metrics |= {f"rewards/{name}/mean": mean, f"rewards/{name}/std": deviation}
    metrics["reward"], metrics["reward_std"] = _spread(score.reward for score in scores)
    if args.multi_objective_aggregation == "normalize_then_sum":  # which scales by the whole batch's deviation
        return metrics | {"frac_reward_zero_std": float(not any(each.advantage for each in trajectories))}
    pools = [trajectories] if args.scale_rewards == "batch" else [group.trajectories for group in groups]
    deviations = []
    for pool in pools:
        _, deviation = _spread(each.score.reward for each in pool)
        deviations.append(deviation if len(pool) > 1 else 0.0)
    return metrics | {"frac_reward_zero_std": fmean(deviation <= 1e-8 for deviation in deviations)}


def _update_metrics(ours: Metrics, clipped_shares: Sequence[Tensor], rows: int, loss_type: str) -> Metrics:
    """Translate an update's metrics. `rows` also counts those that were skipped, and so were not clipped."""
    clipped = ours.get("clip_fraction", 0.0)
    above = ours.get("clipped_above", 0.0)
    metrics = {"kl": ours["kl_penalty"]} if "kl_penalty" in ours else {}
    if loss_type == "cispo":
        return metrics | {"cispo_clip_ratio": above}
    if loss_type == "vespo":
        return metrics | {"vespo/phi_seq_mean": ours["gamma_weight_sum"] / rows}
    if loss_type == "sapo":
        return metrics
    shares = torch.cat([torch.zeros(0, 2), *clipped_shares])
    return metrics | {
        "clip_ratio/low_mean": clipped - above,
        "clip_ratio/high_mean": above,
        "clip_ratio/region_mean": clipped,
        "clip_ratio/low_min": float(shares[:, 0].min()) if len(shares) == rows else 0.0,
        "clip_ratio/high_max": max(shares[:, 1].tolist(), default=0.0),
    }


def _further_terms(ours: Metrics, loss_type: str, accumulation: int) -> Metrics:
    """Translate the metrics of the entropy bonus and of the router loss."""
    names = {"policy_loss": "policy_loss", "entropy_coef": "entropy_coef", "router_loss": "aux_loss"}
    metrics = {theirs: ours[name] for name, theirs in names.items() if name in ours}
    if "policy_loss" in metrics and loss_type in ("cispo", "dapo", "vespo"):  # TRL logs a micro-batch's part of it
        metrics["policy_loss"] /= accumulation
    return metrics


def _reward_names(trajectories: Sequence[Trajectory]) -> list[str]:
    return list(dict.fromkeys(name for each in trajectories for name in each.score.rewards))


def _spread(values: Iterable[float | None]) -> tuple[float, float]:
    """Return the mean and the standard deviation of the values that are given."""
    given = [value for value in values if value is not None]
    return fmean(given) if given else nan, stdev(given) if len(given) > 1 else nan
