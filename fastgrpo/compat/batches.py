"""TRL's batches: one sampling call is shuffled into micro-batches, of which a step takes a few."""

import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from fastgrpo import objectives
from fastgrpo.compat.data import RowStream, each_row
from fastgrpo.compat.rollouts import ScriptRollouts
from fastgrpo.compat.settings import AVERAGES
from fastgrpo.core import derive_seed
from fastgrpo.core.records import Trajectory, trajectories_of
from fastgrpo.rollouts import training_metrics
from fastgrpo.training.batches import Batch, BatchSource, to_row, trained_tokens, with_advantages
from fastgrpo.training.checkpointing import restore_batch

_EVAL_COMPLETIONS = 256  # in one call to the sampler


@dataclass
class ScriptBatches(BatchSource):
    trainer: Any
    rows: RowStream
    rollouts: ScriptRollouts
    _waiting: deque[Batch] = field(default_factory=deque)

    def next(self, step: int, trainer_state: Any = None) -> Batch:
        if self._waiting:
            return self._waiting.popleft().reused()
        self._waiting.extend(self._sample(step) * self.trainer.args.num_iterations)
        return self._waiting.popleft()

    def state(self) -> Any:
        return {"batches": [batch.reused() for batch in self._waiting], "entropy": self.trainer.script_log.entropy}

    def restore(self, state: Any) -> None:
        self._waiting.extend(map(restore_batch, state["batches"]))
        self.trainer.script_log.entropy = state["entropy"]

    def _sample(self, step: int) -> list[Batch]:
        """Return the batches of one sampling call. The first carries the call's groups and metrics."""
        trainer, args = self.trainer, self.trainer.args
        started = time.perf_counter()
        seed = derive_seed(args.seed, step)
        is_corrected = args.vllm_importance_sampling_correction
        groups = self.rollouts.roll_out(self.rows.next_rows(), args.num_generations, seed, is_corrected=is_corrected)
        groups = with_advantages(groups, args.scale_rewards)
        trainer.script_log.add_groups("train", groups)
        scoring_seconds = self.rollouts.worker.scoring_seconds
        rollout_seconds = time.perf_counter() - started - scoring_seconds

        trajectories = trajectories_of(groups)
        random.Random(seed).shuffle(trajectories)
        micro_batch = args.per_device_train_batch_size
        first, *later = to_batches(trajectories, trainer, micro_batch, args.gradient_accumulation_steps)
        trainer.model.train()  # as in TRL. Otherwise dropout would depend on whether a step or an evaluation came last
        for batch in later:  # the first step finds its own on the way
            if batch.rows:
                batch.old_logprobs = trainer.learner.logprobs(batch.rows)

        tokens = sum(sum(each.mask) for each in trajectories)
        first.groups = groups
        first.policy_version = trainer.learner.version
        first.metrics = training_metrics(groups) | {
            "tokens": tokens,
            "tokens_per_second": tokens / rollout_seconds,
            "rollout_seconds": rollout_seconds,
            "scoring_seconds": scoring_seconds,
        }
        return [first, *later]


def eval_losses(trainer: Any, dataset: Any) -> tuple[int, list[float]]:
    """Return the number of rows, and the loss of each of TRL's evaluation batches. Many are sampled at once."""
    args = trainer.args
    samples = args.num_generations_eval or args.num_generations
    prompts_per_batch = max(1, args.per_device_eval_batch_size // samples)
    batches_per_call = max(1, _EVAL_COMPLETIONS // (prompts_per_batch * samples))
    rollouts = ScriptRollouts(trainer)
    rows = each_row(dataset)
    count = 0
    losses = []
    trainer.model.eval()
    while part := list(islice(rows, prompts_per_batch * batches_per_call)):
        sampled = rollouts.roll_out(part, samples, derive_seed(args.seed, "evaluation", count))
        count += len(part)
        for start in range(0, len(sampled), prompts_per_batch):
            groups = with_advantages(sampled[start : start + prompts_per_batch], args.scale_rewards)
            trainer.script_log.add_groups("eval", groups)
            trajectories = trajectories_of(groups)
            [batch] = to_batches(trajectories, trainer, len(trajectories), 1)
            with torch.no_grad():
                metrics = trainer.learner.accumulate(batch, backward=lambda loss: None)
            trainer.script_log.add_update("eval", training_metrics(groups) | metrics, len(trajectories))
            losses.append(metrics["loss"])
    return count, losses


def to_batches(trajectories: Sequence[Trajectory], trainer: Any, micro_batch: int, accumulation: int) -> list[Batch]:
    """Return a batch for each step, weighted as TRL's `loss_type` does, less the rows that cannot change the loss."""
    loss_type = trainer.args.loss_type
    lengths = [trained_tokens(each, trainer.args.mask_truncated_completions) for each in trajectories]
    size = min(micro_batch * accumulation, len(trajectories))

    # BNPO averages within each micro-batch, and the others over the whole sampling call. LUSPO ignores length.
    span = micro_batch if loss_type == "bnpo" else len(trajectories)
    max_tokens = 1 if loss_type == "luspo" else trainer.run_config.rollout.max_tokens
    weights: list[float] = []
    for part in torch.tensor(lengths).double().split(span):
        weights += (objectives.row_weights(part, AVERAGES[loss_type], max_tokens) * span / size).tolist()

    batches = []
    for start in range(0, len(trajectories), size):
        rows = []
        for at, trajectory in enumerate(trajectories[start : start + size], start):
            if lengths[at] and (trajectory.advantage or trainer.beta):
                rows.append(to_row(trajectory, weights[at]))
        batches.append(Batch(rows, sum(lengths[start : start + size]) if rows else 0))
    return batches
