"""Our GRPOTrainer. TRL's loop runs the optimiser, schedule, checkpoints and callbacks; the step is ours.

Import this after the backend: Unsloth replaces `trl.GRPOTrainer` with a class of its own.
"""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, TrainerCallback

from fastgrpo import algorithms
from fastgrpo.errors import RunError
from fastgrpo.training import arguments
from fastgrpo.training.metrics import rollout_metrics
from fastgrpo.training.rollouts import Collector, Rollouts
from fastgrpo.training.update import Update

log = logging.getLogger(__name__)


class GRPOTrainer(trl.GRPOTrainer):
    rollouts: Rollouts
    update: Update

    def __init__(
        self, collector: Collector, checkpoints: Path, callbacks: Sequence[TrainerCallback] = ()
    ) -> None:
        self.collector = collector
        self.config = collector.config
        self.backend = collector.backend
        self.algorithm = algorithms.resolve(self.config.train)
        self._step_metrics: dict[str, float] = {}
        self._update_started = 0.0
        wanted = arguments.wanted_arguments(self.config, self.backend, checkpoints)
        full_precision = {parameter: parameter.data for parameter in self.backend.trainable_parameters}
        super().__init__(
            model=self.backend.model,
            processing_class=self.backend.tokenizer.pretrained,
            args=arguments.build_arguments(wanted),
            reward_funcs=[collector.scorer.groups],
            train_dataset=Dataset.from_dict(
                {"prompt": [""]}
            ),  # TRL demands one; the collector has the problems
            callbacks=list(callbacks),
        )
        # On a 4-bit model TRL rounds the adapter to bfloat16, which loses small updates.
        for parameter, data in full_precision.items():
            parameter.data = data
        self.args.beta = self.beta = self.algorithm.beta
        arguments.check_arguments(self.args, wanted)
        self.remove_callback(PrinterCallback)

    @property
    def has_fresh_rollouts(self) -> bool:
        """Whether the step that just ended was the first on its rollouts."""
        return (self.state.global_step - 1) % self.algorithm.updates_per_batch == 0

    def get_train_dataloader(self) -> DataLoader[Any]:
        return DataLoader([{"step": step} for step in range(self.args.max_steps)], batch_size=None)  # type: ignore[arg-type]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step, metrics = self.state.global_step + 1, {"rollout_seconds": 0.0, "scoring_seconds": 0.0}
        if (step - 1) % self.algorithm.updates_per_batch == 0:
            self.rollouts = self.collector.collect(step, self.state)
            self.update = Update(self.rollouts.kept, self.algorithm, self.config.rollout, self.backend)
            metrics = rollout_metrics(self.rollouts)
        self._update_started = time.perf_counter()
        kl_every = self.config.train.kl_every
        metrics |= self.compute_gradient(self.update, measure_kl=kl_every > 0 and step % kl_every == 0)
        self._step_metrics = {"step": step, **metrics, "rows_updated": len(self.update.rows)}
        return torch.tensor(metrics["loss"], device=self.args.device)

    def compute_gradient(self, update: Update, *, measure_kl: bool = False) -> dict[str, float]:
        """Leave the loss's gradient in the model. When memory runs out, start again with smaller pieces."""
        self.model.train()
        parameters = self.backend.trainable_parameters
        while True:
            # Zeros, not None: a step without signal must still decay the weights and Adam's moments.
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            self.accelerator.backward(parameters[0].flatten()[0] * 0)  # starts float16's loss scaler
            try:
                return update.accumulate(self.accelerator.backward, measure_kl=measure_kl)
            except torch.OutOfMemoryError as error:
                if not self.backend.use_less_memory(max(len(row.inputs) for row in update.rows)):
                    raise RunError(
                        "Out of memory on a single row. Lower rollout.max_tokens, or take a smaller model."
                    ) from error
            log.warning(
                "Out of memory; trying again with %d tokens at a time.", self.backend.micro_batch_tokens
            )
            torch.cuda.empty_cache()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics, self._step_metrics = self._step_metrics, {}
        if metrics:
            metrics["update_seconds"] = time.perf_counter() - self._update_started
            metrics["seconds"] = sum(
                metrics[f"{phase}_seconds"] for phase in ("rollout", "scoring", "update")
            )
            logs |= metrics
        super().log(logs, start_time)
