"""A column of right answers, as the references that completions are matched with."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.config.objects import plain_name
from fastgrpo.core import UserError
from fastgrpo.problems.tables.cells import first_answers, has_decimal_commas, is_plain, read_answers, reads_data
from fastgrpo.problems.tables.quizzes import Quiz, by_label, by_text, several_labels
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.table import Table, unpacked
from fastgrpo.rewards.matching import KeyPath, Reference, without_padding

log = logging.getLogger(__name__)

_LONGEST_ANSWER = 12  # the most words in an answer that is matched although no key names its column
_LONGEST_REPLY = 3  # the same for a solution, which may as well be an example of good writing
_SAMPLE = 1000  # rows
_FEW = 2  # rows, which say nothing about their column
_ABOUT_CASE = re.compile(
    r"(?:upper|lower|title|sentence|camel|pascal|letter|proper|swap).?case|case.sensitive|capitali[sz]|capital letter"
    r"|\bcapitals\b|\bcaps\b",
    re.IGNORECASE,
)


class Answers:
    def __init__(self, reader: RowReader, cells: Sequence[Any], quiz: Quiz | None, like: "Answers | None") -> None:
        """Check the cells, and give a fault to each row whose cell cannot be used. A test set's are `like` others."""
        config, table = reader.config, reader.table
        self._cells = cells
        self._config = config
        self._as_typed = config.model_copy(update={"match": "auto"})
        self._options = quiz.options if quiz else {}
        self.reading = quiz.reading if quiz else None  # how the answers name their rows' options, if they do
        may_be_padded = table.is_typed and reads_data(config) and not config.has_old_reader
        self._padding = _padding_of(cells) if may_be_padded else frozenset()
        if config.match == "auto" and not (self.reading or config.has_old_reader):
            _refuse_lists_of_numbers(cells, table)
        any_can_fail = self.reading or config.answer_pattern or config.match in ("numeric", "choice", "json")
        rows = [row for row, cell in enumerate(cells) if any_can_fail or not is_plain(cell)]
        where = ", for the accuracy reward" if config.rewards and not config.answer_column else ""
        checked = reader.each(self.texts, rows, "Reading answers", where)
        has_numbers = config.match in ("auto", "numeric") and not self.reading
        expected = bool(like and like._decimal_comma)
        self._decimal_comma: bool = has_numbers and has_decimal_commas(checked, table, expected=expected)

    def texts(self, row: int) -> tuple[str, ...]:
        """Return the answers that the row accepts. Raises ValueError for a cell that cannot be used."""
        letters = self._letters(row)
        if len(letters) == 1 and self.reading is by_text:
            return (self._options[row].texts[letters[0]],)
        if letters:
            return (", ".join(letters),)
        cell = without_padding(self._cells[row], self._padding) if self._padding else self._cells[row]
        return read_answers(cell, self._config)

    def reference(self, row: int, question: str) -> Reference:
        texts, letters = self.texts(row), self._letters(row)
        return Reference(
            texts,
            self._decimal_comma,
            caseless=isinstance(self._cells[row], bool),
            forgives_spelling=not (self._config.has_old_reader or _tests_letter_case(question, texts[0])),
            options=self._options[row].texts if letters else None,
            letters=letters,
            padding=self._padding,
        )

    def _letters(self, row: int) -> tuple[str, ...]:
        options = self._options.get(row)
        if not (self.reading and options):
            return ()
        letters: list[str] = []
        for text in read_answers(self._cells[row], self._as_typed):
            letter = self.reading(options, text) or by_label(options, text) or by_text(options, text)
            named = (letter,) if letter else several_labels(options, text)
            if not named:
                raise ValueError(f"the answer {text!r:.60} names none of the row's {len(options.texts)} options")
            letters += named
        return tuple(sorted(set(letters)))


def keeps_accuracy(config: TaskConfig, column: str | None, cells: Sequence[Any], is_quiz: bool) -> bool:
    """Return whether answers that no key names count beside the task's rewards. With no column, they are solutions."""
    names = {reward.name or plain_name(reward.function).rpartition(":")[2] for reward in config.rewards}
    has_its_own = not names.isdisjoint(["accuracy", "accuracy_reward"])
    if config.has_old_reader or has_its_own or config.accuracy_weight == 0 or not (column or any(cells)):
        return False
    has_matching_keys = config.answer_pattern or config.match != "auto"
    if is_quiz or has_matching_keys or _are_short(cells, config, _LONGEST_ANSWER if column else _LONGEST_REPLY):
        log.info("Right answers earn the accuracy reward, beside task.rewards. task.accuracy_weight=0 ends that.")
        return True
    if column:
        log.info("The column '%s' holds no short answers, so only task.rewards judge by it.", column)
    return False


def _are_short(cells: Sequence[Any], config: TaskConfig, most_words: int) -> bool:
    """Return whether most cells hold short answers, and not essays or data that only a reward can read."""
    rows = range(0, len(cells), len(cells) // _SAMPLE + 1)
    answers = first_answers(cells, [row for row in rows if not _is_data(unpacked(cells[row]))], config)
    return 2 * sum(len(text.split()) <= most_words for text in answers.values()) > len(rows)


def _is_data(cell: Any) -> bool:
    # A list of texts is no data: it gives the ways to say an answer.
    return isinstance(cell, Mapping) or (isinstance(cell, list) and not all(isinstance(each, str) for each in cell))


def _refuse_lists_of_numbers(cells: Sequence[Any], table: Table) -> None:
    """Refuse answers that are mostly lists of numbers. A list accepts any item, but the whole is as likely meant."""
    rows = [row for row, cell in enumerate(cells) if _holds_several_numbers(cell)]
    if len(rows) > max(len(cells) / 2, _FEW):
        raise UserError(
            f"{table.place(rows[0])}: the answer {cells[rows[0]]!r:.60} could be one list, or several numbers that are "
            "each right. Set task.match=json for the list, or task.match=numeric for any of them."
        )


def _holds_several_numbers(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and all(type(each) in (int, float) for each in cell) and len(set(cell)) > 1


def _padding_of(cells: Sequence[Any]) -> frozenset[KeyPath]:
    """Return the keys whose nulls may be Arrow's, which gives each object the keys of all the others."""
    keys: dict[KeyPath, set[frozenset[str]]] = defaultdict(set)
    nulls: set[KeyPath] = set()
    filled: set[KeyPath] = set()
    for path, record in _objects(cells):
        keys[path].add(frozenset(record))
        for key, value in record.items():
            kind = nulls if value is None else filled
            kind.add((*path, key))
    # Arrow leaves the objects at each path with equal keys. If they differ, the nulls are the user's.
    is_even = all(len(found) == 1 for found in keys.values())
    return frozenset(nulls & filled if is_even else ())


def _objects(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Mapping[str, Any]]]:
    if isinstance(value, Mapping):
        yield path, value
        for key, each in value.items():
            yield from _objects(each, (*path, key))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _objects(each, path)


def _tests_letter_case(question: str, answer: str) -> bool:
    """Return whether the question speaks of case, or ends in its answer in another case, so that a copy would pass."""
    if answer.casefold() in ("yes", "no", "true", "false"):
        return False
    if _ABOUT_CASE.search(question):
        return True
    ending = question.rstrip(" \n.?!\"'`")
    is_echo = ending.casefold().endswith(answer.casefold()) and not ending.endswith(answer)
    return is_echo and not ending[: -len(answer)].endswith((" or ", "/"))
