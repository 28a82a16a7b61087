"""Says in words what the trials showed."""

from collections.abc import Iterator, Sequence

from fastgrpo.config import Config
from fastgrpo.probe.results import ENOUGH, SOLVED, Measurement, Recommendation, Settings, Trial


def verdict(own: Measurement) -> Recommendation:
    """Say whether GRPO would learn a task as it is configured."""
    if own.is_solved:
        reason = f"There is little left to learn: the model already gets {own.accuracy:.0%} right."
    elif (own.skill or 0.0) >= SOLVED:
        reason = f"There is little left to learn but the layout: the model already states {own.skill:.0%} right."
    elif own.lacks_signal:
        reason = f"As it is set, GRPO alone is unlikely to learn this: {_groups(own)}."
    else:
        reason = f"GRPO can learn from this: {_groups(own)}."
    return Recommendation(own.task, reason, {})


def what_helped(title: str, as_set: Trial, trials: Sequence[Trial]) -> Iterator[Recommendation]:
    """Say what each trial that is taken changed, with the settings that it added."""
    before = as_set
    for trial in trials:
        if not trial.is_taken:
            continue
        added = {key: value for key, value in trial.settings.items() if before.settings.get(key) != value}
        rates = {"groups with signal": "signal"}
        if any(task.accuracy is not None for task in trial.tasks):
            rates = {"right answers": "accuracy", "mixed groups": "mixed"}
        changes = [
            f"{name} went from {before.mean(rate):.0%} to {trial.mean(rate):.0%}" for name, rate in rates.items()
        ]
        reason = f"With {trial.name}: {', and '.join(changes)}."
        if trial.lacks_signal and trial.mean("accuracy") < ENOUGH and "warm start" in trial.name:
            reason += " That is too few to be sure, but nothing else helped, and a whole warm start does far more."
        yield Recommendation(title, reason, added)
        before = trial


def other_level(config: Config, levels: Sequence[Measurement]) -> Iterator[Recommendation]:
    """Yield the level with the most groups to learn from, if it has enough."""
    best = max(levels, key=lambda each: each.mixed or 0.0, default=None)
    if not best or (best.mixed or 0.0) < ENOUGH:
        return
    settings: Settings = {"task.params": best.params}
    if config.task.curriculum:
        settings["task.curriculum"] = False
    yield Recommendation(best.task, f"At level {best.level}, {_groups(best)}.", {} if config.task.mix else settings)


def needs_solutions(config: Config) -> Recommendation:
    key = "task.solution_column" if config.task.parts[0].data else "task.solution_writer"
    reason = f"A warm start may help, but needs worked examples. Give them with {key}, or name a teacher.model."
    return Recommendation(config.task.title, reason, {})


def _groups(measurement: Measurement) -> str:
    kind = "rewards that differ" if measurement.mixed is None else "both right and wrong answers"
    return f"{round(measurement.useful * measurement.n)} of {measurement.n} groups have {kind}"
