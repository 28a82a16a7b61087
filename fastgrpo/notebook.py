"""What the notebooks show: curves while a run trains, and answers before and after it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.display import HTML, display

from fastgrpo.core.hardware import suggested_recipe
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation.curves import draw_curves
from fastgrpo.evaluation.examples import choose_examples
from fastgrpo.evaluation.results import render
from fastgrpo.runs import RunFolder

__all__ = ["LiveCurves", "show_samples", "suggested_recipe"]

_SECONDS_BETWEEN_DRAWINGS = 10  # training waits for each one


class LiveCurves:
    """A callback for `fastgrpo.train` that draws the curves. It reads the run folder, so it shows earlier steps too.

    It is no subclass of TrainerCallback, because transformers must not be imported before Unsloth.
    """

    def __init__(self, output: str | Path) -> None:
        self._folder = RunFolder(Path(output).expanduser())
        self._display = display(self._curves(), display_id=True)
        self._drawn_at = time.monotonic()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Redraw, now that the step before and its validation are written."""
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS:
            self._redraw()

    def _redraw(self, *_: Any, **__: Any) -> None:
        if self._display:  # None outside a notebook
            self._display.update(self._curves())
        self._drawn_at = time.monotonic()

    on_train_begin = _redraw  # the folder has been rewound to a checkpoint, or its run set aside
    on_train_end = _redraw

    def __getattr__(self, event: str) -> Callable[..., None]:
        """Ignore the trainer's other events."""
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None

    def _curves(self) -> HTML:
        return HTML(draw_curves(read_records(self._folder.metrics), read_records(self._folder.validation)))


def show_samples(output: str | Path) -> None:
    """Show a few answers of the base and the trained model, side by side."""
    examples = choose_examples(RunFolder(Path(output).expanduser()))
    display(HTML(render("examples.html", examples=examples)))
