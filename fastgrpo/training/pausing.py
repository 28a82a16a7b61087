"""Pauses a run. Import this after the backend has loaded."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback


@dataclass
class Pause(TrainerCallback):
    """Ends the loop after `step`, with a checkpoint. The schedule stays that of the whole run."""

    step: int

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self.step:
            control.should_training_stop = True
