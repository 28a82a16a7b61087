"""A script's `output_dir` as a run folder. Its checkpoints lie at the top, where TRL puts them."""

import logging
from pathlib import Path
from typing import Any

from transformers import TrainerState

from fastgrpo.compat import controls
from fastgrpo.compat.data import TASK
from fastgrpo.config import Config
from fastgrpo.core import UserError, ranks
from fastgrpo.core.records import Metrics
from fastgrpo.core.textfiles import append_records
from fastgrpo.evaluation.report import write_report
from fastgrpo.runs import Checkpoint, Checkpoints, Digests, RunFolder, Weights, resume
from fastgrpo.runs.checkpoints import PLACE
from fastgrpo.runs.digests import base_digest
from fastgrpo.tracking.reporter import Reporter
from fastgrpo.training.checkpointing import Saver, Snapshot

log = logging.getLogger(__name__)

_STATE = "trainer_state.json"
_KEPT_STATE = ("log_history", "num_input_tokens_seen", "best_metric", "best_global_step", "best_model_checkpoint")


class ScriptFolder(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.checkpoints = path
        self.best = path / ".unused"  # the best is a checkpoint, and `best` may be the script's

    def find(self, wanted: bool | str | Path | None) -> Checkpoint | None:
        """Return the checkpoint that `resume_from_checkpoint` names."""
        if not wanted:
            return None
        paths = [each.path for each in Checkpoints(self).newest_first()] if wanted is True else [Path(wanted)]
        if not (paths and paths[0].is_dir()):
            place = self.path if wanted is True else wanted
            raise UserError(f"resume_from_checkpoint: there is no checkpoint in {place}.")
        if (paths[0] / "optimizer.pt").exists() and not (paths[0] / PLACE).exists():
            raise UserError(f"{paths[0]} is TRL's own checkpoint. Load its weights as the model, and start a new run.")
        return resume.newest_whole([Checkpoint.at(path) for path in paths])

    def begin(self, start: Checkpoint | None, config: Config, arguments: dict[str, Any], revision: str | None) -> None:
        """Go on from `start`. What TRL would write over, an earlier run or its later checkpoints, is set aside."""
        is_loaded = Path(config.model.name).resolve() == self.path.resolve()
        if start:
            _check_base(Weights(start.path), config.model.name, revision)
        step = start.step if start and start.path.resolve().parent == self.path.resolve() else -1
        stale = [each.path for each in Checkpoints(self).newest_first() if each.step > step]
        if step < 0:
            # The weights at the top are an earlier run's only if there was one, and may be the model itself.
            stale += self.own_files() if self.was_started and not is_loaded else [*self.logs, self.report]
            stale += [self.evaluation, self.eval_problems, self.config]
        found = [path for path in dict.fromkeys(stale) if path.exists()]
        if Path(config.model.name).resolve() in map(Path.resolve, found):
            raise UserError(f"A new run would move {config.model.name}, which is its model. Choose another output_dir.")
        if found:
            log.warning("Moved %d earlier files and checkpoints to %s.", len(found), self.set_aside(found))
        for path in filter(Path.exists, self.logs):
            resume.cut_log(path, step)
        base = None if is_loaded else base_digest(config.model.name)  # the script may save over its own model
        self.start(config, {"arguments": arguments, "model_revision": revision}, Digests({}, {}, base=base))

    def add_validation(self, step: int, metrics: Metrics, is_best: bool) -> None:
        reward = metrics.get("eval_reward")
        if reward is not None:
            record = {"step": step, "score": reward, "best": is_best, "tasks": {TASK: {"reward": reward}}}
            append_records(self.validation, [record])

    def report_on(self, reporter: Reporter) -> None:
        """Write and publish the report. A failure here must not keep the script from saving its model."""
        try:
            write_report([self], self.report)
            reporter.publish()
        except UserError as error:
            log.warning("There is no report. %s", error)


def _check_base(weights: Weights, model: str, revision: str | None) -> None:
    weights.check_base(model)
    trained_on = weights.base_revision
    if weights.is_adapter and revision and trained_on not in (None, revision) and weights.is_trained_on(model):
        raise UserError(f"{model} has changed since {weights.path} was saved. Load it with revision={trained_on!r}.")


class ScriptSaver(Saver):
    """Also keeps transformers' state, with its `log_history`."""

    def restore(self) -> None:
        super().restore()
        if self.start:
            saved = TrainerState.load_from_json(self.start.path / _STATE)
            for name in _KEPT_STATE:
                setattr(self.trainer.state, name, getattr(saved, name))
            controls.restore(self.trainer, self.start.path)

    def write_files(self, folder: Path, snapshot: Snapshot) -> None:
        super().write_files(folder, snapshot)
        controls.save(self.trainer, folder)
        state = self.trainer.state
        best = self.store.run.path / f"checkpoint-{state.best_global_step}"
        if state.best_global_step == state.global_step or best.is_dir():
            state.best_model_checkpoint = str(best)
        state.save_to_json(folder / _STATE)

    def _save(self, snapshot: Snapshot) -> None:
        super()._save(snapshot)
        state = self.trainer.state
        state.best_model_checkpoint = ranks.from_writer(lambda: state.best_model_checkpoint)
