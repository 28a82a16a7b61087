"""A task whose problems an environment makes, each from a seed."""

import re
from dataclasses import replace
from typing import Any

from fastgrpo.core import derive_seed
from fastgrpo.core.records import Problem
from fastgrpo.problems.episodes.episode import posed
from fastgrpo.problems.task import HeldOut, Split, Task

_REMAINDERS: dict[Split, int] = {"eval": 0, "validation": 1, "train": 2}


class SeededTask(Task):
    """A seed's remainder by 3 decides its split, so no run ever trains on a held-out seed."""

    _taken = 0  # training problems so far

    def next_problem(self) -> Problem:
        number = self._taken % self.config.size if self.config.size else self._taken
        self._taken += 1
        return self._problem("train", derive_seed(self.config.seed, self.run_seed) + number)

    def held_out(self, split: HeldOut, size: int) -> list[Problem]:
        return [self._problem(split, derive_seed(self.config.seed) + number) for number in range(size)]

    def holds_out(self, problem: Problem) -> bool:
        seed = re.search(r"\(seed ([0-9]+)\)\Z", problem.question)
        return seed is not None and int(seed[1]) % len(_REMAINDERS) != _REMAINDERS["train"]

    def state(self) -> dict[str, Any]:
        return {"taken": self._taken}

    def restore(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]

    def _problem(self, split: Split, number: int) -> Problem:
        assert self.environment
        seed = number % 2**29 * len(_REMAINDERS) + _REMAINDERS[split]
        columns = {"seed": seed} if self.environment.is_game else {}
        blank = Problem(self.name, "", None, columns=columns, seed=seed)
        problem = posed(self.environment, self.with_tools(blank), seed)
        # Many games open with the same words, and records need to tell their problems apart.
        return replace(problem, messages=problem.chat, question=f"{problem.chat[-1]['content']}\n\n(seed {seed})")
