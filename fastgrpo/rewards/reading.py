"""Reads a completion's answer and scores its format, by the prompt's style or by `task.extract`."""

import re
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

from fastgrpo.config.objects import names_function
from fastgrpo.core import RunError
from fastgrpo.rewards.extraction import extract_answer, last_box, last_number
from fastgrpo.rewards.format import format_score
from fastgrpo.rewards.loading import blaming, load_function

Extractor = Callable[[str], str | None]

_EXTRACTORS: dict[str, Extractor] = {"tags": extract_answer, "boxed": last_box, "last_number": last_number}


def read_answer(text: str, style: str) -> str | None:
    """Return the tagged answer or, in the style without tags, the whole text after the model's reasoning."""
    if style != "none":
        return extract_answer(text)
    return text.rpartition("</think>")[2].partition("<think>")[0].strip() or None


def read_format(text: str, style: str) -> float:
    return float(bool(text.strip())) if style == "none" else format_score(text, think=style == "think")


def load_extractor(extract: str) -> Extractor:
    """Return the function that a value of `task.extract` stands for."""
    if extract in _EXTRACTORS:
        return _EXTRACTORS[extract]
    if names_function(extract):
        return partial(_own_answer, load_function(extract, "extract"))
    pattern = re.compile(extract)
    return lambda text: next(reversed(pattern.findall(text)), "").strip() or None


def example_completion(answer: str, style: str, extract: str | None, working: str = "") -> str:
    """Write a completion that gives `answer` where the style and `task.extract` look for it."""
    stated = f"\\boxed{{{answer}}}" if extract == "boxed" else answer
    if style != "none" or extract == "tags":
        stated = f"<answer>{stated}</answer>"
    if style == "think":
        return f"<think>{working or 'Let me see.'}</think>\n{stated}"
    return f"{working}\n{stated}" if working and style == "none" else stated


def _own_answer(function: Callable[[str], Any], text: str) -> str | None:
    with blaming("task.extract"):
        answer = function(text)
    if not isinstance(answer, str | Number | None):
        raise RunError(f"task.extract returned {answer!r:.60}. Return the answer as text, or None if there is none.")
    return None if answer is None else str(answer).strip() or None
