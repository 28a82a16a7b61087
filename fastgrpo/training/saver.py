"""Writes and restores checkpoints: the weights, the optimiser, the place in the problems and the random states."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from fastgrpo.backends.base import Backend
from fastgrpo.config.schema import TrainConfig
from fastgrpo.core import ranks
from fastgrpo.core.errors import DivergedError
from fastgrpo.core.limits import Terminated
from fastgrpo.core.seeds import generator_states, set_generator_states
from fastgrpo.runs.checkpoints import PLACE, Checkpoint, Checkpoints
from fastgrpo.runs.lock import check_in_place
from fastgrpo.training.batches import Batch, BatchSource
from fastgrpo.training.held import Held, SamplesAhead, read_batch
from fastgrpo.training.stopping import StopRequest

log = logging.getLogger(__name__)

_TENSORS = "training_state.pt"


class Resumable(Protocol):
    def state(self) -> dict[str, Any]:
        """The place in the problems, as JSON."""

    def restore(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class _Cursor:
    """Where a run stands between two steps."""

    step: int
    mix: dict[str, Any]
    generators: list[dict[str, Any]]
    """Each rank's. Sampling has a seed per step; these feed users' reward functions."""
    held: Held | None = None


@dataclass
class Saver:
    settings: TrainConfig
    backend: Backend
    mix: Resumable
    checkpoints: Checkpoints
    start: Checkpoint | None
    """The checkpoint to go on from. Its weights and its place in the mix are restored before the trainer is built."""
    stop: StopRequest
    saves_last_step: bool = True
    restores_callbacks: bool = True

    def __post_init__(self) -> None:
        self._is_due = False
        self._saved_step, self._saved_time = self.start.step if self.start else 0, time.monotonic()
        self._rescue_point: _Cursor | None = None
        self._generators: list[dict[str, Any]] = []
        self._held: str | None = None
        self._before_draw: dict[str, Any] = {}
        """The place in the problems when no rollouts were last held."""

    def restore(self, trainer: Trainer) -> None:
        """Give the trainer the step, optimiser, schedule and callback states of the starting checkpoint."""
        if not self.start:
            return
        trainer.state.global_step, trainer.state.epoch = self.start.step, self.start.step / trainer.steps_per_epoch
        saved = torch.load(self.start.path / _TENSORS, map_location="cpu", weights_only=True)
        trainer.optimizer.load_state_dict(saved["optimizer"])
        if trainer.optimizer.scaler and saved["scaler"]:
            trainer.optimizer.scaler.load_state_dict(saved["scaler"])
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        # Taking the last step again reads the rate off today's schedule, which an extension has stretched.
        if isinstance(trainer.lr_scheduler, LambdaLR):  # other kinds would lower the rate a second time
            trainer.lr_scheduler.last_epoch -= 1
            trainer.lr_scheduler.step()
        for name, callback in _stateful_callbacks(trainer).items() if self.restores_callbacks else ():
            vars(callback).update(json.loads(saved.get("callbacks", "{}")).get(name, {}))
        self._generators, self._held = saved["generators"], saved.get("held")

    def restore_rollouts(self, source: BatchSource) -> Batch | None:
        """Give the source what it had sampled ahead, and return the batch that had updates left, if any."""
        place = self._before_draw = self.mix.state()
        if not self._held:
            return None
        held, self._held = json.loads(self._held), None
        if len(held["batches"]) != ranks.count() and any(held["batches"]):
            return None  # the shares are those of another number of ranks, so a new batch takes their place
        self._before_draw = held["place"]
        if held["ahead"] and isinstance(source, SamplesAhead):
            self.mix.restore(held["place"])
            source.take_up(held["ahead"])
            self.mix.restore(place)
        return read_batch(held["batches"][ranks.index()], self.backend.device) if any(held["batches"]) else None

    def restore_generators(self) -> None:
        if ranks.index() < len(self._generators):
            set_generator_states(self._generators[ranks.index()])

    def poll(self, step: int, is_requested: bool) -> tuple[bool, bool]:
        """Whether a checkpoint is due, and whether a signal asks to stop. Every rank gets the same answer."""
        every, seconds = self.settings.save_every, 60 * self.settings.save_minutes
        is_time = (every > 0 and step % every == 0) or 0 < seconds <= time.monotonic() - self._saved_time
        due, signals = zip(*ranks.gather((is_requested or is_time, self.stop.signal)), strict=True)
        self._is_due |= any(due)
        self.stop.signal = self.stop.signal or max(signals)
        return self._is_due, any(signals)

    def save(self, trainer: Trainer) -> None:
        """Write a checkpoint of the step that just ended, and remove the oldest ones."""
        cursor = self._cursor(trainer.state.global_step)
        self._check_finite(cursor.step)
        with self._saving():
            ranks.from_writer(lambda: self._write(trainer, cursor))
            if ranks.is_writer():
                self._rotate(trainer)
        self._is_due, self._saved_step, self._saved_time = False, cursor.step, time.monotonic()

    def set_rescue_point(self, step: int, source: BatchSource, batch: Batch | None, holds_rollouts: bool) -> None:
        """Note that `step` is complete, with all that the writer needs to save it without the other ranks."""
        held = Held.of(source, batch, self._before_draw) if holds_rollouts else None
        if held and not (batch or held.ahead):
            return  # the source cannot give them
        self._rescue_point = self._cursor(step, held)
        if not held:
            self._before_draw = self._rescue_point.mix
        self.stop.is_changing_weights = False

    def drop_rescue_point(self) -> None:
        self.stop.is_changing_weights = True
        self._rescue_point = None

    @contextmanager
    def rescuing(self, trainer: Trainer) -> Iterator[None]:
        """If a step fails or is interrupted before it has changed the weights, save the steps before it."""
        try:
            yield
        except (Exception, KeyboardInterrupt, Terminated):
            if ranks.is_writer() and self._rescue_point and self._rescue_point.step > self._saved_step:
                with suppress(Exception), self._saving():  # the first error is the one to report
                    self._check_finite(self._rescue_point.step)
                    self._write(trainer, self._rescue_point)
                    log.info("Saved step %d. The same command goes on from there.", self._rescue_point.step)
            raise

    @contextmanager
    def _saving(self) -> Iterator[None]:
        self.stop.is_saving = True
        try:
            yield
        finally:
            self.stop.is_saving = False

    def _cursor(self, step: int, held: Held | None = None) -> _Cursor:
        return _Cursor(step, self.mix.state(), ranks.gather(generator_states()), held)

    def _check_finite(self, step: int) -> None:
        if not all(parameter.isfinite().all() for parameter in self.backend.trainable_parameters):
            raise DivergedError(
                f"The weights are not finite after step {step}, so they were not saved. "
                "Start a new run with a lower train.learning_rate."
            )

    def _write(self, trainer: Trainer, cursor: _Cursor) -> None:
        check_in_place(self.checkpoints.run)
        callbacks = {name: each.state()["attributes"] for name, each in _stateful_callbacks(trainer).items()}
        state = {
            "optimizer": trainer.optimizer.state_dict(),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": trainer.optimizer.scaler.state_dict() if trainer.optimizer.scaler else None,
            "generators": cursor.generators,
            "callbacks": json.dumps(callbacks),
            "held": cursor.held.to_json() if cursor.held else None,
        }

        def fill(folder: Path) -> None:
            self.backend.save(folder)
            (folder / PLACE).write_text(json.dumps({"step": cursor.step, "mix": cursor.mix}) + "\n")
            with (folder / _TENSORS).open("wb") as file:  # given a path, torch hides why a write failed
                torch.save(state, file)
            self._save_more(trainer, folder)

        self.checkpoints.add(cursor.step, fill)

    def _rotate(self, trainer: Trainer) -> None:
        self.checkpoints.rotate(self.settings.keep_checkpoints)

    def _save_more(self, trainer: Trainer, folder: Path) -> None:
        """For a subclass to add files of its own."""


def _stateful_callbacks(trainer: Trainer) -> dict[str, Any]:
    """Those that declare state to keep, as EarlyStoppingCallback does its count of validations without a gain."""
    return {
        type(each).__name__: each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)
    }
