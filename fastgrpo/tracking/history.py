"""Keeps a run's metrics in windows of several steps, compares them, and explains why a run does not learn."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fastgrpo.config import Config, algorithms

Metrics = Mapping[str, float]
Window = Sequence[Metrics]

# The noise comes from the draw of problems, so windows are sized in problems rather than steps.
_SHORT_PROBLEMS, _LONG_PROBLEMS = 32, 160
_WINDOWS_KEPT = 10
_FROM_ZERO = (
    "To start from zero, give it worked examples with warm_start.steps, or try rollout.hints or teacher.model; "
    "`fastgrpo probe` says what will learn."
)
EXPLORE = "Raise rollout.temperature or rollout.num_generations"


class History:
    def __init__(self, prompts_per_step: int) -> None:
        self.short = max(3, math.ceil(_SHORT_PROBLEMS / prompts_per_step))
        self.long = max(10, math.ceil(_LONG_PROBLEMS / prompts_per_step))
        self.batches: list[Metrics] = []  # the steps that sampled: a later update says nothing new about rollouts
        self.losses: deque[float] = deque(maxlen=21)
        self.kl = 0.0  # the latest measurement
        self.validations: list[Mapping[str, Any]] = []  # the lines of validation.jsonl that can be compared
        self._level_since = 0

    def add(self, metrics: Mapping[str, float | None]) -> None:
        finite = only_finite(metrics)
        if "loss" in metrics:
            self.losses.append(finite.get("loss", math.inf))
        self.kl = finite.get("kl", self.kl)
        if "signal" in finite:
            if self.batches and _levels(finite) != _levels(self.batches[-1]):
                self._level_since = len(self.batches)
            self.batches.append(finite)

    def add_validation(self, record: Mapping[str, Any]) -> None:
        self.validations = [*(each for each in self.validations if each.get("method") == record.get("method")), record]

    def validation_rise(self, since: float = 0) -> float:
        """Return how far the score has risen since that step, in standard errors, or NaN without two validations."""
        if len(self.validations) < 2:
            return math.nan
        *earlier, last = self.validations
        first = next((each for each in reversed(earlier) if each["step"] <= since), earlier[0])
        return (last["score"] - first["score"]) / max(math.hypot(first.get("error", 0), last.get("error", 0)), 1e-9)

    @property
    def validated_accuracy(self) -> float:
        """The share of answers that counted as right in the last validation, or NaN."""
        return mean(list(self.validations[-1]["tasks"].values()), "accuracy") if self.validations else math.nan

    def first(self, size: int) -> Window:
        """Return the first `size` batches, or none until there are that many."""
        return self.batches[:size] if len(self.batches) >= size else []

    def last(self, size: int) -> Window:
        """Return the last `size` batches, or none until there are that many."""
        return self.batches[-size:] if len(self.batches) >= size else []

    def earlier(self) -> list[Window]:
        """Return the long windows before the last one, newest first, back to the last change of level."""
        starts = range(len(self.batches) - 2 * self.long, self._level_since - 1, -self.long)
        return [self.batches[start : start + self.long] for start in starts[:_WINDOWS_KEPT]]


def only_finite(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}


def mean(window: Window, key: str) -> float:
    """Return the metric's mean, or NaN where it is absent, since NaN fails every comparison."""
    found = values(window, key)
    return fmean(found) if found else math.nan


def rise(before: Window, after: Window, key: str) -> float:
    """Return how far the mean rose, in standard errors, or NaN where there is too little to tell."""
    old, new = values(before, key), values(after, key)
    if min(len(old), len(new)) < 2:
        return math.nan
    variance = 0.0  # by hand: `statistics.variance` and `**` raise on a huge reward, where a product is just infinite
    for sample in (old, new):
        centre = fmean(sample)
        variance += fmean((value - centre) * (value - centre) for value in sample) / (len(sample) - 1)
    # The floor keeps rounding in a constant series from counting as a change.
    return (fmean(new) - fmean(old)) / max(math.sqrt(variance), 1e-9)


def values(window: Window, key: str) -> list[float]:
    return [metrics[key] for metrics in window if key in metrics]


def diagnose(window: Window, config: Config, validated: float = math.nan) -> str:
    """Explain why a window of rollouts teaches nothing, and which setting to change. `validated` is an accuracy."""
    accuracy, truncated = mean(window, "accuracy"), mean(window, "truncated")
    is_table = all(part.data for part in config.task.parts)
    problems = "task.data" if is_table else "task.params, or task.curriculum=true"
    if accuracy >= 0.9 and validated < 0.7:
        return (
            f"Training answers are {accuracy:.0%} right, but the last validation's were {validated:.0%}. "
            f"If that gap stays, train on more or harder problems: {problems}."
        )
    if accuracy <= 0.1 and validated > 0.25 and truncated < 0.5:
        return (
            f"The last validation was {validated:.0%} right, but sampled answers are {accuracy:.0%}. "
            "Read rollouts.jsonl, and try a lower rollout.temperature."
        )
    if accuracy >= 0.9:
        return f"Answers are all right, or nearly ({accuracy:.0%}). Take harder problems: {problems}."
    if accuracy > 0.1:
        return (
            f"Each problem is always solved or never (accuracy {accuracy:.0%}). "
            f"{EXPLORE}, or set rollout.dynamic_sampling."
        )
    completions = config.rollout.prompts_drawn * config.rollout.num_generations
    if mean(window, "scorer_errors") >= completions / 2:
        return "The scorer fails on most answers. Read `error` in rollouts.jsonl, and check task.params."
    causes = [explain_truncation(window, config)] if truncated >= 0.5 else []
    if mean(window, "lenient_accuracy") > accuracy + 0.05:
        causes.append("The model states right answers where they are not looked for. Set task.extract.")
    # A completion that is cut off inside its tags misses the format too, but earns a little for them.
    if mean(window, "format") <= 0.05 and mean(window, "reward/format") < (0.02 if causes else 0.3):
        causes.append(_no_tags(config))
    if not any("accuracy" in metrics for metrics in window):
        causes.append(
            "The rewards hardly tell completions apart. Compare them in rollouts.jsonl, "
            "and let task.rewards give partial credit."
        )
    matching = " If rollouts.jsonl shows right answers judged wrong, change task.match." if is_table else ""
    cause = " ".join(causes) or (
        f"Answers are all wrong, or nearly ({accuracy:.0%} right). "
        f"Take a stronger model.name, or easier problems: {problems}.{matching}"
    )
    return f"{cause} {_FROM_ZERO}"


def explain_truncation(window: Window, config: Config) -> str:
    masked = " and left out of the update" if algorithms.resolve(config.train).mask_truncated else ""
    return (
        f"{mean(window, 'truncated'):.0%} of completions are cut off at {config.rollout.max_tokens} "
        f"tokens{masked}. Raise rollout.max_tokens, and model.max_seq_length with it."
    )


def _no_tags(config: Config) -> str:
    if any(part.extract for part in config.task.parts):
        return "task.extract finds no answer in the completions. Ask for its layout in prompt.system or prompt.shots."
    remedy = "answer, which opens the tag for it" if config.prompt.style == "think" else "none"
    return (
        "The model writes no tags that an answer can be read from. "
        f"Show it an example in prompt.system, or set prompt.style={remedy}."
    )


def _levels(metrics: Metrics) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if key.rpartition("/")[2] == "level"}
