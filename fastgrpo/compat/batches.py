"""TRL's batches: one sampling call is shuffled into micro-batches, of which a step takes a few."""

import math
import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

import torch

from fastgrpo import objectives
from fastgrpo.compat import generation
from fastgrpo.compat.advantages import with_script_advantages
from fastgrpo.compat.data import RowStream, each_row
from fastgrpo.compat.rollouts import ScriptRollouts
from fastgrpo.compat.settings import AVERAGES
from fastgrpo.core import derive_seed, ranks
from fastgrpo.core.records import Row, Trajectory, trajectories_of
from fastgrpo.rollouts import training_metrics
from fastgrpo.training.batches import Batch, BatchSource, to_row, trained_tokens
from fastgrpo.training.checkpointing import restore_batch

_EVAL_COMPLETIONS = 256  # in one call to a rank's sampler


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
        first, *others = ranks.gather([batch.reused() for batch in self._waiting])
        return {"batches": first, "other_ranks": others, "entropy": self.trainer.script_log.entropy}

    def restore(self, state: Any) -> None:
        shares = [state["batches"], *state.get("other_ranks", ())]
        if len(shares) == ranks.count():  # with another number of ranks, a new call takes their place
            self._waiting.extend(map(restore_batch, shares[ranks.index()]))
        self.trainer.script_log.entropy = state["entropy"]

    def _sample(self, step: int) -> list[Batch]:
        """Return the batches of one sampling call. The first carries the call's groups and metrics."""
        trainer, args = self.trainer, self.trainer.args
        started = time.perf_counter()
        seed = derive_seed(args.seed, step)
        is_corrected = args.vllm_importance_sampling_correction
        trainer.model.train()  # by which a `rollout_func` tells training from an evaluation
        groups = self.rollouts.roll_out(self.rows.next_rows(), args.num_generations, seed, is_corrected=is_corrected)
        groups = with_script_advantages(groups, trainer)
        trainer.script_log.add_groups("train", groups)
        scoring_seconds = self.rollouts.worker.scoring_seconds
        rollout_seconds = time.perf_counter() - started - scoring_seconds

        micro_batch = args.per_device_train_batch_size
        trajectories = _shuffled(trajectories_of(groups), micro_batch, seed)
        first, *later = to_batches(trajectories, trainer, micro_batch, args.gradient_accumulation_steps)
        trainer.model.train()  # as in TRL. Otherwise dropout would depend on whether a step or an evaluation came last
        for batch in later:  # the first step finds its own on the way
            trainer.learner.note_logprobs(batch)

        tokens = sum(sum(each.mask) for each in trajectories)
        first.groups = groups
        # vLLM's log-probs include a repetition penalty, so their gap to the trainer's would look like a fault.
        if not (trainer.backend.engine and generation.has_penalty(args)):
            first.policy_version = trainer.learner.version
        first.metrics = training_metrics(groups) | {
            "tokens": tokens,
            "tokens_per_second": tokens / rollout_seconds,
            "rollout_seconds": rollout_seconds,
            "scoring_seconds": scoring_seconds,
        }
        return [first, *later]


def _shuffled(trajectories: Sequence[Trajectory], micro_batch: int, seed: int) -> list[Trajectory]:
    """Shuffle what each rank has sampled, and then take a micro-batch from each in turn."""
    generator = random.Random(seed)
    shares = [list(block) for block in ranks.blocks(trajectories)]
    for share in shares:
        generator.shuffle(share)
    in_turns = []
    for start in range(0, len(shares[0]), micro_batch):
        for share in shares:
            in_turns += share[start : start + micro_batch]
    return in_turns


def eval_losses(trainer: Any, dataset: Any) -> tuple[int, list[float]]:
    """Return the number of rows, and the loss of each of TRL's evaluation batches. Many are sampled at once."""
    args = trainer.args
    samples = args.num_generations_eval or args.num_generations
    prompts_per_batch = max(1, args.per_device_eval_batch_size * ranks.count() // samples)
    batches_per_call = max(1, _EVAL_COMPLETIONS * ranks.count() // (prompts_per_batch * samples))
    if trainer.rollout_func:  # it may have memory for no more than TRL gives it
        batches_per_call = 1
    rollouts = ScriptRollouts(trainer)
    rows = each_row(dataset)
    count = 0
    losses = []
    while part := list(islice(rows, prompts_per_batch * batches_per_call)):
        trainer.model.eval()
        sampled = rollouts.roll_out(_padded(part, samples), samples, derive_seed(args.seed, "evaluation", count))
        trainer.model.eval()  # again, since a `rollout_func` may have left it in training
        count += len(part)
        for start in range(0, len(sampled), prompts_per_batch):
            groups = with_script_advantages(sampled[start : start + prompts_per_batch], trainer)
            trainer.script_log.add_groups("eval", groups)
            trajectories = trajectories_of(groups)
            [batch] = to_batches(trajectories, trainer, math.ceil(len(trajectories) / ranks.count()), 1)
            metrics = trainer.learner.evaluate(batch)
            trainer.script_log.add_update("eval", training_metrics(groups) | metrics, len(trajectories))
            losses.append(metrics["loss"])
    return count, losses


def _padded(rows: Sequence[Any], samples: int) -> list[Any]:
    """Repeat the first rows until the ranks can share the completions equally."""
    multiple = ranks.count() // math.gcd(ranks.count(), samples)
    return list(islice(cycle(rows), math.ceil(len(rows) / multiple) * multiple))


def to_batches(trajectories: Sequence[Trajectory], trainer: Any, micro_batch: int, accumulation: int) -> list[Batch]:
    """Return a batch for each step, weighted as TRL's `loss_type` does, less the rows that cannot change the loss.

    The trajectories are those of all ranks, which take a micro-batch of them in turn.
    """
    loss_type, masks_truncated = trainer.args.loss_type, trainer.args.mask_truncated_completions
    lengths = [trained_tokens(each, masks_truncated) for each in trajectories]
    size = min(micro_batch * accumulation * ranks.count(), len(trajectories))

    # BNPO averages within each micro-batch, and the others over the whole sampling call. LUSPO ignores length.
    span = micro_batch if loss_type == "bnpo" else len(trajectories)
    max_tokens = 1 if loss_type == "luspo" else trainer.run_config.rollout.max_tokens
    weights: list[float] = []
    for part in torch.tensor(lengths).double().split(span):
        weights += (objectives.row_weights(part, AVERAGES[loss_type], max_tokens) * len(part) / size).tolist()

    algorithm = trainer.algorithm
    batches = []
    for start in range(0, len(trajectories), size):
        rows, tokens = [], 0
        for at, trajectory in enumerate(trajectories[start : start + size], start):
            if not (algorithm.counts_every_row or (lengths[at] and (trajectory.advantage or algorithm.beta))):
                continue
            tokens = sum(lengths[start : start + size])
            number, rank = divmod((at - start) // micro_batch, ranks.count())
            if rank == ranks.index():
                row = to_row(trajectory, weights[at])
                if masks_truncated and trajectory.truncated:  # TRL hides it from the model, but not its prompt
                    prompt = trajectory.ids[: len(trajectory.ids) - len(trajectory.completion_ids)]
                    row = Row(prompt, (False,) * len(prompt))
                rows.append(replace(row, micro_batch=(number, rank), is_read_whole=bool(algorithm.router_coef)))
        batches.append(Batch(rows, tokens))
    return batches
