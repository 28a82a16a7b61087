"""Tells the user's callbacks and our monitors what the loop does, and hears their requests."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from transformers.trainer_utils import speed_metrics

from fastgrpo.core import ranks
from fastgrpo.core.records import Metrics
from fastgrpo.tracking.monitors import Monitor
from fastgrpo.training.batches import Batch
from fastgrpo.training.stopping import StopRequest


class Events:
    """Callbacks are transformers' `TrainerCallback`s, and can steer the run. Monitors only record it."""

    def __init__(self, trainer: Any, monitors: Sequence[Monitor] = (), stop: StopRequest | None = None) -> None:
        self.trainer = trainer
        self._monitors = monitors if ranks.is_writer() else ()
        self._stop = stop or StopRequest()
        self._total_loss = 0.0

    def fire(self, event: str, **details: Any) -> None:
        """Call the method `event` of every callback."""
        trainer = self.trainer
        handle = getattr(trainer.callback_handler, event)
        trainer.control = handle(trainer.args, trainer.state, trainer.control, **details)

    @contextmanager
    def training(self) -> Iterator[None]:
        state = self.trainer.state
        self.training_began()
        self.fire("on_epoch_begin")
        started = time.time()
        yield
        self.epoch_ended()
        samples = state.max_steps * self.samples_per_step()
        summary = speed_metrics("train", started, num_samples=samples, num_steps=state.max_steps)
        self.trainer.log(summary | {"total_flos": 0.0, "train_loss": self._total_loss / max(state.global_step, 1)})
        self.fire("on_train_end")

    def samples_per_step(self) -> int:
        """Count them over all ranks. In `fastgrpo train`, the arguments hold the whole batch."""
        args = self.trainer.args
        return args.per_device_train_batch_size * args.gradient_accumulation_steps

    def training_began(self) -> None:
        self.fire("on_train_begin")
        for monitor in self._monitors:
            monitor.begin(self.trainer.state.global_step)

    def epoch_ended(self) -> None:
        self.fire("on_epoch_end")

    def step_began(self) -> None:
        self.fire("on_step_begin")

    def step_ended(self, step: int, batch: Batch, update_metrics: Metrics) -> None:
        self.trainer.state.epoch = step / self.trainer.steps_per_epoch
        self.fire("on_step_end")
        metrics = {"step": step, **batch.metrics, **update_metrics}
        metrics.setdefault("rollout_seconds", 0.0)
        metrics.setdefault("scoring_seconds", 0.0)
        metrics["seconds"] = metrics["rollout_seconds"] + metrics["scoring_seconds"] + metrics["update_seconds"]
        self._total_loss += metrics["loss"]
        self.log(metrics)  # before the monitors, because a callback's `on_log` may add metrics
        for monitor in self._monitors:
            monitor.log_step(step, metrics, batch.groups)

    def log(self, metrics: Metrics) -> None:
        self.trainer.log(metrics)

    def validated(self, score: float, tasks: Mapping[str, Metrics]) -> None:
        metrics = {"eval_score": score}
        for task, task_metrics in tasks.items():
            metrics |= {f"eval_{task}/{name}": value for name, value in task_metrics.items()}
        self.fire("on_evaluate", metrics=metrics)
        # EarlyStoppingCallback compares the next score with this.
        state = self.trainer.state
        state.best_metric = score if state.best_metric is None else max(score, state.best_metric)

    def saved(self, step: int) -> None:
        self.fire("on_save")
        for monitor in self._monitors:
            monitor.log_checkpoint(step)

    def should_stop(self) -> bool:
        """Return whether a callback or a signal, on any rank, asks to stop."""
        if self._stop.check:
            self._stop.check(self.trainer.state.global_step)
        control = self.trainer.control
        is_requested = control.should_training_stop or control.should_epoch_stop
        requests, signals = zip(*ranks.gather((is_requested, self._stop.signal)), strict=True)
        self._stop.signal = self._stop.signal or max(signals)  # so that every rank exits alike
        return any(requests) or any(signals)
