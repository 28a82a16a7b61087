"""Multiple-choice questions: which rows have options, and how their answers name the right one."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastgrpo.core import UserError
from fastgrpo.problems.conversations import Conversation, encodable
from fastgrpo.problems.tables.cells import first_answers, reads_data
from fastgrpo.problems.tables.options import OptionColumns, Options, find_options, letter_at
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.table import Table
from fastgrpo.rewards import matching

log = logging.getLogger(__name__)

_ANSWER_COLUMNS = (
    *("answer", "answer_key", "answerkey", "correct_answer", "correct_option", "correct_choice", "correct", "cop"),
    *("answer_letter", "answer_index", "answer_idx", "label", "gold", "target"),
)
_WHOLE_NUMBER = re.compile(r"(\d{1,4})(?:\.0)?")

Reading = Callable[[Options, str], str | None]  # gives the letter of the option that an answer names


@dataclass(frozen=True)
class Quiz:
    options: Mapping[int, Options]  # of each row that has any
    answer_column: str | None
    reading: Reading | None  # None if the answers are to be matched as they stand


def read_quiz(
    reader: RowReader, prompts: dict[int, Any], like: Quiz | None, *, needs_answers: bool, has_options: bool | None
) -> Quiz | None:
    """Find the rows' options, and add them to those of `prompts` that lack them.

    A test set's answers are read `like` the training rows'. A stored run may know whether it `has_options`.
    """
    config, table = reader.config, reader.table
    has_own_prompts = config.prompt_template and config.match != "choice"
    if config.has_old_reader or has_own_prompts or config.tests_column or config.environment_factory:
        return None
    layouts = [] if has_options is False else find_options(table)
    if not layouts or table.find([config.answer_column or ""]) in layouts[0].cells:
        return None
    columns = replace(layouts[0], is_plainly_named=True) if has_options else layouts[0]
    options = reader.each(lambda row: _options_of(row, layouts, prompts[row]), range(len(table)), "Reading options")
    options = {row: each for row, each in options.items() if each}
    if not options:
        return None

    column = config.answer_column or table.find(_ANSWER_COLUMNS)
    cells = table.cells(column) if column else None
    reading = like.reading if like else None
    if not cells or reads_data(config) or (columns.is_plainly_named and not needs_answers):
        reading = None
        is_quiz = bool(like) or columns.could_be_options()
    else:
        if reading in (None, by_label, by_text):  # but numbers must count from where the training rows' do
            reading = _find_reading(first_answers(cells, list(options), config), options, columns, table) or reading
        is_quiz = bool(reading) or columns.is_plainly_named
    if not is_quiz:
        return None

    names = [name for layout in layouts for name in layout.cells]
    for name in names:
        reader.cells(name, "prompt_template")  # marks the column as used, and has it checked for damage
    if not config.prompt_template:
        log.info("Each prompt of %s is shown with its options, from %s.", table.origin, ", ".join(names))
        prompts |= reader.each(lambda row: _with_options(prompts[row], options[row]), list(options), "Posing")
    return Quiz(options, column if reading else None, reading)


def _last_text(prompt: str | Conversation) -> str:
    return prompt if isinstance(prompt, str) else prompt.chat[-1]["content"]


def _options_of(row: int, layouts: Sequence[OptionColumns], prompt: str | Conversation) -> Options | None:
    """Read the row's options from the first layout that has any."""
    found = (layout.of_row(row) for layout in layouts)
    options = next((each for each in found if each.texts), None)
    if not options or len(options.texts) < 2:
        return None
    # A prompt that lists them with labels of its own is left alone, and so is its answer.
    text = _last_text(prompt)
    return options if options.are_in(text, lettered=True) or not options.are_in(text, lettered=False) else None


def _with_options(prompt: str | Conversation, options: Options) -> str | Conversation:
    text = _last_text(prompt)
    if options.are_in(text, lettered=True):
        return prompt
    listing = "\n".join(f"{letter}. {option}" for letter, option in options.texts.items())
    text = encodable(f"{text.rstrip()}\n\n{listing}")
    if isinstance(prompt, str):
        return text
    return prompt._replace(chat=(*prompt.chat[:-1], prompt.chat[-1] | {"content": text}))


def by_label(options: Options, answer: str) -> str | None:
    letter = options.own_labels.get(answer) or matching.choice(answer)
    if not letter or letter not in options.texts:
        return None
    # An answer such as "E. coli" only looks like a label.
    is_label = answer in options.own_labels or matching.is_bare_choice(answer) or answer.endswith(options.texts[letter])
    return letter if is_label and (len(answer) < 4 or answer not in options.texts.values()) else None


def several_labels(options: Options, answer: str) -> tuple[str, ...]:
    """Return the letters of an answer that selects all that apply."""
    letters = matching.several_choices(answer)
    return letters if options.texts.keys() >= set(letters) and answer not in options.texts.values() else ()


def by_text(options: Options, answer: str) -> str | None:
    return next(iter(matching.options_with_text(answer, options.texts)), None)


def _by_number(first: int, options: Options, answer: str) -> str | None:
    found = _WHOLE_NUMBER.fullmatch(answer)
    place = int(found[1]) - first if found else -1
    return letter_at(place) if place >= 0 and letter_at(place) in options.texts else None


_READINGS: dict[str, Reading] = {
    "by its label": lambda options, answer: by_label(options, answer) or "".join(several_labels(options, answer)),
    "by its text": by_text,
    "counted from 0": partial(_by_number, 0),
    "counted from 1": partial(_by_number, 1),
}


def _find_reading(
    answers: Mapping[int, str], options: Mapping[int, Options], columns: OptionColumns, table: Table
) -> Reading | None:
    """Find how most of the answers, given by row, name their options. Return None if they do not."""
    letters = {}
    for name in _READINGS if columns.could_be_options() else columns.readings:
        letters[name] = [_READINGS[name](options[row], text) for row, text in answers.items()]
    readable = sum(any(of_row) for of_row in zip(*letters.values(), strict=True))
    if 2 * readable <= len(answers):
        return None
    counts = {name: sum(map(bool, found)) for name, found in letters.items()}
    best, *rivals = [name for name in counts if counts[name] == max(counts.values())]
    if best == "by its label":
        return by_label
    named = f"counted from {columns.first_number}"
    if named in (best, *rivals) and best != "by its text":
        return _READINGS[named]
    for rival in rivals:
        for row, one, other in zip(answers, letters[best], letters[rival], strict=True):
            if one != other:
                raise UserError(
                    f"{table.place(row)}: the answer {answers[row]} could name its option {best} or {rival}, and no "
                    "other row tells which. Give the answers as letters, in the data or by task.transform."
                )
    return _READINGS[best]
