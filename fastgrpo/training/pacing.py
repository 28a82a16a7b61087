"""Fits the loop to a `Budget`: where it ends, and its learning rate. Import this after the backend has loaded."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerCallback, set_seed

from fastgrpo.config.schema import TrainConfig
from fastgrpo.core import ranks
from fastgrpo.core.records import trajectories_of
from fastgrpo.core.seeds import generator_states, set_generator_states
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation.harness import evaluate_policy
from fastgrpo.rollouts import RolloutWorker
from fastgrpo.training.budget import Budget
from fastgrpo.training.setup import Run


def start_budget(run: Run, budget: Budget, worker: RolloutWorker) -> None:
    """Make the first plan. The base model is evaluated now, since its time is the hardest to foresee."""
    budget.expect(sum(len(each.problems) for each in run.eval_sets), sum(map(len, run.validation.values())))
    if not run.start.step:
        budget.require()
    if run.eval_sets:
        budget.lap()
        budget.base_evaluated(ranks.from_writer(lambda: _evaluate_base(run, worker)))
    if not run.start.step:
        budget.require()
    budget.plan(run.start.step)


def _evaluate_base(run: Run, worker: RolloutWorker) -> float:
    """Keep the base model's answers for the final evaluation, and return the share that was cut off."""
    generators = generator_states()
    set_seed(run.config.train.seed)
    with TemporaryDirectory(prefix="fastgrpo-") as scratch:
        saved = Path(scratch, "base.jsonl")
        tasks = evaluate_policy(worker, run.eval_sets, "base", saved)
        run.base_answers = read_records(saved)
    set_generator_states(generators)
    return fmean(each.truncated for groups in tasks.values() for each in trajectories_of(groups))


@dataclass
class Schedule:
    """The learning-rate schedule of a run whose length keeps changing.

    Each step covers an equal part of what is left of the warm-up, or of the decay. So the rate never turns back, and
    while the length stays the same it is transformers' own.
    """

    settings: TrainConfig
    _done: int = 0
    _warmed: float = 0.0  # the share of the warm-up
    _decayed: float = 0.0

    def factor(self, done: int, last_step: int) -> float:
        """Return the share of the peak rate for the step after `done`."""
        warmup = self._warmup_steps(last_step)
        if not warmup:
            self._warmed = 1
        for step in range(self._done, done):
            if self._warmed < 1:
                self._warmed = 1 if warmup - step <= 1 else self._warmed + (1 - self._warmed) / (warmup - step)
            else:
                self._decayed += (1 - self._decayed) / max(last_step - step, 1)
        self._done = done
        decays = {"cosine": (1 + math.cos(math.pi * self._decayed)) / 2, "linear": 1 - self._decayed, "constant": 1}
        return self._warmed * decays[self.settings.schedule]

    def _warmup_steps(self, last_step: int) -> int:
        warmup = self.settings.warmup
        if warmup < 1:
            return math.ceil(warmup * last_step)
        is_cut_short = last_step < self.settings.steps
        return min(int(warmup), math.ceil(last_step / 2)) if is_cut_short else int(warmup)


class Pacer(TrainerCallback):
    def __init__(self, budget: Budget, settings: TrainConfig) -> None:
        self._budget = budget
        self._schedule = Schedule(settings)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._follow_plan(state, parts["lr_scheduler"])
        self._budget.lap()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._budget.step_ended()
        if state.global_step < state.max_steps:  # otherwise the schedule is complete, whatever time is left
            self._follow_plan(state, parts["lr_scheduler"])
        if state.global_step >= state.max_steps:
            control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        logs["planned_steps"] = state.max_steps

    def on_save(self, *_: Any, **__: Any) -> None:
        self._budget.saved()

    def _follow_plan(self, state: Any, scheduler: Any) -> None:
        self._budget.plan(state.global_step)
        state.max_steps = self._budget.last_step
        factor = self._schedule.factor(state.global_step, state.max_steps)
        scheduler.lr_lambdas = [lambda _: factor for _ in scheduler.lr_lambdas]  # for its step that ends ours
        scheduler._last_lr = [peak * factor for peak in scheduler.base_lrs]
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate
