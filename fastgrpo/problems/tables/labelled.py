"""Finds the texts and the labels of a table whose columns no key names."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from fastgrpo.core import UserError
from fastgrpo.problems.tables.table import Table, plain

MOST_LABELS = 200
_LONGEST_LABEL = 8  # words
_LONGEST_NAME = 3  # words
_SHORTEST_SENTENCE = 20  # characters
_SAMPLE = 200  # rows

# Words in a column's name.
_TEXT = {
    *("text", "sentence", "utterance", "query", "message", "msg", "review", "tweet", "comment", "content", "body"),
    *("description", "ticket", "post", "sms", "email", "input", "phrase", "feedback", "request", "complaint"),
    *("narrative", "headline", "title"),
}
_HEADING = {"headline", "title"}
_PAIRED = {"premise", "hypothesis", "claim", "evidence", "sentence", "question", "aspect"}
_REPLY = {"output", "response", "reply", "completion", "solution", "summary", "translation"}
_LABEL = {"label", "labels"}
_CLASS = {"class", "category", "intent", "sentiment", "polarity", "emotion", "stance", "topic", "rating", "stars"}
_VAGUE = {"type", "target"}
_REMARK = {"source", "confidence", "reason", "annotator", "score", "difficulty", "level", "language", "lang"}
_RECORD = {"id", "idx", "index", "uid", "uuid", "no", "unnamed", "date", "time", "timestamp", "created", "split", "url"}


def _words(name: str) -> set[str]:
    """Return the words of a column's name. A sentence may have any word, so its words say nothing."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return set(words) if len(words) <= _LONGEST_NAME else set()


def names_labels(name: str) -> bool:
    """Return whether a column's name says that it holds classes, even if they are numbers."""
    return not _words(name).isdisjoint(_LABEL | _CLASS | _VAGUE)


def is_labelled_header(names: Sequence[str]) -> bool:
    texts = [name for name in names if _words(name) & _TEXT and not names_labels(name)]
    return bool(texts) and any(map(names_labels, names))


def are_few(counts: Counter[str]) -> bool:
    """Return whether these values, with the rows that each has, could be classes."""
    are_short = all(len(value.split()) <= _LONGEST_LABEL for value in counts)
    return 1 < len(counts) <= min(MOST_LABELS, counts.total() / 2) and are_short


def find_text_column(table: Table, answer_column: str | None, *, needs_labels: bool) -> str | None:
    """Return the one column that holds a text for each row, if another holds labels."""
    answers = table.find([answer_column or "answer"])
    others = [name for name in table.columns if name != answers and not _is_record(name)]
    classes = [name for name in ([answers] if answers else others) if are_few(_counts(table.columns[name]))]
    lengths = {name: _usual_length(table.columns[name]) for name in others if not names_labels(name)}
    texts = [name for name in lengths if lengths[name]]
    texts = [name for name in texts if name not in classes] or texts  # a few texts may have been repeated
    usual = [name for name in texts if _words(name) & _TEXT]
    bodies = [name for name in usual if not _words(name) & _HEADING]
    sentences = [name for name in texts if lengths[name] >= _SHORTEST_SENTENCE]
    found = bodies or sentences or usual or texts
    has_labels = bool(set(classes).difference(found))
    return found[0] if len(found) == 1 and (has_labels or not needs_labels) else None


def find_label_column(table: Table, used: set[str], *, has_questions: bool) -> str | None:
    """Return the column that sorts the rows into classes. `used` are those that the prompts come from.

    Beside questions or replies, a column such as topic may only describe the rows, and is not taken on its name alone.
    """
    others = [name for name in table.columns if name not in used and not _is_record(name)]
    counts = {name: _counts(table.columns[name]) for name in others}
    is_alone = len(others) == 1 and not has_questions
    classes = [name for name in others if are_few(counts[name]) and (is_alone or not _words(name) & _REMARK)]
    # Where one column numbers the classes and another names them, the names mean something to a model.
    numbered = {name for name in classes if not any(map(_has_letters, counts[name]))}
    renamed = {name: _named_twin(table, name, set(classes) - numbered) or name for name in numbered}

    def having(words: set[str]) -> list[str]:
        return [name for name in classes if _words(name) & words]

    found = having(_LABEL)
    has_replies = any(_words(name) & _REPLY for name in others if name not in classes)
    is_all_there_is = len({renamed.get(name, name) for name in others}) == 1
    if not found and (is_all_there_is or not (has_questions or has_replies)):
        found = having(_CLASS) or classes
    found = list(dict.fromkeys(renamed.get(name, name) for name in found))
    if len(found) > 1:
        raise UserError(
            f"Several columns of {table.origin} could hold its labels: {', '.join(found):.300}. "
            "Name one as task.answer_column, and if it holds numbers, set task.labels=true."
        )
    if found:
        _check_has_header(table, used, found[0], counts[found[0]])
    return found[0] if found else None


def _check_has_header(table: Table, used: set[str], name: str, labels: Counter[str]) -> None:
    """Refuse a table whose first row was taken for the names of its columns."""
    remedy = "Add a first line that names the columns, such as text and label."
    if plain(name) in map(plain, labels):
        raise UserError(
            f"{table.origin} seems to have no header: '{name}' is a column's name, and one of its labels. {remedy}"
        )
    # A form's export has a sentence for a name too, but its other names start with a capital.
    is_beside_sentence = any(len(each.split()) > _LONGEST_NAME for each in used)
    could_be_label = not name[:1].isupper() or 1 in labels.values()
    if is_beside_sentence and could_be_label and not names_labels(name):
        raise UserError(
            f"{table.origin} may have no header: its first line reads like a text with the label '{name}'. {remedy} "
            f"If that line is the header, set task.answer_column='{name}'."
        )


def check_no_half_is_lost(table: Table, used: set[str], label_column: str) -> None:
    """Refuse labels that seem to be about two texts, such as a premise and a hypothesis, of which one is shown."""
    unseen = [name for name in table.columns if name not in (*used, label_column) and not _is_record(name)]
    halves = [name for name in unseen if _words(name) & _PAIRED and _usual_length(table.columns[name])]
    if halves:
        names = [name for name in table.columns if name in (*used, *halves)]
        template = " ".join(f"{{{{ {plain(name)} }}}}" for name in names)
        raise UserError(
            f"The labels of {table.origin} may be about several texts: {', '.join(names):.200}. To show them all, "
            f"set task.prompt_template='{template:.300}'. For one alone, name it as task.prompt_column."
        )


def _named_twin(table: Table, name: str, others: set[str]) -> str | None:
    """Return a column that divides the rows just as this one does."""
    cells = table.columns[name]
    for other in filter(others.__contains__, table.columns):
        pairs = set(zip(cells, table.columns[other], strict=True))
        if len(pairs) == len(set(cells)) == len(set(table.columns[other])):
            return other
    return None


def _counts(cells: Sequence[Any]) -> Counter[str]:
    """Count a column's values. It has none if they are lists or objects, or too many to be classes."""
    counts: Counter[str] = Counter()
    for cell in cells:
        if len(counts) > MOST_LABELS or not isinstance(cell, str | int | float | None):
            return Counter()
        if cell not in (None, ""):
            counts[str(cell).strip().casefold()] += 1
    return counts if 2 * counts.total() > len(cells) else Counter()  # a column of a few notes is mostly empty


def _usual_length(cells: Sequence[Any]) -> float:
    """Return the median length of a column's texts. What has no letter counts as empty."""
    sample = cells[:: len(cells) // _SAMPLE + 1]
    return median(len(cell) if isinstance(cell, str) and _has_letters(cell) else 0 for cell in sample)


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _is_record(name: str) -> bool:
    """Return whether the name is that of a row's number, date or the like."""
    return bool(_words(name) & _RECORD) and not names_labels(name)
