"""Passes the trainer's events to a `Watch`. It stands apart because importing transformers is slow."""

from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from fastgrpo.training.metrics import is_step

if TYPE_CHECKING:
    from fastgrpo.tracking.watch import Watch


class WatchCallback(TrainerCallback):
    def __init__(self, watch: "Watch") -> None:
        self._watch = watch

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._watch.begin(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if is_step(logs):
            self._watch.observe(state.global_step, logs)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._watch.saved(state.global_step)
