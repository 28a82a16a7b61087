"""When an answer is the same as a row's reference: the values of `task.match`."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from fastgrpo.config.task import MATCHES
from fastgrpo.core import RunError
from fastgrpo.gym import Gym, Verdict
from fastgrpo.gym.verdicts import spelling
from fastgrpo.rewards.extraction import read_quantity
from fastgrpo.rewards.loading import blaming, load_function

_CODE = re.compile(r"0\d+")
_CHOICE = re.compile(
    r"(?:(?:the )?(?:correct )?(?:answer|option|choice)(?: is)?:? )?[(\[]?([A-Z])(?:[)\]]?|(?:[)\].:]+| -) (.*))",
    re.IGNORECASE,
)
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:(?:[,;/& ]|and)*[A-Z])+")
_OTHER_CHOICE = re.compile(r"\([A-Z]\)|^(?:or|and|maybe)\b|(?:,|\bor) [A-Z]\W*$")
_FENCE = re.compile(r"```\w*\s(.*)```", re.DOTALL)
_DIGIT_GROUP_SPACE = re.compile(r"(?<=\d)[\u00a0\u202f](?=\d{3})")  # a plain space might divide a list
_FULL_WIDTH = {0xFF10 + digit: str(digit) for digit in range(10)}
# What word processors put into text, and a model cannot know of: curly quotes, soft hyphens, spaces of no width.
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "\xad\u200b\u2060\ufeff")
_SWAP_MARKS = str.maketrans(",.", ".,")
_WORDS = re.compile(r"[^\W\d_]+(?:(?:,? |['_&-])[^\W\d_]+)*")

KeyPath = tuple[str, ...]  # the keys that lead to a value in nested objects; lists on the way do not count


@dataclass(frozen=True, slots=True)
class Reference:
    """A row's right answers."""

    texts: tuple[str, ...]  # as typed; any of them is accepted
    decimal_comma: bool = False
    caseless: bool = False
    forgives_spelling: bool = False  # `auto` ignores ordinary capitals, and how the number of a quantity is written
    options: Mapping[str, str] | None = None  # those of a multiple-choice question, by letter
    letters: tuple[str, ...] = ()  # those of the right options; an answer has to name them all
    padding: frozenset[KeyPath] = frozenset()  # the keys of a JSON answer at which a null is the same as no value


class Matcher:
    def __init__(self, match: str, gym: Gym) -> None:
        self._match = match
        self._gym = gym
        self._function = None if match in MATCHES else load_function(match, "match")

    def judge(self, references: Sequence[Reference], answers: Sequence[str | None]) -> list[Verdict]:
        verdicts = []
        # math-verify is slow, so it gets only what a plain comparison does not accept.
        undecided: dict[tuple[int, str], tuple[str, str]] = {}
        for at, (reference, answer) in enumerate(zip(references, answers, strict=True)):
            is_same = answer is not None and any(self._same(answer, text, reference) for text in reference.texts)
            verdicts.append(Verdict(is_same))
            if self._match == "math" and answer is not None and not is_same:
                undecided |= {(at, text): (text, answer) for text in reference.texts}
        if undecided:
            for (at, _), verdict in zip(undecided, self._gym.equal_in_maths(list(undecided.values())), strict=True):
                if not verdicts[at].correct:
                    verdicts[at] = verdict
        return verdicts

    def _same(self, answer: str, text: str, reference: Reference) -> bool:
        if self._function:
            return _own_verdict(self._function, answer, text)
        if len(reference.letters) > 1:
            return several_choices(answer) == reference.letters
        if reference.options:
            return _names_right_option(answer, reference.options, reference.letters)
        if self._match == "choice":
            return choice(answer) == choice(text)
        if self._match == "json":
            return _same_json(answer, text, reference.padding)
        if self._match in ("numeric", "math") or (self._match == "auto" and not _CODE.fullmatch(spelling.bare(text))):
            value = number(text, reference.decimal_comma)
            if value is not None and number(answer) == value:
                return True
        caseless = self._match == "caseless" or (reference.caseless and self._match != "exact")
        answers, texts = _spellings(answer, caseless), _spellings(text, caseless)
        if self._match == "auto" and reference.forgives_spelling:
            if _same_quantity(answer, text, reference.decimal_comma):
                return True
            answers = {_without_capitals(each) for each in answers}
            texts = {_without_capitals(each) for each in texts}
        return bool(answers & texts)


def number(text: str, decimal_comma: bool = False) -> Fraction | None:
    """Return the value of a decimal number, with or without markup around it."""
    text = spelling.bare(_DIGIT_GROUP_SPACE.sub("", text)).translate(_FULL_WIDTH)
    with suppress(ValueError):
        return spelling.number(text.translate(_SWAP_MARKS) if decimal_comma else text)
    return None


@lru_cache(256)  # a column of options repeats a few texts
def choice(text: str) -> str | None:
    """Return the letter of the one option that the text names, as in `B`, `(B)` or `B. four`."""
    found = _as_choice(text)
    if not found:
        return None
    letter, rest = found[1].upper(), found[2] or ""
    lists_the_next = re.search(rf" {re.escape(chr(ord(letter) + 1))}[.)] ", rest)
    return None if lists_the_next or _OTHER_CHOICE.search(rest) else letter


def several_choices(text: str) -> tuple[str, ...]:
    """Return the sorted letters of a text such as `AC`, `A, C` or `(A) and (C)`, and none for any other text."""
    letters = re.sub(r"""[()\[\]*'".]""", "", spelling.bare(text)).strip()
    return tuple(sorted(set(re.findall("[A-Z]", letters)))) if _SEVERAL_LETTERS.fullmatch(letters) else ()


def is_bare_choice(text: str) -> bool:
    """Return whether the text names an option by its letter alone."""
    found = _as_choice(text)
    return bool(found and not found[2])


def _as_choice(text: str) -> re.Match[str] | None:
    plain = re.sub(r"\\(?:text|math)(?:bf|rm)\{([^{}]*)\}", r"\1", text).replace("*", "")
    return _CHOICE.fullmatch(" ".join(spelling.bare(plain).split()))


def options_with_text(text: str, options: Mapping[str, str]) -> list[str]:
    """Return the letters of the options most like the text: as typed, without markup, in any case, or in value."""
    if text in options.values():
        return [letter for letter, option in options.items() if option == text]
    for caseless in (False, True):
        wanted = _spellings(text, caseless)
        found = [letter for letter, option in options.items() if wanted & _spellings(option, caseless)]
        if found:
            return found
    value = number(text)
    return [] if value is None else [letter for letter, option in options.items() if number(option) == value]


def _names_right_option(answer: str, options: Mapping[str, str], right: Sequence[str]) -> bool:
    """Accept a right option's letter, its text, or both. A text may begin as a label does, as in E. coli."""
    letter = answer if answer in options else choice(answer)
    if letter in options and (letter == answer or is_bare_choice(answer)):
        return letter in right
    named = options_with_text(answer, options)
    if named:
        return not set(named).isdisjoint(right)
    found = _as_choice(answer)
    described = options_with_text(found[2], options) if found and found[2] else []
    return letter in right and (not described or letter in described)


def without_padding(value: Any, padding: frozenset[KeyPath], path: KeyPath = ()) -> Any:
    if isinstance(value, Mapping):
        kept = {key: each for key, each in value.items() if each is not None or (*path, key) not in padding}
        return {key: without_padding(each, padding, (*path, key)) for key, each in kept.items()}
    return [without_padding(each, padding, path) for each in value] if isinstance(value, list | tuple) else value


def json_value(text: str) -> Any:
    """Parse JSON, or data as Python prints it, with or without a Markdown fence. Raises ValueError."""
    return spelling.literal(_unfenced(text))


def _unfenced(text: str) -> str:
    fenced = _FENCE.fullmatch(text.strip())
    return (fenced[1] if fenced else text).strip()


def _spellings(text: str, caseless: bool) -> set[str]:
    text = text.translate(_AS_TYPED)
    readings = {unicodedata.normalize("NFC", " ".join(each.split())) for each in (text, spelling.bare(text))} - {""}
    return {reading.casefold() for reading in readings} if caseless else readings


def _same_quantity(answer: str, text: str, decimal_comma: bool) -> bool:
    """Return whether both are the same quantity, as $18 and $18.00 are. Degrees go without saying."""
    if text.endswith("°"):
        value = number(text[:-1], decimal_comma)
        return value is not None and value == number(answer.removesuffix("°"))
    given, wanted = read_quantity(spelling.bare(answer)), read_quantity(text)
    if not (given and wanted) or any(given[part].strip() != wanted[part].strip() for part in ("sign", "unit")):
        return False
    value = number(wanted["number"], decimal_comma)
    return value is not None and value == number(given["number"])


def _without_capitals(text: str) -> str:
    """Lower the capitals that say nothing. Those of a formula, or of a symbol such as CO, Aa or mW, stay."""
    is_symbol = len(text) == 2 and text.casefold() not in ("no", "ok")
    if is_symbol or not _WORDS.fullmatch(text):
        return text

    def lowered(word: re.Match[str]) -> str:
        is_shouted = word[0].isupper() and (len(word[0]) > 2 or word[0] in ("NO", "OK"))
        return word[0].casefold() if is_shouted or word[0].istitle() or word[0].islower() else word[0]

    return re.sub(r"[^\W_]+", lowered, text)


def _same_json(answer: str, text: str, padding: frozenset[KeyPath]) -> bool:
    try:
        json.loads(_unfenced(answer))  # a model that is asked for JSON must write JSON
        return _typed(without_padding(json_value(answer), padding)) == _typed(json_value(text))
    except (ValueError, RecursionError):
        return False


def _typed(value: Any) -> Any:
    """Return the value in a form in which true is not 1."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    return [_typed(each) for each in value] if isinstance(value, list) else (isinstance(value, bool), value)


def _own_verdict(function: Callable[[str, str], Any], answer: str, reference: str) -> bool:
    with blaming("task.match"):
        verdict = function(answer, reference)
    if getattr(verdict, "ndim", 0) or verdict not in (True, False):
        raise RunError(f"task.match returned {verdict!r:.60}. Return True or False; task.rewards can give a score.")
    return bool(verdict)
