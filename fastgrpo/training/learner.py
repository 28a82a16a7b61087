"""From a batch's rows to an optimiser step."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo import objectives
from fastgrpo.backends.base import Backend
from fastgrpo.backends.predictions import Wanted
from fastgrpo.core import DivergedError, RunError, ranks
from fastgrpo.core.records import Metrics, Row
from fastgrpo.core.shards import whole
from fastgrpo.training.batches import Batch
from fastgrpo.training.events import Events
from fastgrpo.training.loss import Loss, LossInputs
from fastgrpo.training.survey import Survey, look_ahead, survey

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_SKIPS_IN_A_ROW = 5
_SCALER_HALVINGS = 16  # float16's loss scale starts at 2**16, and each halving costs a step


class Learner:
    """Updates the trainer's model. Settings are read from the trainer at each step, as callbacks may change them."""

    def __init__(self, trainer: Any, loss: Loss) -> None:
        self.trainer = trainer
        self.backend: Backend = trainer.backend
        self.loss = loss
        self._skips_in_a_row = 0
        self._started = 0.0  # when the update in progress began

    @property
    def version(self) -> int:
        """The number of finished steps. One whose gradient was dropped counts too."""
        return self.trainer.state.global_step

    def backward(self, batch: Batch) -> Metrics:
        """Leave the clipped gradient of the batch's loss in the model, and return the update's metrics."""
        self._started = time.perf_counter()
        kl_every = self.trainer.run_config.train.kl_every
        measure_kl = kl_every > 0 and (self.version + 1) % kl_every == 0
        metrics = self.compute_gradient(batch, measure_kl=measure_kl)

        max_norm = self.trainer.args.max_grad_norm or math.inf
        norm = float(whole(self.trainer.accelerator.clip_grad_norm_(self.trainer.model.parameters(), max_norm)))
        is_skipped = not math.isfinite(norm)
        if is_skipped:
            log.warning("Skipping step %d: its gradient is not finite.", self.version + 1)
            self.trainer.model.zero_grad(set_to_none=True)  # the optimiser leaves weights without a gradient alone
            self._skips_in_a_row += 1
        elif batch.tokens:  # an empty batch's gradient is finite even if the model has diverged
            self._skips_in_a_row = 0
        return metrics | {"grad_norm": norm, "skipped_steps": int(is_skipped)}

    def step(self, events: Events) -> Metrics:
        """Apply the gradient, and advance the schedule and the version."""
        trainer = self.trainer
        events.fire("on_pre_optimizer_step")
        trainer.optimizer.step()
        events.fire("on_optimizer_step")
        learning_rate = trainer.lr_scheduler.get_last_lr()[0]
        if not trainer.accelerator.optimizer_step_was_skipped:  # float16's loss scaler skips after an overflow
            trainer.lr_scheduler.step()
        trainer.model.zero_grad()
        trainer.state.global_step += 1
        return {"learning_rate": learning_rate, "update_seconds": time.perf_counter() - self._started}

    def raise_if_diverged(self) -> None:
        allowance = _SCALER_HALVINGS if self.trainer.accelerator.scaler else 0
        if self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW + allowance:
            raise DivergedError(
                f"The gradient was NaN or infinite {self._skips_in_a_row} times in a row; none was applied. "
                "Start a new run with model.dtype=bfloat16 or float32, or with a lower train.learning_rate."
            )

    def compute_gradient(self, batch: Batch, *, measure_kl: bool = False) -> Metrics:
        """Sum the gradient and the metrics over all ranks. When memory runs out, retry with smaller micro-batches."""
        self.trainer.model.train()
        surveyed = self._survey(batch)

        def from_zero() -> Metrics:
            # Zeros, not None: a step without signal must still decay the weights and Adam's moments.
            for parameter in self.backend.trainable_parameters:
                parameter.grad = torch.zeros_like(parameter)
            return self.accumulate(batch, surveyed, self.trainer.accelerator.backward, measure_kl=measure_kl)

        metrics = self._within_memory(batch, from_zero)
        metrics = _summed(metrics | {"rows_updated": len(batch.rows)})
        # Not before the gather, in which a rank that is done helps the others. FSDP has summed its own gradients.
        if not self.backend.trains_shards:
            ranks.sum_gradients(self.backend.trainable_parameters)
        gap, fresh_share = metrics.pop("fresh_gap", 0), metrics.pop("fresh_share", 0)
        if fresh_share:
            metrics["sampler_gap"] = gap / fresh_share
        return metrics

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Metrics:
        """Return the batch's loss and metrics over all ranks, without a gradient."""
        return _summed(self.accumulate(batch, self._survey(batch), backward=lambda loss: None))

    def note_logprobs(self, batch: Batch) -> None:
        """Give a batch that waits for a later step its old and reference log-probs, before either model changes."""
        if batch.rows:
            batch.old_logprobs = self.logprobs(batch.rows)
            if self.trainer.algorithm.beta:
                with self.backend.reference_policy():
                    batch.reference_logprobs = self.logprobs(batch.rows)

    def _survey(self, batch: Batch) -> Survey:
        """Take the statistics that the loss needs of the whole batch, over all ranks."""
        algorithm = self.trainer.algorithm
        temperature = self.trainer.run_config.rollout.temperature
        ahead = self._within_memory(batch, lambda: look_ahead(self.backend, batch.rows, algorithm, temperature))
        return survey(batch.rows, ahead, algorithm)

    def _within_memory(self, batch: Batch, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                if not self.backend.use_less_memory(max(len(row.inputs) for row in batch.rows)):
                    raise RunError(
                        "Out of memory on a single row. Free the device's memory and run the same command, "
                        "or start a new run with a lower rollout.max_tokens or a smaller model."
                    ) from error
            log.warning("Out of memory; trying again with %d tokens at a time.", self.backend.micro_batch_tokens)
            torch.cuda.empty_cache()

    def accumulate(
        self, batch: Batch, surveyed: Survey, backward: Callable[[Tensor], None], *, measure_kl: bool = False
    ) -> Metrics:
        """Compute the loss of this rank's rows one micro-batch at a time, and call `backward` on each."""
        if not batch.rows:
            return {"loss": 0.0}
        algorithm = self.trainer.algorithm
        if (algorithm.beta or measure_kl) and batch.reference_logprobs is None:
            with self.backend.reference_policy():
                batch.reference_logprobs = self.logprobs(batch.rows)

        # The clipped ratio needs old log-probs. A batch that is used again has those of its first update.
        # In that first update they are None, which the loss reads as "the current ones", so that the ratio is 1.
        # But the weights that sampled a stale batch are gone, and only the sampler recorded their log-probs.
        inputs = LossInputs.of(batch, surveyed, self.backend.device)
        is_stale = batch.policy_version is not None and batch.policy_version < self.version
        if is_stale and inputs.old_logprobs is None and algorithm.clips_against_sampler:
            inputs.old_logprobs = inputs.sampled_logprobs  # the sampler correction, old over sampled, is then 1

        current = torch.zeros_like(inputs.sampled_logprobs)
        sums: dict[str, Tensor] = {}  # kept on the device: reading a number would wait for the GPU
        totals: dict[str, Tensor] = {}  # of scalars such as the loss, which weights have already made means
        temperature = self.trainer.run_config.rollout.temperature
        wanted = Wanted(temperature, entropies=algorithm.entropy_coef is not None, routing=bool(algorithm.router_coef))
        for rows, found in self.backend.predict(batch.rows, wanted):
            logprobs = found.logprobs
            loss, token_metrics = self.loss(logprobs, inputs.select(rows, found), algorithm)
            if loss.requires_grad:  # not for a row without a picture, if only the vision tower is trained
                backward(loss)
            current[rows, : logprobs.shape[1]] = logprobs.detach().to(current.dtype)
            for name, values in {"loss": loss, **token_metrics}.items():
                own = sums if values.ndim else totals
                own[name] = own.get(name, 0) + values.detach().sum()

        if inputs.old_logprobs is None:
            batch.old_logprobs = current.cpu()  # later updates on this batch need no forward pass to find them
        if batch.policy_version is not None:
            is_fresh = self._fresh_tokens(batch)
            sums["fresh_gap"] = (current - inputs.sampled_logprobs).abs().where(is_fresh, 0).sum()
            sums["fresh_share"] = is_fresh.sum()
        if inputs.reference_logprobs is not None:
            sums["kl"] = objectives.kl_estimate(current, inputs.reference_logprobs, inputs.mask).sum()

        metrics = {name: float(total) for name, total in totals.items()}
        for name, total in sums.items():
            metrics[name] = float(total) / max(batch.tokens, 1)
        return metrics

    def _fresh_tokens(self, batch: Batch) -> Tensor:
        """Return, on [rows, targets], which tokens the current weights sampled. Only there should both sides agree."""
        lines = []
        for row in batch.rows:
            versions = row.versions or (batch.policy_version,) * len(row.targets)
            lines.append(torch.tensor([version == self.version for version in versions], dtype=torch.bool))
        return pad_sequence(lines, batch_first=True).to(self.backend.device)

    @torch.no_grad()
    def logprobs(self, rows: Sequence[Row]) -> Tensor:
        """Return the log-probs of the rows' targets under the current weights, on [rows, targets] and on the CPU."""
        width = max(len(row.targets) for row in rows)
        table = torch.zeros(len(rows), width, device=self.backend.device)
        for indices, logprobs in self.backend.logprobs(rows, self.trainer.run_config.rollout.temperature):
            table[indices, : logprobs.shape[1]] = logprobs.to(table.dtype)
        return table.cpu()


def _summed(metrics: Metrics) -> Metrics:
    """Add up the ranks' metrics."""
    totals: Counter[str] = Counter()
    for rank_metrics in ranks.gather(metrics):
        totals.update(rank_metrics)
    return dict(totals)
