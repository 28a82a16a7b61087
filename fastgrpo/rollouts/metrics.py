"""The figures that scored trajectories give, in training and in evaluation alike."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from statistics import fmean

from fastgrpo.core.records import ENDINGS, Group, Metrics, Score, Trajectory, trajectories_of
from fastgrpo.rewards.functions import BUILT_IN

Values = Mapping[str, float | None]  # metrics of which some may not apply


def is_right(score: Score) -> bool:
    """Return the verdict that counts as skill: the lenient one, where there is one."""
    return bool(score.correct if score.lenient is None else score.lenient)


def trajectory_metrics(trajectory: Trajectory) -> Values:
    score = trajectory.score
    return {
        "accuracy": score.correct,
        "lenient_accuracy": score.lenient,
        "format": score.format == 1,
        "truncated": trajectory.truncated,
        "gym_score": score.gym_score,
        "reward": score.reward,
        **{f"reward/{name}": value for name, value in score.rewards.items()},
        **_episode_metrics(trajectory),
    }


def training_metrics(groups: Sequence[Group]) -> Metrics:
    """Return the trajectories' means, with what only training needs: length, entropy and signal."""
    trajectories = trajectories_of(groups)
    if not trajectories:
        return {}
    logprobs = [logprob for each in trajectories for logprob in compress(each.logprobs, each.mask)]
    return {
        **means(map(trajectory_metrics, trajectories)),
        **means(map(_signals, groups)),
        "length": len(logprobs) / len(trajectories),
        # The mean surprise of sampled tokens is an unbiased estimate of the entropy, and costs nothing.
        "entropy": -fmean(logprobs or [0.0]),
    }


def columns(rows: Iterable[Values]) -> dict[str, list[float]]:
    """Collect each metric's values, from the rows to which it applies."""
    found: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if value is not None:
                found.setdefault(name, []).append(value)
    return found


def means(rows: Iterable[Values]) -> Metrics:
    return {name: fmean(values) for name, values in columns(rows).items()}


def _episode_metrics(trajectory: Trajectory) -> Values:
    outcome = trajectory.outcome
    if outcome is None:
        return {}
    return {
        "turns": outcome.turns,
        "tool_calls": outcome.calls,
        "tool_failures": sum(outcome.failures.values()) if outcome.failures else None,
        **{f"tool_failures/{kind}": count for kind, count in outcome.failures.items()},
        **{f"ended/{each}": outcome.ending == each for each in ENDINGS if each not in ("finished", "cut_off")},
        "void": trajectory.is_void,
    }


def _signals(group: Group) -> Values:
    """Return whether the reward, and each of the user's own rewards, tells the group's trajectories apart."""
    rewards = [trajectory.score.rewards for trajectory in group.trajectories]
    signals = {"signal": group.has_signal}
    for name in rewards[0]:
        if name not in BUILT_IN:
            signals[f"signal/{name}"] = len({each.get(name) for each in rewards}) > 1
    return signals
