"""Compares two mathematical answers with math-verify, without letting either be run as Python."""

import re
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import sympy
import sympy.physics.units  # `simplify` imports this on first use, and the import needs sympy's `eval`
from math_verify import LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

from fastgrpo.gym import Verdict
from fastgrpo.gym.verdicts.spelling import bare

_LONGEST = 2000  # characters
_BASE = re.compile(r"\d_\{?(\d+)")
_NUMBER = re.compile(r"([-+]?)(Integer|Float) ?\('?([\d.eE+-]+)'? ?\)")


def judge(reference: str, answer: str) -> Verdict:
    return Verdict(equal(reference, answer))


def equal(reference: str, answer: str) -> bool:
    if len(answer) > _LONGEST + len(reference):
        return False
    right, given = _formula(reference), _formula(answer)
    # math-verify would take a word for a product of letters, and ignore the base in 101_2.
    if re.fullmatch(r"[A-Za-z ]{3,}", right) or (right.isalpha() and "\\text" in reference):
        return right.casefold() == given.casefold()
    if _BASE.findall(given) not in ([], _BASE.findall(right)):
        return False
    # It also drops a final m, h or ab as a unit, which is wrong where the reference has variables.
    without_commands = re.sub(r"\\(?:text|mbox|mathrm)\{[^{}]*\}|\\[A-Za-z]+", "", right)
    has_units = not re.search("[A-Za-z]", without_commands)
    # The LaTeX parser hands sympy pieces of the text, which it would `eval`. So let it read numbers only.
    with patch.object(sympy_parser, "eval_expr", _read_number):
        # The worker's own limit applies: math-verify's would replace its timers.
        return verify(_parse(right, has_units), _parse(given, has_units), timeout_seconds=None)


def _formula(text: str) -> str:
    return re.sub(r"\\?\$", "", " ".join(bare(text).split()))


def _parse(formula: str, has_units: bool) -> list[Any]:
    """Parse it as one LaTeX box, since math-verify picks the last of several and gives plain expressions to `eval`."""
    usual = LatexExtractionConfig(boxed_match_priority=0)
    config = replace(usual, normalization_config=replace(usual.normalization_config, units=has_units))
    return parse(f"\\boxed{{{formula}}}", [config], extraction_mode="first_match", parsing_timeout=None)


def _read_number(code: Any, *_: Any) -> Any:
    found = _NUMBER.fullmatch(code.strip()) if isinstance(code, str) else None
    if not found:
        raise ValueError("not a number")
    sign, kind, digits = found.groups()
    number = sympy.Integer(int(digits)) if kind == "Integer" else sympy.Float(digits)
    return -number if sign == "-" else number
