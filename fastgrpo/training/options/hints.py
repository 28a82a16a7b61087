"""`rollout.hints`: a problem that no sample solved is tried again from part of the way through its solution."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fastgrpo.core.records import Group, Problem, Prompt, trajectories_of
from fastgrpo.problems import Mix, Solutions
from fastgrpo.rollouts import Draw, RolloutQueue

_TARGET_ACCURACY = 0.5  # where a group is likeliest to hold both right and wrong samples
_RATE = 0.2


@dataclass(frozen=True)
class Hints:
    """A hint is a share of the tokens before the solution's final answer. It starts as all of them."""

    mix: Mix
    solutions: Mapping[str, Solutions]
    queue: RolloutQueue

    def __call__(self, draw: Draw, step: int, trainer_state: Any) -> None:
        unsolved = [group.problem for group in draw.groups if group.is_unsolved]
        hinted = self.queue.sample(self._prompts(unsolved), step, "hints", trainer_state)
        draw.add_cost(hinted)
        draw.groups += hinted.groups
        draw.metrics["hinted_groups"] = len(hinted.groups)
        if hinted.groups:
            draw.metrics["hinted_accuracy"] = _accuracy(hinted.groups)
            draw.metrics["hinted_signal"] = fmean(group.has_signal for group in hinted.groups)
            draw.metrics["hint_share"] = fmean(self._share(group.problem.task) for group in hinted.groups)
            self._adapt(hinted.groups)

    def _prompts(self, problems: Sequence[Problem]) -> Iterator[Prompt]:
        """Yield a hinted prompt for each problem that has a solution, and room for it."""
        renderer = self.queue.worker.renderer
        for problem in problems:
            solutions = self.solutions[problem.task]
            [solution] = solutions.write([problem])
            if solution is None or renderer.stops_early(solution):
                continue
            prompt = renderer.render(problem)
            ids = renderer.encode(prompt, solution)
            working_length = len(solutions.before_answer(solution)) - len(prompt.opening)
            while ids and len(renderer.decode(ids)) > working_length:
                ids = ids[:-1]
            hint = ids[: math.ceil(self._share(problem.task) * len(ids))]
            hinted = Prompt(problem, prompt.ids + hint, prompt.opening, renderer.decode(hint))
            if hint and renderer.fits(hinted):
                yield hinted

    def _adapt(self, hinted: Sequence[Group]) -> None:
        """Shorten a task's hints if most hinted samples were right, and lengthen them if few were."""
        for task in {group.problem.task for group in hinted}:
            excess = _accuracy([group for group in hinted if group.problem.task == task]) - _TARGET_ACCURACY
            self.mix.hint_shares[task] = min(1.0, max(0.01, self._share(task) - _RATE * excess))

    def _share(self, task: str) -> float:
        return self.mix.hint_shares.get(task, 1.0)


def _accuracy(groups: Sequence[Group]) -> float:
    return fmean(bool(trajectory.score.correct) for trajectory in trajectories_of(groups))
