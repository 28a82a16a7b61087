"""Reads the answer in each trajectory, has its task judge it, and adds up the rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastgrpo.config import Config
from fastgrpo.core import RunError
from fastgrpo.core.records import Group, Problem, Score, Trajectory, trajectories_of
from fastgrpo.problems import Task
from fastgrpo.problems.table_task import TableTask
from fastgrpo.rewards.extraction import lenient_answer
from fastgrpo.rewards.format import format_reward
from fastgrpo.rewards.functions import Rating
from fastgrpo.rewards.reading import Extractor, read_answer, read_format
from fastgrpo.rollouts.metrics import is_right


@dataclass(frozen=True)
class TaskScorer:
    tasks: Mapping[str, Task]
    config: Config
    calls_rewards: bool = True  # false leaves the user's reward functions out, for when only the verdicts count

    def score(self, groups: Sequence[Group], trainer_state: Any = None) -> list[Group]:
        """Give every trajectory its score, with one call to each task's judge and reward functions."""
        scores = {}
        for name, task in self.tasks.items():
            own = [group for group in groups if group.problem.task == name]
            scores[name] = iter(self._task_scores(task, own, trainer_state))
        scored = []
        for group in groups:
            scored.append(group.with_values("score", [next(scores[group.problem.task]) for _ in group.trajectories]))
        return scored

    def _task_scores(self, task: Task, groups: Sequence[Group], trainer_state: Any) -> list[Score]:
        problems = [group.problem for group in groups for _ in group.trajectories]
        trajectories = trajectories_of(groups)
        texts = [trajectory.text for trajectory in trajectories]
        scores = _judge(task, problems, texts, [find_answer(text, task.extract, self.config) for text in texts])
        ratings = task.rewards.rate(groups, trainer_state) if self.calls_rewards else [Rating() for _ in texts]
        scores = [self._with_rewards(task, *row) for row in zip(trajectories, scores, ratings, strict=True)]
        task.rewards.require_values(scores, trainer_state)
        return scores

    def _with_rewards(self, task: Task, trajectory: Trajectory, score: Score, rating: Rating) -> Score:
        outcome = trajectory.outcome
        if outcome and outcome.success is not None:
            score = replace(score, correct=outcome.success)
        rewards = dict(score.rewards)
        weights = {"accuracy": task.config.accuracy_weight, "format": task.config.format_weight}
        if self.config.prompt.style == "none":
            score = replace(score, format=float(score.answer is not None))
        else:
            score = replace(score, format=read_format(trajectory.text, self.config.prompt.style))
            rewards["format"] = self._format_reward(trajectory, score)
        if outcome:
            rewards.update(outcome.rewards)
            weights.update(dict.fromkeys(outcome.rewards, 1.0))
        rewards.update(rating.values)
        weights.update(task.rewards.weights)
        score = replace(score, rewards=rewards, reward=_weighted_sum(rewards, weights), extra=rating.extra)
        # An environment's failure is not the model's, so the episode is compared with no other.
        return replace(score, reward=None, error=outcome.error) if outcome and outcome.error else score

    def _format_reward(self, trajectory: Trajectory, score: Score) -> float:
        if self.config.train.format_when_wrong:
            return score.format
        verdict = None if score.correct is None else is_right(score)
        # An episode that a limit ends has no last turn to earn anything with, so a guess would beat it.
        if trajectory.outcome and verdict is False:
            return 0.0
        return format_reward(trajectory.text, think=self.config.prompt.style == "think", is_right=verdict)


def find_answer(text: str, extract: Extractor | None, config: Config) -> str | None:
    def read(text: str) -> str | None:
        return extract(text) if extract else read_answer(text, config.prompt.style)

    # A stop text is no part of the answer, but it may be what closes it.
    stop = next((stop for stop in config.rollout.stop if text.endswith(stop)), None)
    answer = read(text.removesuffix(stop)) if stop else None
    return answer or read(text)


def _judge(task: Task, problems: Sequence[Problem], texts: Sequence[str], answers: Sequence[str | None]) -> list[Score]:
    """Return scores that hold the task's verdicts, and the accuracy reward."""
    verdicts = task.judge(problems, answers)
    if not verdicts:
        return [Score(answer) for answer in answers]
    scores = []
    for answer, verdict in zip(answers, verdicts, strict=True):
        rewards = {"accuracy": verdict.partial_credit if task.config.partial_credit else float(verdict.correct)}
        scores.append(Score(answer, verdict.correct, rewards=rewards, gym_score=verdict.gym_score, error=verdict.error))
    if task.config.tests_column:
        return scores
    # The lenient verdict: a text may state the right answer where the strict reading does not look.
    labels = task.named_answers if isinstance(task, TableTask) else []
    unjudged = []
    for problem, text, score in zip(problems, texts, scores, strict=True):
        stated = None if score.correct else lenient_answer(text, problem.answer, labels, problem.question)
        unjudged.append(None if stated == score.answer else stated)
    rejudged = _are_right(task, problems, unjudged)
    return [replace(score, lenient=score.correct or again) for score, again in zip(scores, rejudged, strict=True)]


def _are_right(task: Task, problems: Sequence[Problem], answers: Sequence[str | None]) -> list[bool]:
    """Judge the answers. One on which a user's `task.match` fails is wrong: their `task.extract` never gives it."""
    try:
        return [verdict.correct for verdict in task.judge(problems, answers) or ()]
    except RunError:
        if len(problems) == 1:
            return [False]
        return [_are_right(task, [problem], [answer])[0] for problem, answer in zip(problems, answers, strict=True)]


def _weighted_sum(rewards: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    """Add the rewards up, or return None if none applies. One that is only logged must not turn that into 0."""
    counted = {name: value for name, value in rewards.items() if weights[name]}
    terms = [weights[name] * value for name, value in counted.items() if value is not None]
    return None if counted and not terms else float(sum(terms))
