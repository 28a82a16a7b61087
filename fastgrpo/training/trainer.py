"""The training loop.

TRL's trainer provides the optimiser, the schedule, mixed precision and the callback handler. Its own loop, sampler
and loss are not used. Import this after the backend has loaded, because Unsloth replaces `trl.GRPOTrainer`.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import trl
from transformers import PrinterCallback, TrainerCallback

from fastgrpo.backends.base import Backend
from fastgrpo.config import Config, algorithms
from fastgrpo.training import trl_setup
from fastgrpo.training.batches import BatchSource
from fastgrpo.training.checkpointing import Checkpointer
from fastgrpo.training.events import Events
from fastgrpo.training.learner import Learner
from fastgrpo.training.loss import Loss, policy_loss


class Validation(Protocol):
    """Measures the model between two steps."""

    def is_due(self, step: int) -> bool: ...

    def run(self, step: int, events: Events) -> None: ...


class GRPOTrainer(trl.GRPOTrainer):
    def __init__(
        self,
        config: Config,
        backend: Backend,
        output: Path,
        callbacks: Sequence[TrainerCallback] = (),
        loss: Loss = policy_loss,
    ) -> None:
        arguments = trl_setup.wanted_arguments(config, backend, output)
        with trl_setup.protecting(backend.model):
            super().__init__(
                model=backend.model,
                processing_class=backend.tokenizer.pretrained,
                args=trl_setup.build_arguments(arguments),
                callbacks=list(callbacks),
                # TRL refuses to start without these two. Only its own loop would read them.
                reward_funcs=[trl_setup.no_reward],
                train_dataset=trl_setup.PLACEHOLDER_DATASET,
            )
        self.args.beta = self.beta = arguments["beta"]  # only now, or TRL would have built a reference model
        trl_setup.check_arguments(self.args, arguments)
        self.remove_callback(PrinterCallback)

        self.run_config = config
        self.backend = backend
        self.algorithm = algorithms.resolve(config.train)
        if self.algorithm.sampler_correction is None:
            self.algorithm = replace(self.algorithm, sampler_correction=backend.sampler_differs)
        self.steps_per_epoch = config.train.steps  # to callbacks, the whole run is one epoch
        self.learner = Learner(self, loss)

    def train(
        self, batches: BatchSource, events: Events, checkpointer: Checkpointer, validator: Validation | None = None
    ) -> None:
        """Train from the last checkpoint until `train.steps`, a callback's request or a signal."""
        trl_setup.prepare_to_train(self)
        checkpointer.restore()
        with checkpointer.saving_on_error(), events.training():
            checkpointer.restore_random_states()  # not earlier: a callback may draw numbers as training begins

            while self.state.global_step < self.state.max_steps:
                step = self.state.global_step + 1
                events.step_began()
                batch = batches.next(step, self.state)  # sample with the current weights, score, compute advantages
                metrics = self.learner.backward(batch)  # the clipped gradient of the batch's loss

                with checkpointer.changing_weights():  # a half-finished step must never be saved
                    metrics |= self.learner.step(events)
                    events.step_ended(step, batch, metrics)

                if validator and validator.is_due(step):
                    validator.run(step, events)  # keeps the best adapter

                should_stop = events.should_stop()
                checkpointer.save_if_due(events, is_last=should_stop)
                self.learner.raise_if_diverged()
                if should_stop:
                    break
