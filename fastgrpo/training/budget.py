"""`train.minutes`: measures what each part of a run costs, and works out how many steps still fit.

Only the writer's clock counts. Each decision is the writer's, and reaches every rank.
"""

import json
import logging
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from math import ceil
from statistics import fmean

from fastgrpo.config import Config, algorithms
from fastgrpo.core import UserError, clock, ranks
from fastgrpo.core.textfiles import read_records, write_text
from fastgrpo.runs import RunFolder
from fastgrpo.runs.resume import Start

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 4  # for the report, and for the process to end
_SPARE_SHARE = 0.02  # of the whole time
_CAUTION = 1.2  # on the estimate of all that follows the last step
_FINISHING = 3  # roughly what a cut-off completion adds, in whole ones, when the evaluation lets it finish
_TRAINING_PER_VALIDATION = 3  # at least, in seconds for each of its seconds
_WINDOW = 3  # steps, at least


@dataclass
class Costs:
    """The content of clock.json. Times are in seconds."""

    spent: float = 0.0  # by all the run's commands
    steps: list[float] = field(default_factory=list)  # the latest ones
    save: float = 0.0
    validation: float = 0.0  # the latest one
    validated_at_pace: float = 0.0  # what a step took at that time
    cut_off: float = 0.0  # the share of that validation's completions
    base: float = 0.0  # the base model's evaluation
    base_cut_off: float = 0.0


class Budget:
    def __init__(self, config: Config, folder: RunFolder, started: float, start: Start) -> None:
        assert config.train.minutes
        self._config = config
        self._folder = folder
        self._seconds = 60 * config.train.minutes
        self._costs = Costs()
        if start.weights or start.warm:  # a run that starts again has all its time again
            with suppress(OSError, ValueError, TypeError):  # the run may have had no budget so far
                self._costs = Costs(**json.loads(folder.clock.read_bytes()))
        self._started = started - self._costs.spent
        self._lap_began = clock.now()
        self._has_recorded = False
        self._warm_steps: list[float] = []
        records = ranks.from_writer(lambda: read_records(folder.validation))
        # Some steps sample for several, so a window holds whole rounds of them.
        round_size = algorithms.resolve(config.train).updates_per_batch * config.rollout.steps_ahead
        self._window = round_size * ceil(_WINDOW / round_size)
        self._validated_step = max((record["step"] for record in records if record["step"] <= start.step), default=0)
        self._evaluation_size = 0.0  # in validations
        self._evaluations_left = (3 if config.warm_start.steps else 2) if config.eval.size else 0
        self.last_step = config.train.steps
        """The step after which training should end, as far as can be told now."""
        self.interval = config.validation_interval

    @property
    def spent(self) -> float:
        return clock.now() - self._started

    def lap(self) -> float:
        """Return the seconds since the last lap."""
        began, self._lap_began = self._lap_began, clock.now()
        return self._lap_began - began

    def record(self) -> None:
        """Write the time and the costs down, for a command that resumes the run."""
        self._costs.spent = self.spent
        self._has_recorded = True
        if ranks.is_writer():
            write_text(self._folder.clock, json.dumps(asdict(self._costs)) + "\n")

    def expect(self, held_out: int, validation: int) -> None:
        """Note how many problems the evaluation and a validation have."""
        self._evaluation_size = held_out / validation if validation else 0

    def step_ended(self) -> None:
        costs = self._costs
        costs.steps = [*costs.steps, self.lap()][-2 * self._window :]
        if not costs.validated_at_pace and len(costs.steps) == 2 * self._window:
            costs.validated_at_pace = self._pace

    def saved(self) -> None:
        self._costs.save = self.lap()

    def validated(self, step: int, cut_off: float) -> None:
        costs = self._costs
        costs.validation, costs.cut_off = self.lap(), cut_off
        costs.validated_at_pace = self._pace if costs.steps else 0
        self._validated_step = step
        self.record()

    def base_evaluated(self, cut_off: float) -> None:
        self._costs.base, self._costs.base_cut_off = self.lap(), cut_off
        self._evaluations_left -= 1
        self.record()

    def plan(self, step: int) -> None:
        """Decide `last_step` and the `interval` between validations anew, now that `step` has ended."""
        self.last_step, self.interval = ranks.from_writer(lambda: self._plan(step))
        self.record()

    def wants_validation(self, step: int) -> bool:
        """Return whether one is due. None comes just before the last."""
        is_due = step - self._validated_step >= self.interval and self.last_step - step >= self.interval / 2
        return is_due or step == self.last_step

    def require(self, seconds: float = 0, what: str = "") -> None:
        """Refuse a run that has no time for so many more `seconds`, and for all that must follow its last step."""

        def refusal() -> str | None:
            needed = self.spent + seconds + self._closing()
            if needed <= self._seconds:
                return None
            parts = [f"{self.spent:.0f} s are spent", what, f"its end needs about {self._closing():.0f} s"]
            remedy = "lower warm_start.steps with --restart" if what else "lower eval.size"
            return (
                f"train.minutes={self._config.train.minutes:g} leaves the run no time to train: "
                f"{', '.join(filter(None, parts))}. Give it well over {needed / 60:.1f} minutes, or {remedy}."
            )

        problem = ranks.from_writer(refusal)
        if problem:
            raise UserError(problem)

    def warm_step_ended(self, step: int) -> None:
        """Refuse a warm start as soon as it is plain that it will not fit. Half of one would teach little."""
        self._warm_steps.append(self.lap())
        self.record()
        if len(self._warm_steps) > 2:  # the first includes collecting the examples
            rest = (self._config.warm_start.steps - step) * fmean(self._warm_steps[1:])
            self.require(rest, f"the rest of the warm start needs about {rest:.0f} s")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Count the body's time however it ends, and own up to an overrun."""
        try:
            yield
        finally:
            if self._has_recorded:  # until then, the folder may be another run's
                with suppress(OSError):  # a full disk must not hide the error itself
                    self.record()
        if ranks.is_writer():
            level = logging.INFO if self.spent <= self._seconds else logging.WARNING
            log.log(level, "The run took %.1f minutes, of %g.", self.spent / 60, self._config.train.minutes)

    @property
    def _pace(self) -> float:
        """The seconds of a step, over the last window or two, whichever is slower. Before the first, it is a guess."""
        steps = self._costs.steps or [self._costs.validation]
        return max(fmean(steps), fmean(steps[-self._window :]), 1e-3)

    @property
    def _slowdown(self) -> float:
        """How much slower sampling has become since the last validation, as completions grow."""
        before = self._costs.validated_at_pace
        return max(1, self._pace / before) if before else 1

    def _closing(self) -> float:
        """Estimate all that follows the last step: a validation, saving, and the evaluation."""
        costs = self._costs
        validation = costs.validation * self._slowdown
        evaluation = costs.base * self._slowdown
        if self._evaluation_size:
            # Cut-off completions get room to finish, which the base's time includes and a validation's does not.
            more_cut_off = max(0, costs.cut_off - costs.base_cut_off) if costs.base else 0
            like_validation = validation * self._evaluation_size * (1 + _FINISHING * more_cut_off)
            like_base = evaluation * min(1, costs.cut_off / costs.base_cut_off) if costs.base_cut_off else 0
            evaluation = max(like_validation, like_base)
        work = validation + 2 * costs.save + self._evaluations_left * evaluation
        return _CAUTION * work + _CLOSING_SECONDS + _SPARE_SHARE * self._seconds

    def _plan(self, step: int) -> tuple[int, int]:
        pace = self._pace
        slowest = max(self._costs.steps, default=pace)  # the last step may be such a one
        room = self._seconds - self.spent - self._closing() - (slowest - pace)

        def seconds_until(last: int) -> float:
            interval = self._interval_until(last)
            validations = max(0, (last - self._validated_step - interval / 2) // interval) if interval else 0
            return (last - step) * pace + validations * self._costs.validation * self._slowdown

        ceiling = self._config.train.steps
        last = step + bisect_right(range(step + 1, ceiling + 1), room, key=seconds_until)
        if not self._costs.steps:  # a guess must not end the run
            last = min(max(last, step + 2), ceiling)
        return last, self._interval_until(last)

    def _interval_until(self, last_step: int) -> int:
        """Return the interval of a run of that length, or a longer one if validation would crowd training out."""
        usual = self._config.updated("train", steps=last_step).validation_interval
        if not usual or self._config.eval.every is not None:
            return usual
        return max(usual, ceil(_TRAINING_PER_VALIDATION * self._costs.validation / self._pace))
