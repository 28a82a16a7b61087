"""Data whose answers are a few classes: which they are, how the model is told of them, and shots that cover them."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from fastgrpo.config import TaskConfig
from fastgrpo.config.schema import PromptConfig
from fastgrpo.core import UserError
from fastgrpo.problems.tables.labelled import MOST_LABELS, are_few
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.rewards.statements import is_name

log = logging.getLogger(__name__)

_MOST_NAMES = 100
_SAMPLE = 50  # rows
_SHOWN = 12
_ROWS_A_CLASS = 5  # on average, in a column that is not named for classes
_WORD = re.compile(r"[^\W\d_]")
_NO_CLASS = re.compile(r"[\\{\[=^$€£\n]|^[-+]?[\d.,/]+ ?\S{0,3}$|^[A-Za-z]$")  # maths, data, an amount, an option


class Labels:
    """The classes of some rows, in alphabetical order. There are none unless the rows are labelled."""

    def __init__(self, rows: Rows, config: TaskConfig) -> None:
        self._rows = rows
        spellings = _count_answers(rows, config)
        self._usual = {text.casefold(): text for text in sorted(spellings, key=lambda text: (spellings[text], text))}
        self.names = tuple(sorted(self._usual.values(), key=_in_order))
        if config.labels and rows.answer_cells and not self.names:
            raise UserError(
                f"task.labels needs one short answer in each row of {rows.table.origin}, "
                f"and from 2 to {MOST_LABELS} different ones, each in two rows on average."
            )

    def of(self, row: int) -> str | None:
        """Return the row's label, as most rows spell it."""
        return self._usual[self._rows.answers(row)[0].casefold()] if self.names else None

    def warn_of_others(self, test: Rows) -> None:
        """Warn of a test set's labels that the data lacks."""
        others = [row for row in test.questions if self.names and test.answers(row)[0].casefold() not in self._usual]
        if others:
            log.warning(
                f"{len(others)} test rows have a label that no row of the data has, so the model is not told of it. "
                f"The first is {test.answers(others[0])[0]!r:.60}, at {test.table.place(others[0])}."
            )

    def describe(self) -> str:
        """Say what was found, and where."""
        columns = {"texts": self._rows.text_column, "labels": self._rows.label_column}
        found = " and ".join(f"the {what} are in '{name}'" for what, name in columns.items() if name)
        more = f" and {len(self.names) - _SHOWN} more" if len(self.names) > _SHOWN else ""
        classes = f"There are {len(self.names)} classes: {', '.join(self.names[:_SHOWN])}{more}."
        return f"{found}. {classes}" if found else classes

    def in_turns(self, rows: Iterable[int]) -> list[int]:
        """Reorder the rows, so that each class has its first before any has its second, and so on."""
        seen: Counter[str | None] = Counter()
        turns = {}
        for row in rows:
            turns[row] = seen[self.of(row)]
            seen[self.of(row)] += 1
        return sorted(turns, key=turns.__getitem__)

    def listing(self, prompt: PromptConfig, rows: Sequence[int]) -> str:
        """Return the sentence that tells the model of the labels, or nothing if the prompts of these rows do."""
        if not self.names or prompt.system == "":
            return ""
        chats = [self._rows.problem(row).chat for row in rows[:_SAMPLE]]
        texts = ["\n".join([prompt.system or "", *(turn["content"] for turn in chat)]) for chat in chats]
        if 2 * sum(map(self._are_all_in, texts)) > len(texts):
            return ""
        separator = "\n" if any("," in name for name in self.names) else ", "
        return f"Answer with one of these labels:\n{separator.join(self.names)}"

    def _are_all_in(self, text: str) -> bool:
        return all(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE) for name in self.names)

    def found_in_prose(self) -> list[str]:
        """Return the answers that a reply can name among other words: all of the rows', or none."""
        if self.names:
            return list(self.names) if all(_WORD.search(name) and _stands_out(name) for name in self.names) else []
        names: dict[str, None] = {}
        for answer in chain.from_iterable(map(self._rows.answers, self._rows.questions)):
            names[answer] = None
            if len(names) > _MOST_NAMES or not (_stands_out(answer) and is_name(answer.removesuffix("?"))):
                return []
        return list(names) if 1 < len(names) <= len(self._rows.questions) / 2 else []


def _count_answers(rows: Rows, config: TaskConfig) -> Counter[str]:
    """Count the rows' answers if they are classes. The data may be sorted, so all rows count."""
    if not (config.may_have_labels and rows.answer_cells) or rows.shows_options:
        return Counter()
    takes_any = config.labels or rows.has_label_column
    spellings: Counter[str] = Counter()
    classes: Counter[str] = Counter()
    for answers in map(rows.answers, rows.questions):
        if len(answers) > 1 or len(classes) > MOST_LABELS:
            return Counter()
        if not (takes_any or answers[0] in spellings) and (
            _NO_CLASS.search(answers[0]) or not _WORD.search(answers[0])
        ):
            return Counter()
        spellings[answers[0]] += 1
        classes[answers[0].casefold()] += 1
    is_about_case = config.match == "exact" and len(spellings) > len(classes)
    # Open questions may share many answers too. A list of those would give the rarer ones away.
    are_open = classes.total() < _ROWS_A_CLASS * len(classes) or list(classes.values()).count(1) > classes.total() / 50
    return spellings if are_few(classes) and not is_about_case and (takes_any or not are_open) else Counter()


def _stands_out(answer: str) -> bool:
    return len(answer) > 1 and answer.lower() not in ("yes", "no")


def _in_order(name: str) -> tuple[int, str]:
    return len(name) if name.isdecimal() else 0, name.casefold()
