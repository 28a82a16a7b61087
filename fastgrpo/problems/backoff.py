"""Remembers which of a finite task's problems gave no signal, so that later passes spend less on them."""

from dataclasses import dataclass, field

from fastgrpo.core.records import Group, Problem
from fastgrpo.core.seeds import derive_seed

_MOST_PASSES = 8  # the model changes, so every problem is tried again in the end


@dataclass
class Backoff:
    """A problem without signal sits out one pass, and twice as many each time that it has none again."""

    keeps_unsolved: bool = False
    """Whether problems that are never solved stay in every pass, as hints need them to."""
    waits: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each such problem, the length of its latest wait and the passes that are left of it."""

    def observe(self, group: Group) -> None:
        key = _key(group.problem)
        if group.has_signal or (self.keeps_unsolved and group.is_unsolved):
            self.waits.pop(key, None)
        elif any(trajectory.score.reward is not None for trajectory in group.trajectories):
            passes = min(2 * self.waits[key][0], _MOST_PASSES) if key in self.waits else 1
            self.waits[key] = (passes, passes)

    def skips(self, problem: Problem) -> bool:
        """Return whether the problem sits this pass out, and count the pass towards its wait."""
        key = _key(problem)
        passes, left = self.waits.get(key, (0, 0))
        if left:
            self.waits[key] = (passes, left - 1)
        return left > 0


def _key(problem: Problem) -> str:
    return str(derive_seed(problem.task, problem.question))
