"""A table's rows as problems: transformed, and read for their prompts, answers and solutions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.core import UserError
from fastgrpo.core.records import Chat, Problem, with_reasoning
from fastgrpo.problems.conversations import Conversation, after_prompt, final_reply, read_messages, with_row_tools
from fastgrpo.problems.tables.answers import Answers, keeps_accuracy
from fastgrpo.problems.tables.files import PROMPT_COLUMNS
from fastgrpo.problems.tables.labelled import check_no_half_is_lost, find_label_column, names_labels
from fastgrpo.problems.tables.pictures import place_pictures, read_picture_columns
from fastgrpo.problems.tables.prompts import holds_conversations, read_prompts
from fastgrpo.problems.tables.quizzes import Quiz, read_quiz
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.table import Table, plain, unpacked
from fastgrpo.rewards.code import Tests


class Rows:
    """The usable rows of a table, by their number in it.

    Rows that are only judged need no solutions. A test set's are read `like` the training rows, and those of saved
    completions, with `needs_prompts` false, may lack their prompts too.
    """

    def __init__(
        self,
        table: Table,
        config: TaskConfig,
        *,
        like: "Rows | None" = None,
        needs_prompts: bool = True,
        needs_answers: bool = True,
        has_options: bool | None = None,
        text_column: str | None = None,
    ) -> None:
        self._config = config
        self._reader = reader = RowReader(table, config)
        beside = read_picture_columns(reader) if needs_prompts or config.rewards else {}
        self.table = table = reader.table
        # A header such as `Theme` must reach a function's `theme`.
        self._columns = {plain(name): cells for name, cells in table.columns.items()} | dict(table.columns)
        # An environment's reset may write the whole prompt.
        self._prompts = read_prompts(
            reader,
            needs_prompts and not config.environment_factory,
            needs_labels=needs_answers,
            text_column=like.text_column if like else text_column,
        )
        self.text_column: str | None = reader.text_column
        self.around_question = reader.around_question
        self._quiz: Quiz | None = read_quiz(
            reader, self._prompts, like._quiz if like else None, needs_answers=needs_answers, has_options=has_options
        )
        self.pictures = place_pictures(reader, self._prompts, beside) if needs_prompts else {}
        self.shows_options = self._quiz is not None
        self.answers_name_options = bool(self._quiz and self._quiz.reading)

        self._recordings: Sequence[Any] = ()
        is_for_training = needs_prompts and not like
        if config.solution_column and (is_for_training or table.cells(config.solution_column)):
            self._recordings = reader.cells(config.solution_column, "solution_column")
            self._solutions: Sequence[Any] = self._final_replies(self._recordings)
        else:
            even_muted = config.has_old_reader  # that reader knew no weights
            self._solutions = [final_reply(self.recording(row), even_muted=even_muted) for row in range(len(table))]

        self._tests = self._read_tests(config.tests_column) if config.tests_column else {}
        self.label_column: str | None = None  # that of the answers, if it was found by its few classes
        self.answer_cells = self._find_answers(like) if needs_answers else None  # None if nothing is right or wrong
        if needs_prompts and needs_answers and not config.has_old_reader:
            reader.find_damage()
        self._answers: Answers | None = None
        if self.answer_cells:
            self._answers = Answers(reader, self.answer_cells, self._quiz, like._answers if like else None)

        reader.check_faults()
        for row in reader.faults:
            self._prompts.pop(row, None)
        self.questions = _questions(self._prompts)  # each row's prompt as one text, which stands for it in records
        if config.environment_factory and len(set(self.questions.values())) < len(self.questions):
            self.questions = {row: self._with_columns(row, text) for row, text in self.questions.items()}

    @property
    def unseen_columns(self) -> list[str]:
        """The columns that no prompt, answer or solution comes from."""
        shown = ("tools", "functions") if self.problem(next(iter(self.questions))).tools else ()
        return [name for name in self.table.columns if name not in self._reader.used and plain(name) not in shown]

    @property
    def has_label_column(self) -> bool:
        """Whether the answers' column is one of classes, even if they are numbers or letters."""
        return bool(self.label_column) or names_labels(self._config.answer_column or "")

    def answers(self, row: int) -> tuple[str, ...]:
        return self._answers.texts(row) if self._answers else ()

    def solution(self, row: int) -> str | None:
        text = self._solutions[row]
        if not isinstance(text, str):
            return None
        recording = self.recording(row)
        if recording and not self._config.has_old_reader:  # its last turn may keep its reasoning apart
            text = with_reasoning(recording[-1] | {"content": text})["content"]
        return text.strip() or None

    def recording(self, row: int) -> Chat:
        """Return the turns that followed the row's prompt."""
        if self._recordings:
            return after_prompt(_messages_in(self._recordings[row]))
        return getattr(self._prompts.get(row), "recording", ())

    def problem(self, row: int) -> Problem:
        reference = self._answers.reference(row, self.questions[row]) if self._answers else None
        prompt = self._prompts[row]
        messages = prompt.chat if isinstance(prompt, Conversation) else ()
        if self._config.environment_factory and not messages:
            messages = ({"role": "user", "content": prompt},)
        problem = Problem(
            self._config.title,
            self.questions[row],
            reference.texts[0] if reference else None,
            reference=self._tests.get(row, reference),
            messages=messages,
            columns={name: cells[row] for name, cells in self._columns.items()},
            solution=self.solution(row),
            recording=self.recording(row),
            pictures=tuple(self.pictures.get(row, ())),
        )
        return problem if self._config.has_old_reader else with_row_tools(problem)

    def _with_columns(self, row: int, question: str) -> str:
        """Add the row's other columns to its question. An environment reads them, so they tell problems apart."""
        others = {name: cells[row] for name, cells in self.table.columns.items() if name not in self._reader.used}
        return f"{question}\n\n{json.dumps(others, ensure_ascii=False, default=str)}".strip()

    def _read_tests(self, name: str) -> dict[int, Tests]:
        cells = self._reader.cells(name, "tests_column")
        beside = {key: self.table.cells(key) for key in Tests.COLUMNS}

        def read(row: int) -> Tests:
            shown = getattr(self._prompts[row], "chat", self._prompts[row])
            others = {key: column[row] for key, column in beside.items() if column}
            return Tests.read(unpacked(cells[row]), shown=shown, **others)

        return self._reader.each(read, range(len(self.table)), "Reading tests", f", column '{name}'")

    def _find_answers(self, like: "Rows | None") -> Sequence[Any] | None:
        config, table = self._config, self.table
        if config.answer_column:
            answers = self._reader.cells(config.answer_column, "answer_column")
            has_names = config.labels and not self._quiz and config.answer_column in table.class_names
            return table.named(config.answer_column) if has_names else self._final_replies(answers)
        if config.tests_column or config.environment_factory:
            return None
        column = (self._quiz and self._quiz.answer_column) or table.find(["answer"])
        if not (column or any(self._solutions) or config.has_old_reader):
            column = self.label_column = self._find_labels(like)
        cells = table.columns[column] if column else self._solutions
        if config.rewards:
            counts = like.answer_cells if like else keeps_accuracy(config, column, cells, self.answers_name_options)
            if not counts:
                return None
        if column:
            cells = self._reader.cells(column, "answer_column")
            return table.named(column) if self.label_column else cells
        if any(self._solutions):
            return self._solutions
        self._reader.check_faults()  # a prompt that cannot be read may be what hides the answers
        remedy = "Set task.accuracy_weight=0" if config.rewards else "Give task.rewards"
        raise UserError(
            f"Nothing can judge the completions for {table.origin}. {remedy}, or set "
            f"task.answer_column to one of its columns: {', '.join(table.columns):.300}."
        )

    def _find_labels(self, like: "Rows | None") -> str | None:
        config, table, used = self._config, self.table, self._reader.used
        if like:
            return like.label_column and table.find([like.label_column])
        # Prompts that the user's rewards judge may well have a column of classes that is no answer.
        are_wanted = bool(self.text_column) if config.labels is None else config.labels
        if config.rewards and not are_wanted:
            return None
        column = find_label_column(table, used, has_questions=table.find(PROMPT_COLUMNS) in used)
        if column and used and not (config.prompt_column or config.prompt_template or config.transform):
            check_no_half_is_lost(table, used, column)
        return column

    def _final_replies(self, cells: Sequence[Any]) -> Sequence[Any]:
        """Return the final assistant turns of a column of conversations. Any other column stays as it is."""
        if not holds_conversations(cells):
            return cells
        return [final_reply(_messages_in(cell), even_muted=self._config.has_old_reader) for cell in cells]


def _messages_in(cell: Any) -> Chat:
    with suppress(ValueError):
        return read_messages(unpacked(cell))
    return ()


def _questions(prompts: dict[int, Any]) -> dict[int, str]:
    """Return each prompt as one text. The prompts are all text, or all conversations."""
    example = next(iter(prompts.values()))
    if isinstance(example, str):
        return prompts
    # A system message that every row shares does not tell their questions apart.
    first = example.chat[0]
    is_shared = first["role"] == "system" and all(prompt.chat[0] == first for prompt in prompts.values())
    start = 1 if is_shared else 0
    questions = {}
    for row, prompt in prompts.items():
        questions[row] = "\n\n".join(turn["content"] for turn in prompt.chat[start:])
    return questions
