"""Turns a run's metrics into alerts. It reads nothing else, so replaying metrics.jsonl restores its state."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from fastgrpo.config import Config
from fastgrpo.core.records import FAILURES
from fastgrpo.tracking.history import EXPLORE, History, Window, diagnose, explain_truncation, mean, rise, values

Level = Literal["info", "warning", "error"]

_MILESTONES = (0.25, 0.5, 0.75, 0.9, 1, 2, 5, 10, 20, 50, 100)
_CLEAR = 3  # standard errors
_SAMPLER_GAP = 0.1  # nats a token
_LIMITS = {
    "max_turns": "Raise rollout.max_turns",
    "tokens": "Raise model.max_seq_length, and any rollout.episode_tokens",
    "tool_output": "Raise task.max_tool_output, or have the tools return less",
    "environment": "The environment raised or hung; `error` in rollouts.jsonl says how",
}


@dataclass(frozen=True)
class Alert:
    step: int
    kind: str
    level: Level
    title: str
    text: str


class AlertRules:
    """Checks each step against RULES. A rule alerts once, and again only after it was quiet for two long windows."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._history = History(config.rollout.prompts_drawn)
        self._last_held: dict[str, int] = {}
        self._best_reward = -math.inf

    def observe(self, step: int, metrics: Mapping[str, float | None]) -> list[Alert]:
        self._history.add(metrics)
        alerts = self._milestone(step)
        for rule in RULES:
            if rule.unless and self._is_ongoing(rule.unless):
                continue
            text = rule.check(self._history, self._config)
            if text:
                if not self._is_ongoing(rule.kind):
                    alerts.append(Alert(step, rule.kind, rule.level, rule.title, text))
                self._last_held[rule.kind] = len(self._history.batches)
        return alerts

    def _is_ongoing(self, kind: str) -> bool:
        return len(self._history.batches) - self._last_held.get(kind, -math.inf) <= 2 * self._history.long

    def _milestone(self, step: int) -> list[Alert]:
        history = self._history
        start = mean(history.first(history.short), "reward")
        now = mean(history.last(history.short), "reward")
        passed = [mark for mark in _MILESTONES if max(start, self._best_reward) < mark <= now]
        if not passed:
            return []
        self._best_reward = now
        text = f"The mean reward of the last {history.short} batches is {now:.2f}; it began at {start:.2f}."
        return [Alert(step, "milestone", "info", f"Reward reached {passed[-1]:g}", text)]


def _no_signal(history: History, config: Config) -> str | None:
    # A good run has dry spells once it has learnt the easy part, so only the start is judged quickly.
    is_start = len(history.batches) < history.long
    window = history.batches if is_start else history.last(history.long)
    signal = mean(window, "signal")
    if config.teacher.distils or mean(window, "hinted_signal") > 0:  # these give a gradient too
        return None
    if len(window) < history.short or signal > (0 if is_start else 0.02):
        return None
    groups = len(window) * config.rollout.prompts_drawn
    return (
        f"Rewards differ within {round(signal * groups)} of the last {groups} groups, "
        f"and GRPO learns from nothing else. {diagnose(window, config)}"
    )


def _stuck_low(history: History, config: Config) -> str | None:
    window = history.last(history.long)
    key = _success_key(window)
    is_low = mean(window, key) <= (0.05 if key == "accuracy" else 0.1)
    has_risen = rise(history.first(history.short), window[-history.long // 2 :], key) > _CLEAR
    if not is_low or has_risen:
        return None
    return (
        f"The mean reward is {mean(window, 'reward'):.2f} over {len(window)} batches, "
        f"and {key} has not risen since the start. {diagnose(window, config)}"
    )


def _unread_answers(history: History, config: Config) -> str | None:
    window = history.batches[-history.short :]
    accuracy, stated = mean(window, "accuracy"), mean(window, "lenient_accuracy")
    completions = len(window) * config.rollout.prompts_drawn * config.rollout.num_generations
    # A model that finds the layout now and then will learn it. One that hardly ever does needs help.
    if len(window) < 3 or not (stated >= max(0.05, 8 / completions) and accuracy <= stated / 10):
        return None
    return (
        f"{stated:.0%} of completions state the right answer, but {accuracy:.0%} count as right: the answer is not "
        "where it is looked for. Read rollouts.jsonl, then set task.extract (tags, boxed, last_number or a regular "
        "expression) to what the model writes, or show the layout in prompt.system or prompt.shots."
    )


def _constant_reward(history: History, config: Config) -> str | None:
    constant = []
    for key in history.batches[-1] if history.batches else ():
        signals = values(history.batches, key) if key.startswith("signal/") else []
        if len(signals) >= history.short and not any(signals):
            name = key.removeprefix("signal/")
            reward = mean(history.batches, f"reward/{name}")
            constant.append(f"'{name}' (None)" if math.isnan(reward) else f"'{name}' (mean {reward:g})")
    if not constant:
        return None
    return (
        f"These task.rewards have not differed within any group, so they teach nothing: {', '.join(constant)}. "
        "See what they pay a right and a wrong completion with `fastgrpo score`."
    )


def _sampler_gap(history: History, config: Config) -> str | None:
    gap = mean(history.batches[-history.short :], "sampler_gap")
    if not gap > _SAMPLER_GAP:
        return None
    correction = " Set train.sampler_correction=true in a new run." if config.train.sampler_correction is False else ""
    return (
        f"The sampler's log-probs are {gap:.2f} nats a token from the trainer's, which is more than rounding: "
        "the rollouts come from another policy than the one that learns. Try another model.dtype, "
        f"model.load_in_4bit=false, or sampling without vLLM (model.vllm, model.vllm_server).{correction}"
    )


def _truncation(history: History, config: Config) -> str | None:
    window = history.last(history.short)
    return explain_truncation(window, config) if mean(window, "truncated") > 0.4 else None


def _void_turns(history: History, config: Config) -> str | None:
    void = mean(history.last(history.short), "void")
    if config.train.mask_void or not void > 0.2:
        return None
    return (
        f"{void:.0%} of episodes have a turn with neither a tool call that can be read nor an answer. Such turns are "
        "unlikely text, and can blow the gradient up. Set train.mask_void=true, or teach the layout with a warm start."
    )


def _tool_failures(history: History, config: Config) -> str | None:
    window = history.last(history.short)
    if not mean(window, "tool_failures") > mean(window, "tool_calls") / 2:
        return None
    kind = max(FAILURES, key=lambda kind: mean(window, f"tool_failures/{kind}"))
    return (
        f"Most tool calls fail, chiefly as '{kind}'. rollouts.jsonl has each call, and the error that the model read."
    )


def _episodes_cut_short(history: History, config: Config) -> str | None:
    window = history.last(history.short)
    for ending, remedy in _LIMITS.items():
        share = mean(window, f"ended/{ending}")
        if share > 0.4:
            return f"{share:.0%} of episodes end early, as ended/{ending} shows. {remedy}."
    return None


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
    has_collapsed = now < start / 10 and mean(window, "signal") < 0.1
    if not has_collapsed or mean(window, "accuracy") >= 0.9:
        return None
    return (
        f"Entropy fell from {start:.2f} to {now:.3f} nats a token, so the samples of a problem are alike. "
        f"{EXPLORE}, lower train.learning_rate, or raise train.beta."
    )


def _length_blow_up(history: History, config: Config) -> str | None:
    window = history.last(history.long)
    length = mean(window, "length")
    key = _success_key(window)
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


def _success_key(window: Window) -> str:
    return "reward" if math.isnan(mean(window, "accuracy")) else "accuracy"


@dataclass(frozen=True)
class Rule:
    kind: str
    title: str
    check: Callable[[History, Config], str | None]
    """Returns the cause and the remedy, for as long as the rule holds."""
    level: Level = "warning"
    unless: str | None = None
    """An earlier rule whose alert says the same."""


RULES = (
    Rule("no_signal", "No signal", _no_signal),
    Rule("unread_answers", "Right answers are not extracted", _unread_answers),
    Rule("constant_reward", "A reward never varies", _constant_reward),
    Rule("sampler_gap", "Sampler and trainer disagree", _sampler_gap),
    Rule("reward_stuck", "Reward stuck low", _stuck_low, unless="no_signal"),
    Rule("truncation", "Completions cut off", _truncation, unless="no_signal"),
    Rule("void_turns", "Turns without a call or an answer", _void_turns),
    Rule("tool_failures", "Tool calls fail", _tool_failures),
    Rule("episodes_cut_short", "Episodes cut short", _episodes_cut_short),
    Rule("high_kl", "KL above 0.5", _high_kl),
    Rule("high_kl_with_gain", "KL above 0.5", _high_kl_with_gain, "info", unless="high_kl"),
    Rule("loss_spike", "Loss spike", _loss_spike),
    Rule("entropy_collapse", "Entropy collapse", _entropy_collapse),
    Rule("length_blow_up", "Length blow-up", _length_blow_up),
    Rule("reward_hacking", "Reward rises while accuracy falls", _reward_hacking),
)
