"""sweep.json: what a sweep was asked, and what it has found so far. A resumed sweep repeats its decisions from it."""

import json
import logging
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastgrpo.core import UserError
from fastgrpo.core.disk import check_writable
from fastgrpo.core.textfiles import write_text
from fastgrpo.runs import RunFolder, changes
from fastgrpo.runs.sweeps import SWEEP, SWEEP_VERSION, read_sweep

log = logging.getLogger(__name__)

PLOT = "sweep.png"


@dataclass
class Ledger:
    asked: dict[str, Any]
    trials: list[str]  # their folders' names
    reached: dict[str, int] = field(default_factory=dict)  # by trial, the last step at which it was paused
    diverged: list[str] = field(default_factory=list)
    winner: str | None = None  # the trial whose weights the sweep stands for

    @classmethod
    def open(cls, output: Path, asked: dict[str, Any], trials: list[str], restart: bool) -> "Ledger":
        """Return the ledger to go on with. Refuse a folder where the sweep would write over what is not its own."""
        check_writable(output)
        if RunFolder(output).is_run:
            raise UserError(f"{output} holds a run, and a sweep needs a folder of its own. Choose another --output.")
        stored = read_sweep(output)
        own = [SWEEP, PLOT, RunFolder(output).report.name, *stored["trials"]] if stored else []
        for name in (SWEEP, PLOT, RunFolder(output).report.name, *trials):
            if name not in own and os.path.lexists(output / name):
                raise UserError(f"{output} already holds {name}, which no sweep wrote. Choose another --output.")
        has_begun = stored and any(changes.has_begun(RunFolder(output / name)) for name in stored["trials"])
        if restart or not stored or not has_begun:
            return cls(asked, trials)
        for name, now in asked.items():
            if stored["asked"].get(name) != now:
                there = json.dumps(stored["asked"].get(name))
                problem = f"{output} holds another sweep:\n  {name}: {there} there, {json.dumps(now)} now"
                raise UserError(f"{problem}\nRepeat its command, add --restart to set it aside, or change --output.")
        return cls(asked, trials, stored["reached"], stored["diverged"], stored["winner"])

    def save(self, output: Path) -> None:
        write_text(output / SWEEP, json.dumps({"sweep_version": SWEEP_VERSION, **asdict(self)}, indent=1) + "\n")


def set_aside(output: Path) -> None:
    """Move the folder's sweep to `set-aside-N`. Its ledger goes last, so that a kill leaves nothing without owner."""
    stored = read_sweep(output)
    if stored:
        folder = RunFolder(output)
        paths = [*(output / name for name in stored["trials"]), output / PLOT, folder.report, output / SWEEP]
        log.info("The earlier sweep is now in %s.", folder.set_aside(filter(os.path.lexists, paths)))
