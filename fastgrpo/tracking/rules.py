"""What can go wrong in a run, how its metrics show it, and what to change."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from fastgrpo.config import Config
from fastgrpo.tracking.causes import EXPLORE, cut_off, diagnose
from fastgrpo.tracking.history import History, Window, mean, rise

Level = Literal["info", "warning", "error"]

_CLEAR = 3  # standard errors


def _no_signal(history: History, config: Config) -> str | None:
    # A good run has dry spells once it has learnt the easy part, so only the start is judged quickly.
    is_start = len(history.batches) < history.long
    window = history.batches if is_start else history.last(history.long)
    signal = mean(window, "signal")
    if len(window) < history.short or signal > (0 if is_start else 0.02):
        return None
    groups = len(window) * config.rollout.prompts_per_step
    return (
        f"Rewards differ within {round(signal * groups)} of the last {groups} groups, "
        f"and GRPO learns from nothing else. {diagnose(window, config)}"
    )


def _stuck_low(history: History, config: Config) -> str | None:
    window = history.last(history.long)
    key = _success(window)
    is_low = mean(window, key) <= (0.05 if key == "accuracy" else 0.1)
    if not is_low or rise(history.first(history.short), window[-history.long // 2 :], key) > _CLEAR:
        return None
    return (
        f"The mean reward is {mean(window, 'reward'):.2f} over {len(window)} batches, "
        f"and {key} has not risen since the start. {diagnose(window, config)}"
    )


def _truncation(history: History, config: Config) -> str | None:
    window = history.last(history.short)
    return cut_off(window, config) if mean(window, "truncated") > 0.4 else None


def _high_kl(history: History, config: Config) -> str | None:
    if history.kl <= 0.5 or _has_gained(history):
        return None
    return (
        f"The policy is {history.kl:.2f} nats a token from its start, with no clear gain in reward. "
        "Lower train.learning_rate, or raise train.beta."
    )


def _high_kl_with_gain(history: History, config: Config) -> str | None:
    # Learning a task with short answers moves each token far, so this is a note and not a warning.
    if history.kl <= 0.5 or not _has_gained(history):
        return None
    return (
        f"The policy is {history.kl:.2f} nats a token from its start, and the reward has risen with it. "
        "If the model must keep its other skills, raise train.beta."
    )


def _loss_spike(history: History, config: Config) -> str | None:
    if not history.losses:
        return None
    *before, loss = history.losses
    remedy = "Lower train.learning_rate or train.updates_per_batch"
    if math.isinf(loss):
        return f"The loss is not a finite number. {remedy}, or try a wider model.dtype."
    sizes = [abs(earlier) for earlier in before if math.isfinite(earlier)]
    # The loss hovers around 0, where any step is a multiple of the last: a spike must be large, too.
    if len(sizes) < 5 or abs(loss) <= max(2, 10 * fmean(sizes)):
        return None
    return (
        f"The loss is {loss:.3g}, where its usual size is {fmean(sizes):.3f}: the policy moved too far, "
        f"or a reward is out of scale. {remedy}, or set train.scale_rewards=group."
    )


def _entropy_collapse(history: History, config: Config) -> str | None:
    window = history.last(history.long)
    start, now = mean(history.first(history.short), "entropy"), mean(window, "entropy")
    # A model that learns a short format grows sure of itself too. That harms once groups stop differing.
    if not (now < start / 10 and mean(window, "signal") < 0.1) or mean(window, "accuracy") >= 0.9:
        return None
    return (
        f"Entropy fell from {start:.2f} to {now:.3f} nats a token, so the samples of a problem are alike. "
        f"{EXPLORE}, lower train.learning_rate, or raise train.beta."
    )


def _length_blow_up(history: History, config: Config) -> str | None:
    window = history.last(history.long)
    length, key = mean(window, "length"), _success(window)
    before = next((w for w in history.earlier() if mean(w, "length") <= min(length / 2, length - 16)), None)
    if before is None or rise(before, window, key) > 1:
        return None
    return (
        f"Completions grew from {mean(before, 'length'):.0f} to {length:.0f} tokens with no gain in {key}. "
        "Read rollouts.jsonl for repetition, and try train.algorithm=dr_grpo or a higher train.beta."
    )


def _reward_hacking(history: History, config: Config) -> str | None:
    window = history.last(history.long)
    for before in history.earlier():
        if rise(before, window, "accuracy") < -_CLEAR and rise(before, window, "reward") > _CLEAR:
            return (
                f"The reward went from {mean(before, 'reward'):.2f} to {mean(window, 'reward'):.2f}, and "
                f"accuracy from {mean(before, 'accuracy'):.0%} to {mean(window, 'accuracy'):.0%}: something "
                "else pays better than a right answer. Raise task.accuracy_weight, "
                "or lower task.format_weight and the weights in task.rewards."
            )
    return None


def _has_gained(history: History) -> bool:
    since = history.batches[max(history.short, len(history.batches) - history.long) :]
    return rise(history.first(history.short), since, "reward") > 2


def _success(window: Window) -> str:
    return "reward" if math.isnan(mean(window, "accuracy")) else "accuracy"


@dataclass(frozen=True)
class Rule:
    kind: str
    title: str
    check: Callable[[History, Config], str | None]
    """The cause and the remedy, for as long as the rule holds."""
    level: Level = "warning"
    unless: str | None = None
    """An earlier rule whose alert says the same."""


RULES = (
    Rule("no_signal", "No signal", _no_signal),
    Rule("reward_stuck", "Reward stuck low", _stuck_low, unless="no_signal"),
    Rule("truncation", "Completions cut off", _truncation, unless="no_signal"),
    Rule("high_kl", "KL above 0.5", _high_kl),
    Rule("high_kl_with_gain", "KL above 0.5", _high_kl_with_gain, "info", unless="high_kl"),
    Rule("loss_spike", "Loss spike", _loss_spike),
    Rule("entropy_collapse", "Entropy collapse", _entropy_collapse),
    Rule("length_blow_up", "Length blow-up", _length_blow_up),
    Rule("reward_hacking", "Reward rises while accuracy falls", _reward_hacking),
)
