"""A task made of the user's own rows."""

import logging
import random
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.errors import UserError
from fastgrpo.gym import Verdict
from fastgrpo.problems.tables import PROMPT_COLUMNS, Table, read_table
from fastgrpo.problems.tables.answers import read_answers
from fastgrpo.problems.tables.questions import read_questions
from fastgrpo.problems.tables.table import plain
from fastgrpo.problems.task import HeldOut, Task
from fastgrpo.records import Problem
from fastgrpo.seeds import derive_seed

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 1000


class TableTask(Task):
    def __init__(self, config: TaskConfig, run_seed: int) -> None:
        table = read_table(config)
        self._questions, self._chats = read_questions(table, _prompt_column(table, config))
        answer_column = _answer_column(table, config)
        self._answers = read_answers(table, answer_column, config) if answer_column else None
        # A header such as `Theme` must reach a function's `theme`.
        self._columns = {**{plain(name): cells for name, cells in table.columns.items()}, **table.columns}
        self._held, self._training = _split(self._questions, config)
        self._checksum = derive_seed(*(self._questions[row] for row in self._training))
        self._run_seed = run_seed
        self._taken = 0
        self._order: dict[int, list[int]] = {}
        super().__init__(config)

    @property
    def epoch_size(self) -> int:
        return len(self._training)

    def next_problem(self) -> Problem:
        if not self._training:
            raise UserError(f"Every prompt of {self.name} is held out. Lower task.held_out.")
        epoch, place = divmod(self._taken, len(self._training))
        if epoch not in self._order:
            shuffler = random.Random(derive_seed(self.config.seed, self._run_seed, epoch))
            self._order = {epoch: shuffler.sample(self._training, len(self._training))}
        self._taken += 1
        return self._problem(self._order[epoch][place])

    def example(self) -> Problem:
        return self._problem(0)

    def held_out(self, split: HeldOut, size: int) -> list[Problem]:
        rows = self._held[split]
        if split == "eval" and size and not rows:
            remedy = "Raise task.held_out" if self.config.held_out == 0 else "Add different prompts"
            raise UserError(f"{self.name} has no held-out prompt. {remedy}, or set eval.size=0.")
        if split == "eval" and len(rows) < size:
            log.info("Evaluating on the %d held-out prompts of %s; see task.held_out.", len(rows), self.name)
        return [self._problem(row) for row in rows[:size]]

    def judge(self, problems: Sequence[Problem], answers: Sequence[str | None]) -> list[Verdict] | None:
        if self._answers is None:
            return None
        return [
            Verdict(answer is not None and problem.evidence.accepts(answer))
            for problem, answer in zip(problems, answers, strict=True)
        ]

    def state(self) -> dict[str, Any]:
        return {"taken": self._taken, "checksum": self._checksum}

    def restore(self, state: dict[str, Any]) -> None:
        if state["checksum"] != self._checksum:
            raise UserError(
                f"The prompts of {self.name} have changed since the checkpoint, and so has what is held out. "
                "Restore the data, or choose another --output."
            )
        self._taken = state["taken"]

    def _problem(self, row: int) -> Problem:
        answer = self._answers[row] if self._answers else None
        return Problem(
            self.name,
            self._questions[row],
            answer.text if answer else None,
            evidence=answer,
            messages=self._chats[row],
            columns={name: cells[row] for name, cells in self._columns.items()},
        )


def _prompt_column(table: Table, config: TaskConfig) -> str:
    if config.prompt_column:
        return table.require(config.prompt_column, "prompt_column")
    if column := table.find(PROMPT_COLUMNS if len(table.columns) > 1 else table.columns):
        return column
    raise UserError(f"Set task.prompt_column to a column of {table.origin}: {', '.join(table.columns):.300}.")


def _answer_column(table: Table, config: TaskConfig) -> str | None:
    if config.answer_column:
        return table.require(config.answer_column, "answer_column")
    if config.rewards:
        return None
    if column := table.find(["answer"]):
        return column
    raise UserError(
        f"Nothing can judge the completions for {table.origin}. Give task.rewards, or set "
        f"task.answer_column to one of its columns: {', '.join(table.columns):.300}."
    )


def _split(questions: Sequence[str], config: TaskConfig) -> tuple[dict[HeldOut, list[int]], list[int]]:
    """The held-out rows and the training rows. Neither the rows' order nor eval.size has a say."""
    copies = defaultdict(list)
    for row, question in enumerate(questions):
        copies["".join(unicodedata.normalize("NFC", question).casefold().split())].append(row)
    distinct = [copies[key] for key in sorted(copies, key=lambda key: (derive_seed(config.seed, key), key))]
    count = config.held_out
    if count is None:
        count = min(max(len(distinct) // 5, 1), len(distinct) - 1, _MOST_HELD_OUT)
    end = count + min(count, max(len(distinct) - count, 0)) // 2
    firsts = [rows[0] for rows in distinct[:end]]
    training = [row for rows in distinct[end:] for row in rows]
    return {"eval": firsts[:count], "validation": firsts[count:]}, training[: config.size]
