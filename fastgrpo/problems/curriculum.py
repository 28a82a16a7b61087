"""Keeps a task at the level where its groups have signal."""

from dataclasses import dataclass, field

_WINDOW = 24  # groups to see before judging a level
_IMBALANCE = 1 / 3


@dataclass
class Curriculum:
    """A group that is all right or all wrong teaches nothing. When one kind prevails, move away from it."""

    levels: int
    level: int = 0
    recent: list[int] = field(default_factory=list)
    """For each of the latest groups at this level: 1 if all right, -1 if all wrong, else 0."""

    def observe(self, verdicts: list[bool]) -> None:
        self.recent = [*self.recent, all(verdicts) - (not any(verdicts))][-_WINDOW:]
        balance = sum(self.recent) / _WINDOW
        if len(self.recent) < _WINDOW or abs(balance) <= _IMBALANCE:
            return
        level = self.level + (1 if balance > 0 else -1)
        if 0 <= level < self.levels:
            self.level, self.recent = level, []
