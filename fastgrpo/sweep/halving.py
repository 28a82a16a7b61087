"""Runs a sweep by successive halving: train every setting a stretch, drop the worse half, and go on with the rest."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing

from fastgrpo.backends.kept import KeptModel
from fastgrpo.core import DivergedError, RunError, UserError
from fastgrpo.runs import Weights, locked
from fastgrpo.sweep import ledger
from fastgrpo.sweep.plan import Setting, Sweep, Trial
from fastgrpo.sweep.results import SweepResult, summarise
from fastgrpo.sweep.standings import merit, validations
from fastgrpo.training.run import run_training, train_until
from fastgrpo.training.setup import Shared

log = logging.getLogger(__name__)


def run_sweep(sweep: Sweep) -> SweepResult:
    """Do whatever the sweep still lacks. The model is loaded once, and only if a trial needs it."""
    with locked(sweep.output, "sweeping"), closing(KeptModel([trial.config for trial in sweep.trials])) as model:
        if sweep.is_restart:
            ledger.set_aside(sweep.output)
        sweep.ledger.save(sweep.output)
        shared = Shared(model.load)
        ranking = _rank(sweep, shared)

        # If the leader diverges on its way to the end, the next takes its place.
        winner = next((setting for setting in ranking if _advance(sweep, setting, sweep.steps, shared)), None)
        if winner is None:
            raise RunError("Every setting diverged. Sweep lower values of train.learning_rate.")
        kept = max(winner.trials, key=lambda trial: merit([trial], Weights(trial.folder.path).step or 0))
        for trial in winner.trials:  # only now does any trial meet a held-out problem
            run_training(trial.current_config(), trial.folder.path, shared=shared)
        sweep.ledger.winner = kept.name
        sweep.ledger.save(sweep.output)
        # Before the model closes, because shutting vLLM down can take the process with it.
        return summarise(sweep, [winner, *(setting for setting in ranking if setting is not winner)], kept)


def _rank(sweep: Sweep, shared: Shared) -> list[Setting]:
    """Return the settings from best to worst: by how long they stayed, and then by their last comparison."""
    racing = list(sweep.settings)
    dropped: list[Setting] = []
    diverged: list[Setting] = []
    for number, step in enumerate(sweep.cuts, 1):
        sound = [setting for setting in racing if _advance(sweep, setting, step, shared)]
        diverged += [setting for setting in racing if setting not in sound]
        _check_comparable([trial for setting in sound for trial in setting.trials], step)
        sound.sort(key=lambda setting: merit(setting.trials, step), reverse=True)
        places = math.ceil(len(sweep.settings) / 2**number)
        racing, dropped = sound[:places], sound[places:] + dropped
        for setting in sound[places:]:
            log.info("Dropping %s at step %d.", setting.label, step)
    return racing + dropped + diverged


def _advance(sweep: Sweep, setting: Setting, step: int, shared: Shared) -> bool:
    """Train the setting's trials until `step`, and return whether all got there."""
    record = sweep.ledger
    for trial in setting.trials:
        if record.reached.get(trial.name, 0) >= step:
            continue
        if trial.name in record.diverged:
            return False
        log.info("Trial %s, until step %d of %d.", trial.name, step, sweep.steps)
        try:
            train_until(trial.current_config(), trial.folder.path, step, shared)
            record.reached[trial.name] = step
        except DivergedError as error:
            log.warning("Dropping %s, which diverged. %s", setting.label, error)
            record.diverged.append(trial.name)
        record.save(sweep.output)
        if trial.name in record.diverged:
            return False
    return True


def _check_comparable(trials: Sequence[Trial], step: int) -> None:
    """Refuse scores from different problems or rewards, as when one setting's prompts do not all fit."""
    methods = [(validations(trial)[step]["method"], trial.folder.stored()["task"]["params"]) for trial in trials]
    for trial, method in zip(trials, methods, strict=True):
        if method != methods[0]:
            raise UserError(
                f"{trials[0].name} and {trial.name} were validated on different problems or rewards. Give task.params "
                "and a model.max_seq_length that every prompt fits, leave the rewards as they are, and add --restart."
            )
