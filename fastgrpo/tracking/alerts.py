"""Turns a run's metrics and validations into alerts. It reads nothing else, so replaying them restores its state."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

from fastgrpo.config import Config
from fastgrpo.core.records import FAILURES
from fastgrpo.tracking.history import EXPLORE, History, Window, diagnose, explain_truncation, mean, rise, values

Level = Literal["info", "warning", "error"]

_MILESTONES = (0.25, 0.5, 0.75, 0.9, 1, 2, 5, 10, 20, 50, 100)
_CLEAR = 3  # standard errors
_VISIBLE = 1  # standard errors of validation. A rise that the user can see is enough to hold back "no gain"
# An alert is left out while that of an earlier rule, which says the same, is ongoing.
_COVERED_BY = {"reward_stuck": "no_signal", "truncation": "no_signal", "high_kl_with_gain": "high_kl"}
_LIMITS = {
    "max_turns": "Raise rollout.max_turns",
    "tokens": "Raise model.max_seq_length, and any rollout.episode_tokens",
    "tool_output": "Raise task.max_tool_output, or have the tools return less",
    "environment": "The environment raised or hung; `error` in rollouts.jsonl says how",
}


@dataclass(frozen=True)
class Alert:
    """A line of alerts.jsonl. A rule yields one at each step at which it holds."""

    step: int = field(default=0, kw_only=True)
    kind: str
    level: Level = field(default="warning", kw_only=True)
    title: str
    text: str  # the cause and the remedy


class AlertRules:
    """Checks the rules at each step. A rule alerts once, and again only after it was quiet for two long windows.

    In a run that validates, the rules that judge its progress are checked after each validation instead.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._history = History(config.rollout.prompts_drawn)
        self._last_held: dict[str, int] = {}
        self._held_at_validation: set[str] = set()  # at the last one, however long ago that was
        self._best_reward = -math.inf

    def observe(self, step: int, metrics: Mapping[str, float | None]) -> list[Alert]:
        self._history.add({**metrics, "step": step})
        validates = self._config.validation_interval and self._history.validations
        found = self._check(_STEP_RULES if validates else (*_STEP_RULES, *_PROGRESS_RULES))
        return self._milestone(step) + self._new(found, step)

    def validated(self, record: Mapping[str, Any]) -> list[Alert]:
        """Take a line of validation.jsonl, which comes after the metrics of its step."""
        self._history.add_validation(record)
        found = self._check(_PROGRESS_RULES)
        alerts = self._new(found, record["step"])
        self._held_at_validation = {alert.kind for alert in found}
        return alerts

    def replay(self, step: int, metrics: Sequence[Mapping[str, Any]], validations: Sequence[Mapping[str, Any]]) -> None:
        """Go through a run's logs up to `step`, so that no alert comes a second time."""
        lines = [(line, False) for line in metrics]
        if self._config.validation_interval:
            lines += [(line, True) for line in validations]
        for line, is_validation in sorted(lines, key=lambda pair: pair[0]["step"]):
            if line["step"] > step:
                break
            if is_validation:
                self.validated(line)
            else:
                self.observe(line["step"], line)

    def _check(self, rules: Sequence[Callable[[History, Config], Iterator[Alert]]]) -> list[Alert]:
        return [alert for rule in rules for alert in rule(self._history, self._config)]

    def _new(self, found: Sequence[Alert], step: int) -> list[Alert]:
        alerts = []
        for alert in found:
            if self._is_ongoing(_COVERED_BY.get(alert.kind, "")):
                continue
            if not self._is_ongoing(alert.kind):
                alerts.append(replace(alert, step=step))
            self._last_held[alert.kind] = len(self._history.batches)
        return alerts

    def _is_ongoing(self, kind: str) -> bool:
        is_recent = len(self._history.batches) - self._last_held.get(kind, -math.inf) <= 2 * self._history.long
        return is_recent or kind in self._held_at_validation

    def _milestone(self, step: int) -> list[Alert]:
        history = self._history
        start = mean(history.first(history.short), "reward")
        now = mean(history.last(history.short), "reward")
        passed = [mark for mark in _MILESTONES if max(start, self._best_reward) < mark <= now]
        if not passed:
            return []
        self._best_reward = now
        text = f"The mean reward of the last {history.short} batches is {now:.2f}; it began at {start:.2f}."
        return [Alert("milestone", f"Reward reached {passed[-1]:g}", text, step=step, level="info")]


def _no_signal(history: History, config: Config) -> Iterator[Alert]:
    # A good run has dry spells once it has learnt the easy part, so only the start is judged quickly.
    is_start = len(history.batches) < history.long
    window = history.batches[-history.long :]
    signal = mean(window, "signal")
    has_other_gradient = config.teacher.distils or mean(window, "hinted_signal") > 0
    if len(window) >= history.short and signal <= (0 if is_start else 0.02) and not has_other_gradient:
        groups = len(window) * config.rollout.prompts_drawn
        text = (
            f"Rewards differ within {round(signal * groups)} of the last {groups} groups, "
            f"and GRPO learns from nothing else. {diagnose(window, config, history.validated_accuracy)}"
        )
        yield Alert("no_signal", "No signal", text)


def _silent_faults(history: History, config: Config) -> Iterator[Alert]:
    """Find mistakes in the setup. They show from the first steps, so the window need not be full."""
    window = history.batches[-history.short :]
    accuracy, stated = mean(window, "accuracy"), mean(window, "lenient_accuracy")
    completions = len(window) * config.rollout.prompts_drawn * config.rollout.num_generations
    # A model that finds the layout now and then will learn it. One that hardly ever does needs help.
    if len(window) >= 3 and stated >= max(0.05, 8 / completions) and accuracy <= stated / 10:
        text = (
            f"{stated:.0%} of completions state the right answer, but {accuracy:.0%} count as right: the answer is not "
            "where it is looked for. Read rollouts.jsonl, then set task.extract (tags, boxed, last_number or a regular "
            "expression) to what the model writes, or show the layout in prompt.system or prompt.shots."
        )
        yield Alert("unread_answers", "Right answers are not extracted", text)

    constant = []
    for key in window[-1] if window else ():
        signals = values(history.batches, key) if key.startswith("signal/") else []
        if len(signals) >= history.short and not any(signals):
            name = key.removeprefix("signal/")
            reward = mean(history.batches, f"reward/{name}")
            constant.append(f"'{name}' (None)" if math.isnan(reward) else f"'{name}' (mean {reward:g})")
    if constant:
        text = (
            f"These task.rewards have not differed within any group, so they teach nothing: {', '.join(constant)}. "
            "See what they pay a right and a wrong completion with `fastgrpo score`."
        )
        yield Alert("constant_reward", "A reward never varies", text)

    gap = mean(window, "sampler_gap")
    if gap > 0.1:
        text = (
            f"The sampler's log-probs are {gap:.2f} nats a token from the trainer's, which is more than rounding: "
            "the rollouts come from another policy than the one that learns. Try another model.dtype, "
            "model.load_in_4bit=false, or sampling without vLLM (model.vllm, rollout.servers)."
        )
        if config.train.sampler_correction is False:
            text += " Set train.sampler_correction=true in a new run."
        yield Alert("sampler_gap", "Sampler and trainer disagree", text)


def _stuck_low(history: History, config: Config) -> Iterator[Alert]:
    window = history.last(history.long)
    key = _success_key(window)
    is_low = mean(window, key) <= (0.05 if key == "accuracy" else 0.1)
    has_risen = rise(history.first(history.short), window[-history.long // 2 :], key) > _CLEAR
    if is_low and not (has_risen or history.validation_rise() > _VISIBLE):
        text = (
            f"The mean reward is {mean(window, 'reward'):.2f} over {len(window)} batches, "
            f"and {key} has not risen since the start. {diagnose(window, config, history.validated_accuracy)}"
        )
        yield Alert("reward_stuck", "Reward stuck low", text)


def _unfinished_rollouts(history: History, config: Config) -> Iterator[Alert]:
    window = history.last(history.short)
    if mean(window, "truncated") > 0.4:
        yield Alert("truncation", "Completions cut off", explain_truncation(window, config))

    if mean(window, "void") > 0.2 and not config.train.mask_void:
        text = (
            f"{mean(window, 'void'):.0%} of episodes have a turn with neither a tool call that can be read nor an "
            "answer. Such turns are unlikely text, and can blow the gradient up. Set train.mask_void=true, or teach "
            "the layout with a warm start."
        )
        yield Alert("void_turns", "Turns without a call or an answer", text)

    if mean(window, "tool_failures") > mean(window, "tool_calls") / 2:
        kind = max(FAILURES, key=lambda kind: mean(window, f"tool_failures/{kind}"))
        advice = "rollouts.jsonl has each call, and the error that the model read."
        yield Alert("tool_failures", "Tool calls fail", f"Most tool calls fail, chiefly as '{kind}'. {advice}")

    for ending, remedy in _LIMITS.items():
        share = mean(window, f"ended/{ending}")
        if share > 0.4:
            text = f"{share:.0%} of episodes end early, as ended/{ending} shows. {remedy}."
            yield Alert("episodes_cut_short", "Episodes cut short", text)


def _high_kl(history: History, config: Config) -> Iterator[Alert]:
    if history.kl <= 0.5:
        return
    distance = f"The policy is {history.kl:.2f} nats a token from its start"
    remedy = "Lower train.learning_rate, or raise train.beta."
    since = history.batches[history.short :][-history.long :]
    has_validation_risen = history.validation_rise() > _VISIBLE
    if history.validation_rise() < -2:
        yield Alert("high_kl", "KL above 0.5", f"{distance}, and validation has fallen. {remedy}")
    # Learning a task with short answers moves each token far, so with a gain this is a note and not a warning.
    elif has_validation_risen or rise(history.first(history.short), since, "reward") > 2 or _has_paid(history):
        advice = "If the model must keep its other skills, raise train.beta."
        text = f"{distance}, and {'validation' if has_validation_risen else 'the reward'} has risen with it. {advice}"
        yield Alert("high_kl_with_gain", "KL above 0.5", text, level="info")
    else:
        yield Alert("high_kl", "KL above 0.5", f"{distance}, with no clear gain in reward. {remedy}")


def _has_paid(history: History) -> bool:
    """Return whether validation's reward has risen by a tenth, as it does when only the format is learnt."""
    rewards = [mean(list(record["tasks"].values()), "reward") for record in history.validations]
    return len(rewards) > 1 and rewards[-1] - rewards[0] > max(0.1, abs(rewards[0]) / 10)


def _loss_spike(history: History, config: Config) -> Iterator[Alert]:
    *before, loss = history.losses or [0.0]  # none may be logged yet
    sizes = [abs(earlier) for earlier in before if math.isfinite(earlier)]
    remedy = "Lower train.learning_rate or train.updates_per_batch"
    if math.isinf(loss):
        text = f"The loss is not a finite number. {remedy}, or try a wider model.dtype."
        yield Alert("loss_spike", "Loss spike", text)
    # The loss hovers around 0, where any step is a multiple of the last: a spike must be large, too.
    elif len(sizes) >= 5 and abs(loss) > max(2, 10 * fmean(sizes)):
        text = (
            f"The loss is {loss:.3g}, where its usual size is {fmean(sizes):.3f}: the policy moved too far, "
            f"or a reward is out of scale. {remedy}, or set train.scale_rewards=group."
        )
        yield Alert("loss_spike", "Loss spike", text)


def _bad_trends(history: History, config: Config) -> Iterator[Alert]:
    window = history.last(history.long)
    start, now = mean(history.first(history.short), "entropy"), mean(window, "entropy")
    is_solved = mean(window, "accuracy") >= 0.9 or history.validated_accuracy >= 0.9
    # A model that learns a short format grows sure of itself too. That harms once groups stop differing.
    if now < start / 10 and mean(window, "signal") < 0.1 and not (is_solved or _has_validated_better(history, window)):
        text = (
            f"Entropy fell from {start:.2f} to {now:.3f} nats a token, so the samples of a problem are alike. "
            f"{EXPLORE}, lower train.learning_rate, or raise train.beta."
        )
        yield Alert("entropy_collapse", "Entropy collapse", text)

    length = mean(window, "length")
    key = _success_key(window)
    shorter = next((w for w in history.earlier() if mean(w, "length") <= min(length / 2, length - 16)), [])
    has_gained = rise(shorter, window, key) > 1
    if shorter and not (has_gained or _has_validated_better(history, shorter)):
        text = (
            f"Completions grew from {mean(shorter, 'length'):.0f} to {length:.0f} tokens with no gain in {key}. "
            "Read rollouts.jsonl for repetition, and try train.algorithm=dr_grpo or a higher train.beta."
        )
        yield Alert("length_blow_up", "Length blow-up", text)

    for before in history.earlier():
        have_parted = rise(before, window, "accuracy") < -_CLEAR and rise(before, window, "reward") > _CLEAR
        if have_parted and not _has_validated_better(history, before):
            text = (
                f"The reward went from {mean(before, 'reward'):.2f} to {mean(window, 'reward'):.2f}, and "
                f"accuracy from {mean(before, 'accuracy'):.0%} to {mean(window, 'accuracy'):.0%}: something "
                "else pays better than a right answer. Raise task.accuracy_weight, "
                "or lower task.format_weight and the weights in task.rewards."
            )
            yield Alert("reward_hacking", "Reward rises while accuracy falls", text)


def _has_validated_better(history: History, since: Window) -> bool:
    return history.validation_rise(since[0]["step"]) > _VISIBLE


def _success_key(window: Window) -> str:
    return "reward" if math.isnan(mean(window, "accuracy")) else "accuracy"


_STEP_RULES = (_no_signal, _silent_faults, _unfinished_rollouts, _loss_spike)
_PROGRESS_RULES = (_stuck_low, _high_kl, _bad_trends)
