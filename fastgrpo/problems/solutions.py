"""A task's worked solutions, as completions in the layout that is rewarded. Warm starts and hints use them."""

import logging
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fastgrpo.config import Config
from fastgrpo.core import RunError, UserError
from fastgrpo.core.pictures import opened
from fastgrpo.core.records import Chat, Message, Problem, Turn, split_reasoning, with_reasoning
from fastgrpo.gym import Item
from fastgrpo.problems.conversations import after_prompt, is_conversation, read_messages, with_row_tools
from fastgrpo.problems.episodes.episode import Episode, posed
from fastgrpo.problems.table_task import TableTask
from fastgrpo.problems.task import Task
from fastgrpo.problems.turn_weights import is_muted
from fastgrpo.problems.writers import WRITERS, Columns
from fastgrpo.rewards.extraction import extract_answer
from fastgrpo.rewards.loading import blaming, load_function
from fastgrpo.rewards.reading import example_completion, read_answer, read_format

log = logging.getLogger(__name__)

_TAGS = re.compile(r"</?think>|<answer>.*", re.DOTALL)


class Solutions:
    """A task's solutions: from `task.solution_writer`, or else from the data, or else from a built-in writer."""

    def __init__(self, task: Task, config: Config) -> None:
        self._task = task
        self._max_turns = config.rollout.max_turns
        self._style = config.prompt.style
        self._is_bare = self._style == "none" and not task.extract  # the whole completion is read as the answer
        self._writer: Callable[[Columns], Any] | None = None
        if task.config.solution_writer:
            self._writer = load_function(task.config.solution_writer, "solution_writer")
        elif not (task.config.data or task.config.is_seeded):
            self._writer = WRITERS.get(task.config.name)
        are_worked = self._writer is not None or (isinstance(task, TableTask) and task.has_solutions)
        self.are_labels = not are_worked and isinstance(task, TableTask) and bool(task.labels.names)
        self.exist = are_worked or self.are_labels
        self.are_episodes = task.environment is not None
        self.come_from_data = self._writer is None
        source = config.warm_start.source
        prefers_teacher = not are_worked if config.teacher.model else not self.exist
        self.come_from_teacher = source == "teacher" or (source == "auto" and prefers_teacher)  # in a warm start
        # In free text the user's rewards set the layout, and any right answer is read out of prose.
        self.are_free_text = self._is_bare and (task.reads_prose or not task.has_verdicts)

    @property
    def have_room_for_working(self) -> bool:
        """Whether the layout has room for more than the answer."""
        if self._is_bare:
            return self._task.example().answer is None
        return self._style != "answer"

    def write(self, problems: Sequence[Problem]) -> list[str | None]:
        """Return each problem's solution, or None where it has none or the task's scorer finds it wrong."""
        return self.verified(problems, [self._solution(problem) for problem in problems])

    def record(self, problem: Problem, seed: int) -> Problem | None:
        """Return the problem as an episode poses it, with a `recording` that solves it. None if none is right."""
        environment = self._task.environment
        assert environment
        if environment.is_game:
            return self._play(problem) if self._writer else None
        if problem.seed is None:  # the environment's reset may add to the prompt
            problem = posed(environment, problem, seed)
        solution = self._call_writer(problem) if self._writer else problem.recording or self._solution(problem)
        if not solution:
            return None
        if isinstance(solution, str):
            solution = ({"role": "assistant", "content": solution},)
        *earlier, last = solution
        ends_in_answer = last["role"] == "assistant" and not last.get("tool_calls")
        if not ends_in_answer and self._task.has_verdicts:
            return None
        if ends_in_answer and not is_muted(last):  # a muted turn is not taught, so it need not be right
            last = self._lay_out_reply(problem, last)
            if not self._is_right(problem, last["content"]):
                return None
        return with_row_tools(replace(problem, recording=(*earlier, last)))

    def _play(self, problem: Problem) -> Problem | None:
        """Record a game in which the writer makes every move. Return None if it loses."""
        assert self._writer and self._task.environment and problem.seed is not None
        episode = Episode(self._task.environment, problem, problem.seed)
        messages: list[Message] = []
        episode.reset()
        while not episode.ending:
            with blaming("task.solution_writer"):
                move = self._writer({"seed": problem.seed, "messages": [*problem.chat, *messages]})
            if not isinstance(move, str | int | float):
                raise RunError(f"task.solution_writer returned {move!r:.60}. In a game, return the next move as text.")
            text = example_completion(str(move), self._style, None)
            turn = Turn({"role": "assistant", "content": text}, text, str(move))
            is_last = len(messages) == 2 * (self._max_turns - 1)  # each turn adds a move and a reply
            messages += [turn.message, *episode.step(turn, is_last=is_last)]
        return replace(problem, recording=tuple(messages)) if episode.finish().success and messages else None

    def verified(self, problems: Sequence[Problem], texts: Sequence[str | None]) -> list[str | None]:
        """Return the texts, with None in place of each that the task's scorer finds wrong."""
        verdicts = self._task.judge(problems, [text and self._answer(text) for text in texts])
        if verdicts is None:
            return list(texts)
        return [text if verdict.correct else None for text, verdict in zip(texts, verdicts, strict=True)]

    def _is_right(self, problem: Problem, text: str) -> bool:
        return self.verified([problem], [text]) == [text]

    def laid_out(self, problem: Problem, text: str, answer: str | None = None) -> str:
        """Return `text` as it is, if it has the layout. Otherwise it becomes the working, and the answer follows it."""
        if answer is None and self.are_free_text and self._is_right(problem, text):
            return text
        if answer is None and not self._is_bare and self._answer(text) and read_format(text, self._style) == 1:
            return text
        stated = self._task.extract(text) if self._task.extract else None
        answer = answer or stated or extract_answer(text) or problem.answer
        if answer is None:
            return text
        if stated == answer and self._task.config.extract == "last_number" and self._style == "none":
            return text  # the working ends in its answer, and every further token costs time
        reasoning, reply = split_reasoning({"content": text})
        working = _TAGS.sub("", reasoning if reasoning and reply == answer else text).strip()
        if self._is_bare and not self.are_free_text:  # any working would be read as a part of the answer
            working = ""
        return example_completion(answer, self._style, self._task.config.extract, working)

    def before_answer(self, solution: str) -> str:
        """Return the longest start of the solution in which its final answer cannot yet be read."""
        answer = self._answer(solution) or solution
        position = solution.rsplit("</answer>", 1)[0].rfind(answer)  # not in the closing tag's own letters
        start = solution[: max(0, position)]
        return self.before_answer(start) if start and self._answer(start) == answer else start

    def _solution(self, problem: Problem) -> str | None:
        if self._writer:
            written = self._call_writer(problem)
            if isinstance(written, tuple):
                raise RunError("task.solution_writer returned messages, which need a task with tools.")
            return written
        if problem.solution and problem.recording:
            return with_reasoning(self._lay_out_reply(problem, problem.recording[-1]))["content"]
        return problem.solution and self.laid_out(problem, problem.solution)

    def _lay_out_reply(self, problem: Problem, reply: Message) -> Message:
        """Lay out a reply. Its reasoning becomes the working if the style has a place for that, or else stays apart."""
        if self._style == "think":
            reply = with_reasoning(reply)
        elif self.are_episodes and "</think>" in reply["content"]:
            # An episode's turn is not prefilled with <answer>, so reasoning can come first, as it does before a call.
            reasoning, text = split_reasoning({"content": reply["content"]})
            thought = f"<think>{reasoning}</think>\n" if reasoning else ""
            return reply | {"content": thought + self.laid_out(problem, text)}
        return reply | {"content": self.laid_out(problem, reply["content"].strip())}

    def _call_writer(self, problem: Problem) -> str | Chat | None:
        assert self._writer
        row = {name: opened(cell) for name, cell in problem.columns.items()}
        if self.are_episodes:
            row.setdefault("messages", list(problem.chat))
        if isinstance(problem.reference, Item):
            row["metadata"] = pickle.loads(problem.reference.entry)["metadata"]
        with blaming("task.solution_writer"):
            written = self._writer(row)
        match written:
            case None | "":
                return None
            case str():
                return self.laid_out(problem, written.strip())
            case (str(working), str() | int() | float() as answer):
                return self.laid_out(problem, working, str(answer))
            case list() if is_conversation(written):
                return after_prompt(read_messages(written))
        raise RunError(
            f"task.solution_writer returned {written!r:.60}. Return the working as text, "
            "a pair of the working and its answer, a list of messages, or None."
        )

    def _answer(self, text: str) -> str | None:
        return self._task.extract(text) if self._task.extract else read_answer(text, self._style)


def open_solutions(tasks: Mapping[str, Task], config: Config) -> dict[str, Solutions]:
    """Return each task's solutions, if the run uses any. A warm start or hints that would have none are refused."""
    if config.warm_start.episodes or not (config.warm_start.steps or config.rollout.hints):
        return {}
    found = {}
    for name, task in tasks.items():
        solutions = found[name] = Solutions(task, config)
        keys = "task.solution_column or task.solution_writer" if task.config.data else "task.solution_writer"
        can_be_checked = task.has_verdicts or task.config.environment is not None
        asks_teacher = solutions.come_from_teacher and config.teacher.model
        if config.warm_start.steps and not (solutions.exist or asks_teacher):
            raise UserError(f"{name} has no worked solutions for a warm start. Set {keys}, or teacher.model.")
        if config.warm_start.steps and asks_teacher and not can_be_checked:
            raise UserError(f"{name} has no right answers to check the teacher's examples by. Set {keys}.")
        if config.rollout.hints and (solutions.are_labels or not (solutions.exist and can_be_checked)):
            raise UserError(f"rollout.hints needs right answers and worked solutions for {name}. Set {keys}.")
        if not (solutions.have_room_for_working or task.environment):
            cause = f"prompt.style={config.prompt.style} leaves room for the answer alone"
            if config.rollout.hints:
                raise UserError(f"rollout.hints: {cause}. Set prompt.style=think.")
            if not (solutions.are_free_text or (isinstance(task, TableTask) and task.labels.names)):
                log.warning("%s: %s, so the warm start shows no working. prompt.style=think would.", name, cause)
    return found
