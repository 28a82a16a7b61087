"""The checkpoints folder. Each entry appears whole or not at all, and carries checksums that show damage."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo.core import manifest
from fastgrpo.core.disk import discard, flush_to_disk, staged
from fastgrpo.runs.folder import STEP, RunFolder

PLACE = "place.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path

    @classmethod
    def at(cls, path: Path) -> "Checkpoint":
        """Return the checkpoint in a folder of any name. A damaged one has step 0."""
        try:
            return cls(json.loads((path / PLACE).read_bytes())["step"], path)
        except (OSError, ValueError, KeyError):
            return cls(0, path)

    def mix_state(self) -> dict[str, Any]:
        return json.loads((self.path / PLACE).read_bytes())["mix"]

    def checksums(self) -> dict[str, str]:
        return manifest.read(self.path / manifest.CHECKPOINT)

    def damage(self) -> str | None:
        """Describe the first missing or altered file, or return None if the checkpoint is whole."""
        checksums = self.checksums()
        if not checksums:
            return f"{manifest.CHECKPOINT} is missing or cannot be read"
        damaged = checksums.keys() - manifest.unchanged(self.path, checksums)
        return f"{min(damaged)} is missing, or not as it was written" if damaged else None


@dataclass(frozen=True)
class Checkpoints:
    """Saves, rotates and rewinds a run's `checkpoint-N` folders, and `best`, which has the best validation score.

    A run that resumes from an older checkpoint must get back the `best` that it had then. So when a better one
    arrives, the old one becomes `.best-N`, and is deleted once no remaining checkpoint could need it.
    """

    run: RunFolder
    prefix: str = "checkpoint"  # of the folders' names; a warm start uses "warm"

    def newest_first(self) -> list[Checkpoint]:
        found = []
        for path in self.run.checkpoints.glob(f"{self.prefix}-*"):
            number = path.name.removeprefix(f"{self.prefix}-")
            if number.isascii() and number.isdigit():
                found.append(Checkpoint(int(number), path))
        return sorted(found, key=lambda checkpoint: -checkpoint.step)

    def add(self, step: int, save: Callable[[Path], None]) -> None:
        # A checkpoint must never be ahead of its logs.
        for log in (*self.run.logs, self.run.warm_metrics, self.run.examples):
            if log.exists():
                flush_to_disk(log)
        self.run.checkpoints.mkdir(parents=True, exist_ok=True)
        with staged(self.run.checkpoints / f"{self.prefix}-{step}") as folder:
            folder.mkdir()
            save(folder)
            manifest.write(folder / manifest.CHECKPOINT)

    def add_best(self, step: int, save: Callable[[Path], None]) -> None:
        def save_with_step(folder: Path) -> None:
            save(folder)
            (folder / STEP).write_text(f"{step}\n")

        Checkpoints(self.run, ".best").add(step, save_with_step)
        self._choose_best(step)

    def rotate(self, keep: int, spared: Path | None = None) -> None:
        """Remove the oldest checkpoints until `keep` are left. The newest and the `spared` one stay in any case."""
        # The spared one sorts first, so that it counts towards `keep`.
        older = sorted(self.newest_first()[1:], key=lambda checkpoint: checkpoint.path != spared)
        for checkpoint in older[keep - 1 :]:
            if checkpoint.path != spared:
                self._remove(checkpoint.path)
        self._drop_former_bests()

    def rewind(self, step: int) -> None:
        """Remove the checkpoints after `step`, and restore the `best` of that time."""
        for checkpoint in self.newest_first():
            if checkpoint.step > step:
                self._remove(checkpoint.path)
        self._choose_best(step)

    def _choose_best(self, step: int) -> None:
        """Give the name `best` to the newest best that was saved at or before `step`."""
        current = self._best_step()
        latest = self._former_best(step)
        if current is not None and current > step:
            self._remove(self.run.best)
        elif current is not None and latest and latest.step > current:
            self.run.best.rename(self.run.checkpoints / f".best-{current}")
        if latest and not self.run.best.exists():
            latest.path.rename(self.run.best)
        self._drop_former_bests()

    def _drop_former_bests(self) -> None:
        current = self._best_step() or 0
        earlier_steps = [each.step for each in Checkpoints(self.run).newest_first() if each.step < current]
        needed = {self._former_best(step) for step in earlier_steps}
        for best in set(Checkpoints(self.run, ".best").newest_first()) - needed:
            self._remove(best.path)

    def _former_best(self, step: int) -> Checkpoint | None:
        return next((best for best in Checkpoints(self.run, ".best").newest_first() if best.step <= step), None)

    def _best_step(self) -> int | None:
        try:
            return int((self.run.best / STEP).read_text())
        except (FileNotFoundError, ValueError):
            if self.run.best.exists():  # only part of it reached the disk
                self._remove(self.run.best)
            return None

    def _remove(self, folder: Path) -> None:
        """Delete a checkpoint, except for files that were put there later."""
        saved = {Path(name).parts[0] for name in manifest.read(folder / manifest.CHECKPOINT)}
        if saved:
            self.run.keep([path for path in folder.iterdir() if path.name not in (*saved, manifest.CHECKPOINT)])
        discard(folder)
