"""Saves and restores a run: weights, optimiser, place in the problems, waiting rollouts and random states."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch.optim.lr_scheduler import LambdaLR
from transformers.trainer_callback import ExportableState

from fastgrpo.core import DivergedError, clock, ranks
from fastgrpo.core.limits import Terminated
from fastgrpo.core.pictures import Picture, pictures_of, relinked
from fastgrpo.core.records import Published, Row
from fastgrpo.core.secrets import redacted_rollouts
from fastgrpo.core.seeds import generator_states, set_generator_states
from fastgrpo.core.shards import local, split_like, whole_on_writer
from fastgrpo.runs import Checkpoint, Checkpoints
from fastgrpo.runs.checkpoints import PLACE
from fastgrpo.runs.lock import check_in_place
from fastgrpo.training.batches import Batch, BatchSource
from fastgrpo.training.events import Events
from fastgrpo.training.stopping import StopRequest

log = logging.getLogger(__name__)

_TRAINING_STATE = "training_state.pt"
_LAGGED = "lagged"  # the folder for the earlier weights that batches are being sampled with
_LAGGED_KEY = "fastgrpo_lagged_weights"


class Checkpointer:
    """What the loop asks of checkpoints. This base class keeps none."""

    def restore(self) -> None:
        """Give the trainer and its batch source the state of the checkpoint to resume from."""

    def restore_random_states(self) -> None:
        """Restore the global generators, which reward functions and dropout draw from."""

    def saving_on_error(self) -> AbstractContextManager[None]:
        """Save the last finished step if the body fails. A signal waits for the step in progress."""
        return nullcontext()

    def changing_weights(self) -> AbstractContextManager[None]:
        """Mark the part of a step in which the weights are ahead of the logs, so that they must not be saved."""
        return nullcontext()

    def save_if_due(self, events: Events, is_last: bool) -> None:
        """Save the step that just ended, if the schedule, a callback or the end of training asks for it."""


@dataclass(frozen=True)
class Snapshot:
    """All that the writing rank needs to save a step without the others, beside what it holds itself."""

    step: int
    place: dict[str, Any]
    generators: list[dict[str, Any]]  # each rank's
    rollouts: Any
    optimizer: dict[str, Any] | None = None  # its state, if that had to be gathered from the ranks


@dataclass
class Saver(Checkpointer):
    trainer: Any
    batches: BatchSource
    problems: Any  # a `Mix`, or a script's rows; its `state()` is the place in them
    store: Checkpoints
    start: Checkpoint | None  # its weights and its place in the problems are restored before the trainer is built
    stop: StopRequest
    saves_last_step: bool = True
    restores_callbacks: bool = True

    def __post_init__(self) -> None:
        self._saved_step = self.start.step if self.start else 0
        self._saved_at = clock.now()
        self._last_finished: Snapshot | None = None
        self._generators: list[dict[str, Any]] = []

    def restore(self) -> None:
        if not self.start:
            return
        trainer = self.trainer
        trainer.state.global_step = self.start.step
        trainer.state.epoch = self.start.step / trainer.steps_per_epoch
        is_split = trainer.backend.trains_shards  # each rank then copies only its share out of the file
        saved = torch.load(self.start.path / _TRAINING_STATE, map_location="cpu", weights_only=True, mmap=is_split)
        self._generators = saved["generators"]

        if is_split:
            saved["optimizer"] = _with_moments(saved["optimizer"], trainer.optimizer, split_like)
        trainer.optimizer.load_state_dict(saved["optimizer"])
        if trainer.optimizer.scaler and saved["scaler"]:
            trainer.optimizer.scaler.load_state_dict(saved["scaler"])
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        # Taking the last step again reads the rate off today's schedule, which an extension has stretched.
        if isinstance(trainer.lr_scheduler, LambdaLR):  # other kinds would lower the rate a second time
            trainer.lr_scheduler.last_epoch -= 1
            trainer.lr_scheduler.step()

        if self.restores_callbacks:
            callback_states = json.loads(saved.get("callbacks", "{}"))
            for name, callback in self._stateful_callbacks().items():
                vars(callback).update(callback_states.get(name, {}))

        # Rollouts that an earlier version of a reward scored are sampled again.
        edits = self.store.run.provenance().get("reward_changes", [])
        has_new_rewards = any(edit["after_step"] == self.start.step for edit in edits)
        if "rollouts" in saved and not has_new_rewards:
            self.batches.restore(json.loads(saved["rollouts"], object_hook=partial(_from_json, self.start.path)))

    def restore_random_states(self) -> None:
        if ranks.index() < len(self._generators):
            set_generator_states(self._generators[ranks.index()])

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        with self.stop.deferred():
            try:
                yield
            except (Exception, KeyboardInterrupt, Terminated) as error:
                snapshot = self._last_finished
                if snapshot and snapshot.step > self._saved_step:
                    with suppress(Exception), self.stop.saving():  # the first error is the one to report
                        self._rescue(snapshot, is_together=ranks.has_reached_all(error))
                raise

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        self.stop.is_changing_weights = True
        self._last_finished = None
        yield
        self._last_finished = self._snapshot()
        self.stop.is_changing_weights = False

    def save_if_due(self, events: Events, is_last: bool) -> None:
        settings = self.trainer.run_config.train
        step = self.trainer.state.global_step
        is_scheduled = settings.save_every > 0 and step % settings.save_every == 0
        is_overdue = 0 < 60 * settings.save_minutes <= clock.now() - self._saved_at
        is_final = is_last and (self.saves_last_step or self.stop.signal)
        if not any(ranks.gather(is_scheduled or is_overdue or is_final or self.trainer.control.should_save)):
            return

        snapshot = self._snapshot()  # anew, because callbacks have run since the step ended
        with self.stop.saving():
            self._save(snapshot)
            if ranks.is_writer():
                best = self.trainer.state.best_model_checkpoint  # a script's stays, as in transformers
                self.store.rotate(settings.keep_checkpoints, Path(best) if best else None)
        self._saved_step = step
        self._saved_at = clock.now()
        events.saved(step)

    def write_files(self, folder: Path, snapshot: Snapshot) -> None:
        trainer = self.trainer
        trainer.backend.save(folder)
        (folder / PLACE).write_text(json.dumps({"step": snapshot.step, "mix": snapshot.place}) + "\n")
        scaler = trainer.optimizer.scaler
        callbacks = {name: each.state()["attributes"] for name, each in self._stateful_callbacks().items()}
        state = {
            "optimizer": snapshot.optimizer or trainer.optimizer.state_dict(),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "generators": snapshot.generators,
            "callbacks": json.dumps(callbacks),
            "rollouts": json.dumps(snapshot.rollouts, default=partial(_to_json, folder)),
        }
        with (folder / _TRAINING_STATE).open("wb") as file:  # given a path, torch hides why a write failed
            torch.save(state, file)

    def _save(self, snapshot: Snapshot) -> None:
        """Write a checkpoint, with all ranks. It is the same whatever their number."""
        ranks.gather_results(self._check_finite)
        if self.trainer.backend.trains_shards:
            optimizer = self.trainer.optimizer
            whole = _with_moments(optimizer.state_dict(), optimizer, lambda _, moment: whole_on_writer(moment))
            snapshot = replace(snapshot, optimizer=whole)
        ranks.from_writer(lambda: self._write(snapshot))

    def _rescue(self, snapshot: Snapshot, is_together: bool) -> None:
        """Save after a failure. Unless all ranks know of it, the writer has to do without the others."""
        if is_together:
            self._save(snapshot)
        elif ranks.is_writer() and not self.trainer.backend.trains_shards:
            self._check_finite()
            self._write(snapshot)
        else:
            return
        if ranks.is_writer():
            log.info("Saved step %d. The same command goes on from there.", snapshot.step)

    def _write(self, snapshot: Snapshot) -> None:
        check_in_place(self.store.run)
        self.store.add(snapshot.step, lambda folder: self.write_files(folder, snapshot))

    def _snapshot(self) -> Snapshot:
        generators = ranks.gather(generator_states())
        return Snapshot(self.trainer.state.global_step, self.problems.state(), generators, self.batches.state())

    def _check_finite(self) -> None:
        if not all(local(parameter).isfinite().all() for parameter in self.trainer.backend.trainable_parameters):
            raise DivergedError(
                f"The weights are not finite after step {self.trainer.state.global_step}, so they were not saved. "
                "Start a new run with a lower train.learning_rate."
            )

    def _stateful_callbacks(self) -> dict[str, Any]:
        """Return those that declare state to keep, such as EarlyStoppingCallback's count of validations."""
        callbacks = self.trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}


def _with_moments(state: dict[str, Any], optimizer: Any, change: Callable[[Any, Any], Any]) -> dict[str, Any]:
    """Return an optimiser's state with `change(parameter, value)` in place of each value that a parameter has."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    moments = {}
    for number, own in sorted(state["state"].items()):
        moments[number] = {name: change(parameters[number], value) for name, value in own.items()}
    return state | {"state": moments}


def _to_json(checkpoint: Path, value: Any) -> Any:
    """Convert a tensor or a record for `json.dumps`. Secrets are hidden as they are in rollouts.jsonl."""
    if isinstance(value, Published):  # a batch is still being sampled with these weights
        shutil.copytree(value.folder, checkpoint / _LAGGED / value.folder.name, dirs_exist_ok=True)
        return {_LAGGED_KEY: value.folder.name}
    if hasattr(value, "tolist"):
        return value.tolist()
    if not is_dataclass(value):
        return str(value)  # such as a date in a message of the data. It has been scored, so only a log could read it
    [record] = redacted_rollouts([{field.name: getattr(value, field.name) for field in fields(value)}])
    if isinstance(value, Batch):  # its problems are gone, so it must bring its own pictures
        pictures = dict.fromkeys(chain.from_iterable(pictures_of(row.ids) for row in value.rows))
        record["pictures"] = [picture.uri() for picture in pictures]
    return record


def _from_json(checkpoint: Path, value: dict[str, Any]) -> Any:
    return Published(checkpoint / _LAGGED / Path(value[_LAGGED_KEY]).name) if _LAGGED_KEY in value else value


def restore_batch(state: dict[str, Any]) -> Batch:
    """Rebuild a batch that has been through JSON."""
    pictures = {picture.digest: picture for picture in map(Picture.from_uri, state.pop("pictures", ()))}
    batch = Batch(**state)
    rows = TypeAdapter(list[Row]).validate_python(state["rows"])
    batch.rows = [replace(row, ids=relinked(row.ids, pictures)) for row in rows]
    for name in ("old_logprobs", "reference_logprobs"):
        if state[name] is not None:
            setattr(batch, name, torch.tensor(state[name]))
    return batch
