"""A task made of the user's own rows."""

import hashlib
import logging
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from fastgrpo import sandbox
from fastgrpo.config import TaskConfig
from fastgrpo.config.schema import PromptConfig
from fastgrpo.config.task import MATCHES
from fastgrpo.core import UserError, derive_seed
from fastgrpo.core.console import progress
from fastgrpo.core.records import Problem
from fastgrpo.gym import Gym, Verdict
from fastgrpo.problems.labels import Labels
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.problems.task import HeldOut, Task
from fastgrpo.rewards.code import extract_code, run_tests
from fastgrpo.rewards.extraction import lenient_answer
from fastgrpo.rewards.matching import Matcher
from fastgrpo.rewards.reading import example_completion, read_answer

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 1000


class TableTask(Task):
    """Splits `rows` for training, validation and the final figure. If there are `test` rows, they give the last."""

    def __init__(
        self, config: TaskConfig, gym: Gym, run_seed: int, rows: Rows, test: Rows | None, prompt: PromptConfig
    ) -> None:
        super().__init__(config, run_seed)
        self.rows = rows
        self._matcher = Matcher(config.match, gym)
        if config.tests_column:
            sandbox.check()
            self.extract = self.extract or extract_code
        # Its rewards see the text without our tags, so nothing has told the model where to put its answer.
        is_free_form = prompt.style == "none" and config.rewards and not (config.answer_column or config.extract)
        self.reads_prose = bool(is_free_form) and config.match in MATCHES
        self._data = _DistinctPrompts(rows, config.seed)
        self._test = _DistinctPrompts(test, config.seed) if test else None
        final, validation, training = _split(self._without_test_prompts(), config.held_out, has_test_set=bool(test))
        self._held: dict[HeldOut, tuple[Rows, list[int]]] = {
            "eval": (self._test.rows, self._test.order) if self._test else (rows, final),
            "validation": (rows, validation),
        }
        self.labels = Labels(rows, config)
        if test:
            self.labels.warn_of_others(test)
        self._listing = self.labels.listing(prompt, self._data.order)
        shown = self._rows_to_show(training, prompt.shots)
        self.shots = tuple(self._shot(row, prompt.style) for row in shown)
        self._training = self._data.with_copies(row for row in training if row not in shown)[: config.size]
        self.epoch_size: int = len(self._training)
        self._taken = 0
        self._orders: dict[int, list[int]] = {}  # of the latest epoch alone

    @property
    def has_solutions(self) -> bool:
        """Whether the data has worked solutions, beyond its labels."""
        return any(self.rows.solution(row) or self.rows.recording(row) for row in self._training)

    @cached_property
    def named_answers(self) -> list[str]:
        return self.labels.found_in_prose()

    def describe(self) -> str:
        """Say how the rows are divided."""
        final, validation = (len(self._held[split][1]) for split in ("eval", "validation"))
        text = f"{len(self._training):,} rows for training, {validation:,} prompts for validation"
        text += f" and {final:,} for the final figure."
        repeats = len(self.rows.questions) - len(self._data.order)
        return f"{text} Rows that repeat another's prompt: {repeats:,}." if repeats else text

    def training_sample(self, size: int) -> list[Problem]:
        """Return up to `size` training problems, chosen at random. The stream of problems does not move."""
        return [self.problem(self.rows, row) for row in self._training[:size]]

    def first_with_picture(self) -> Problem | None:
        row = next((row for row in self._training if row in self.rows.pictures), None)
        return None if row is None else self.problem(self.rows, row)

    def next_problem(self) -> Problem:
        if not self._training:
            remedy = "Give task.data other prompts than the test set's" if self._test else "Lower task.held_out"
            raise UserError(f"Every prompt of {self.name} is held out. {remedy}.")
        epoch, place = divmod(self._taken, len(self._training))
        if epoch not in self._orders:
            shuffler = random.Random(derive_seed(self.config.seed, self.run_seed, epoch))
            self._orders = {epoch: shuffler.sample(self._training, len(self._training))}
        self._taken += 1
        return self.problem(self.rows, self._orders[epoch][place])

    def example(self) -> Problem:
        return self.problem(self.rows, next(iter(self.rows.questions)))

    def held_out(self, split: HeldOut, size: int) -> list[Problem]:
        source, rows = self._held[split]
        if split == "eval" and size and not rows:
            remedy = "Raise task.held_out" if self.config.held_out == 0 else "Add different prompts"
            raise UserError(f"{self.name} has no held-out prompt. {remedy}, or set eval.size=0.")
        if split == "eval" and self._test:
            log.info("Taking %d of the %d test prompts of %s.", min(size, len(rows)), len(rows), self.name)
        elif split == "eval" and len(rows) < size:
            log.info("Evaluating on the %d held-out prompts of %s; see task.held_out.", len(rows), self.name)
        return [self.problem(source, row) for row in rows[:size]]

    def holds_out(self, problem: Problem) -> bool:
        return not self._held_texts.isdisjoint(_texts_of(problem))

    @cached_property
    def _held_texts(self) -> set[str]:
        problems = [source.problem(row) for source, rows in self._held.values() for row in rows]
        return set(chain.from_iterable(map(_texts_of, problems)))

    def judge(self, problems: Sequence[Problem], answers: Sequence[str | None]) -> list[Verdict] | None:
        references = [problem.reference for problem in problems]
        if self.config.tests_column:
            return [Verdict(passed) for passed in run_tests(answers, references, sandbox.Limits())]
        if not self.rows.answer_cells:
            return None
        verdicts = self._matcher.judge(references, answers)
        if not self.reads_prose:
            return verdicts
        # A text that is wrong as a whole gets a second chance, with the answer that it states.
        stated = []
        for problem, text, verdict in zip(problems, answers, verdicts, strict=True):
            stated.append(lenient_answer(text, problem.answer) if text and not verdict.correct else None)
        again = self._matcher.judge(references, stated)
        return [second if second.correct else first for first, second in zip(verdicts, again, strict=True)]

    def digest(self) -> str:
        """Hash every column of the rows in use, test rows included. The rows' order in the data does not count."""
        sources = [self._data, self._test] if self._test else [self._data]
        digest = ""
        for source in sources:
            rows = source.with_copies(source.order)
            digest += source.rows.table.digest(rows)[:16]
            pictures = [picture.digest for row in rows for picture in source.rows.pictures.get(row, ())]
            if pictures:  # a conversation's cell holds only their paths
                digest += hashlib.sha256("".join(pictures).encode()).hexdigest()[:16]
        return digest

    def state(self) -> dict[str, Any]:
        return {"taken": self._taken, "checksum": self._checksum}

    def restore(self, state: dict[str, Any]) -> None:
        if state["checksum"] != self._checksum:
            raise UserError(
                f"The prompts of {self.name} have changed since the checkpoint, and so has what is held out. "
                "Restore the data, or choose another --output."
            )
        self._taken = state["taken"]

    @cached_property
    def _checksum(self) -> int:
        return derive_seed(*[self.rows.questions[row] for row in self._training])

    def _without_test_prompts(self) -> list[int]:
        """Return the data's distinct prompts, less those that the test set has too."""
        tested = self._test.firsts if self._test else {}
        overlap = {self._data.firsts[key] for key in tested if key in self._data.firsts}
        if overlap:
            log.warning(
                f"{len(overlap)} of the {len(tested)} test prompts of {self.name} are in task.data too, so their "
                f"{len(self._data.with_copies(overlap))} rows there are left out of training. The first is at "
                f"{self.rows.table.place(min(overlap))}. Check task.eval_data and task.eval_split."
            )
        return [row for row in self._data.order if row not in overlap]

    def _rows_to_show(self, training: Sequence[int], shots: int) -> list[int]:
        solved: Iterable[int] = filter(self._solution, training)
        if shots and self.labels.names:
            solved = self.labels.in_turns(solved)
        shown = list(islice(solved, shots))
        if 0 < len(shown) < shots:
            raise UserError(f"prompt.shots: {self.name} has only {len(shown)} training prompts with a solution.")
        return shown

    def _shot(self, row: int, style: str) -> Problem:
        """Return the row's problem with its solution in the layout that is rewarded."""
        problem = replace(self._judged_as_label(self.rows.problem(row)), solution=self._solution(row))
        solution = problem.solution or ""
        found = self.extract(solution) if self.extract else read_answer(solution, style)
        verdicts = self.judge([problem], [found])
        if problem.answer is None or (verdicts and verdicts[0].correct):
            return problem
        solution = solution.replace("<think>", "").replace("</think>", "")  # the layout has tags of its own
        working = solution if style != "none" or self.extract else ""  # or else the whole text is the answer
        return replace(problem, solution=example_completion(problem.answer, style, self.config.extract, working))

    def problem(self, source: Rows, row: int) -> Problem:
        """Return a row of the task's own, or of rows that were read like them, as the task poses and judges it."""
        problem = replace(self._judged_as_label(source.problem(row)), shots=self.shots, listing=self._listing)
        return self.with_tools(replace(problem, solution=self._solution(row)) if source is self.rows else problem)

    def _judged_as_label(self, problem: Problem) -> Problem:
        if not self.labels.names:
            return problem
        reference = replace(problem.reference, caseless=True)  # `exact` still tells capitals apart
        return replace(problem, labels=self.labels.names, reference=reference)

    def _solution(self, row: int) -> str | None:
        """Return the row's worked solution. A label needs no working, and is its own."""
        return self.rows.solution(row) or (None if self.rows.recording(row) else self.labels.of(row))


class _DistinctPrompts:
    """The different prompts among some rows. Each is known by the first row that has it."""

    def __init__(self, rows: Rows, seed: int) -> None:
        self.rows = rows
        self.firsts: dict[str, int] = {}  # the first row of each normalised prompt
        self._copies: dict[int, list[int]] = defaultdict(list)
        for row, question in progress(rows.questions.items(), "Comparing prompts", len(rows.questions)):
            first = self.firsts.setdefault(_normalise(question), row)
            if first != row:
                self._copies[first].append(row)
        self.order = _shuffled(self.firsts, seed)  # the first rows, in an order that the prompts and the seed decide

    def with_copies(self, firsts: Iterable[int]) -> list[int]:
        """Return the rows, each followed by those that repeat its prompt."""
        if not self._copies:  # the usual case, and far quicker
            return list(firsts)
        return [row for first in firsts for row in (first, *self._copies.get(first, ()))]


def _normalise(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).casefold().split())


def _texts_of(problem: Problem) -> tuple[str, str]:
    """Return the normalised question and chat. A problem from elsewhere may match by either."""
    return _normalise(problem.question), _normalise("".join(message["content"] for message in problem.chat))


def _shuffled(firsts: dict[str, int], seed: int) -> list[int]:
    """Sort the rows by `(derive_seed(seed, key), key)`. numpy does most of it, for the sake of large data."""
    keys = list(firsts)
    ranks = np.array([derive_seed(seed, key) for key in progress(keys, "Splitting the prompts", len(keys))])
    order = ranks.argsort()
    equal_to_next = np.flatnonzero(np.diff(ranks[order]) == 0)
    tied = np.union1d(equal_to_next, equal_to_next + 1)
    order[tied] = sorted(order[tied], key=lambda at: (ranks[at], keys[at]))
    return np.array(list(firsts.values()))[order].tolist()


def _split(prompts: list[int], held_out: int | None, *, has_test_set: bool) -> tuple[list[int], ...]:
    """Divide the prompts into those for the final figure, for validation and for training."""
    if held_out is None:
        fifth = max(len(prompts) // 5, 1)
        held_out = min(fifth, _MOST_HELD_OUT) if len(prompts) > 1 else 0  # an only prompt is for training
    final = 0 if has_test_set else held_out
    rest = prompts[final:]
    validation = min(held_out, len(rest)) // 2
    return prompts[:final], rest[:validation], rest[validation:]
