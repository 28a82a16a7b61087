"""The one place where completions are read, judged and rewarded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastgrpo.config.schema import PromptStyle
from fastgrpo.gym import Verdict
from fastgrpo.problems.task import Task
from fastgrpo.records import Attempt, Completion, Group, Prompt, Score, Tokens
from fastgrpo.rewards.extraction import lenient_answer
from fastgrpo.rewards.functions import Rating
from fastgrpo.rewards.reading import read_answer, read_format

_CLOSING = "</answer>"


@dataclass(frozen=True)
class Scorer:
    tasks: Mapping[str, Task]
    style: PromptStyle
    decode: Callable[[Tokens], str]

    def groups(
        self, prompts: Sequence[Prompt], completions: Sequence[Sequence[Completion]], trainer_state: Any = None
    ) -> list[Group]:
        attempts: list[list[Attempt]] = [[] for _ in prompts]
        for name, task in self.tasks.items():
            rows = [
                (number, completion)
                for number, prompt in enumerate(prompts)
                if prompt.problem.task == name
                for completion in completions[number]
            ]
            problems = [prompts[number].problem for number, _ in rows]
            texts = [self._text(prompts[number], completion) for number, completion in rows]
            answers = [read_answer(text, self.style) for text in texts]
            verdicts = task.judge(problems, answers)
            ratings = task.rewards.rate(problems, texts, [row[1].ids for row in rows], trainer_state)
            for at, (number, completion) in enumerate(rows):
                verdict = verdicts[at] if verdicts else None
                score = self._score(task, texts[at], answers[at], verdict, ratings[at])
                attempts[number].append(Attempt(completion, texts[at], score))
        return [Group(prompt, tuple(group)) for prompt, group in zip(prompts, attempts, strict=True)]

    def lenient(self, groups: Sequence[Group]) -> list[list[bool | None]]:
        """For groups of one task: whether each attempt states the right answer, with tags or without."""
        rows = [(group.prompt.problem, attempt) for group in groups for attempt in group.attempts]
        answers = [None if a.score.correct else lenient_answer(a.text, problem.answer) for problem, a in rows]
        verdicts = self.tasks[rows[0][0].task].judge([problem for problem, _ in rows], answers)
        right = iter(a.score.correct or (verdicts[at].correct if verdicts else None) for at, (_, a) in enumerate(rows))
        return [[next(right) for _ in group.attempts] for group in groups]

    def _text(self, prompt: Prompt, completion: Completion) -> str:
        text = prompt.opening + self.decode(completion.ids)
        if self.style == "none":
            return text
        # The token that closes the tag may carry more characters, which the model could not leave out.
        before, closing, _ = text.partition(_CLOSING)
        return before + closing

    def _score(self, task: Task, text: str, answer: str | None, verdict: Verdict | None, rating: Rating) -> Score:
        parts: dict[str, float | None] = {}
        if verdict:
            parts["accuracy"] = verdict.partial_credit if task.config.partial_credit else float(verdict.correct)
        tags = read_format(text, self.style)
        if self.style != "none":
            parts["format"] = tags
        parts |= rating.values
        weights = {"accuracy": task.config.accuracy_weight, "format": task.config.format_weight}
        reward = _weighted_sum(parts, weights | task.rewards.weights)
        if verdict is None:
            return Score(answer, None, tags, parts, reward, extra=rating.extra)
        return Score(answer, verdict.correct, tags, parts, reward, verdict.gym_score, verdict.error, rating.extra)


def _weighted_sum(parts: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    """None if no reward applies. One that is only logged must not turn that into 0."""
    counted = {name: value for name, value in parts.items() if weights[name]}
    terms = [weights[name] * value for name, value in counted.items() if value is not None]
    return None if counted and not terms else float(sum(terms))
