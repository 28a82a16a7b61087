"""What the training loop reports to: the interface, the run folder's logs and the progress bar."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from fastgrpo.core.records import Group, Metrics
from fastgrpo.core.secrets import redacted_rollouts
from fastgrpo.core.textfiles import append_records
from fastgrpo.evaluation.records import episode_record, thumbnails_record

_FIELDS = {
    "accuracy": "accuracy {:.0%}",
    "reward": "reward {:.2f}",
    "signal": "signal {:.0%}",
    "turns": "{:.1f} turns",
    "tokens_per_second": "{:.0f} tokens/s",
    "level": "level {:.0f}",
}
_COUNTS = {"scorer_errors": "scorer errors", "skipped_prompts": "prompts too long", "skipped_steps": "steps skipped"}


class Monitor:
    """Receives training's events. It cannot change the run, and must not depend on the order of monitors."""

    def begin(self, step: int) -> None:
        """Called when training starts, or goes on after `step`."""

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        """Called after each step. `groups` are those that it sampled: none if it reused a batch."""

    def log_validation(self, step: int, tasks: Mapping[str, Metrics]) -> None:
        """Called when the weights of `step` have been validated. That of step 0 comes before `begin`."""

    def log_checkpoint(self, step: int) -> None:
        """Called when the checkpoint of `step` is on disk."""


class Journal(Monitor):
    """Writes a line for each step, and for each of its rollouts."""

    def __init__(self, metrics: Path, rollouts: Path | None = None) -> None:
        self._metrics = metrics
        self._rollouts = rollouts

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        if self._rollouts:
            append_records(self._rollouts, redacted_rollouts(_rollout_records(step, groups)))
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items() if key != "epoch"}
        append_records(self._metrics, [{"step": step, **finite}])


class ProgressBar(Monitor):
    """Shows the step and the main metrics. Accuracy leads, because GRPO's loss is near 0 however well it goes."""

    def __init__(self, steps: int, name: str = "step") -> None:
        self._steps = steps
        self._name = name
        self._bar: Any = tqdm(disable=True)
        self._counts: Counter[str] = Counter()

    def begin(self, step: int) -> None:
        layout = self._name + " {n}/{total} {bar} ETA {remaining}{postfix}"
        self._bar = tqdm(total=self._steps, initial=step, bar_format=layout, dynamic_ncols=True)

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        self._counts.update({label: int(metrics.get(key, 0)) for key, label in _COUNTS.items()})
        if groups:
            failed = sum(count for key, count in metrics.items() if key.endswith("failed_problems"))
            counts = {**self._counts, "problems skipped": failed}
            fields = [form.format(metrics[key]) for key, form in _FIELDS.items() if key in metrics]
            fields += [f"{count:.0f} {label}" for label, count in counts.items() if count]
            self._bar.set_postfix_str(", ".join(fields), refresh=False)
        elif "tokens" in metrics:  # a supervised step, whose loss does tell
            self._bar.set_postfix_str(f"loss {metrics['loss']:.3f}", refresh=False)
        self._bar.total = int(metrics.get("planned_steps", self._steps))
        self._bar.update(step - self._bar.n)

    def close(self) -> None:
        self._bar.close()


def _rollout_records(step: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        thumbnails = thumbnails_record(group.problem)
        for trajectory in group.trajectories:
            score = trajectory.score
            hint = {"hint": group.hint} if group.hint else {}
            extra = {"extra": score.extra} if score.extra else {}
            yield {
                "step": step,
                "group": number,
                "task": group.problem.task,
                "prompt": group.problem.question,
                "answer": group.problem.answer,
                "completion": trajectory.text,
                **hint,
                "tokens": sum(trajectory.mask),
                "truncated": trajectory.truncated,
                "correct": score.correct,
                "gym_score": score.gym_score,
                "error": score.error,
                "rewards": score.rewards,
                "reward": score.reward,
                "advantage": trajectory.advantage,
                **episode_record(trajectory),
                **extra,
                **(thumbnails if trajectory is group.trajectories[-1] else {}),
            }
