"""The tools that `task.tools` knows by name. The model reads their docstrings."""

import ast
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from fastgrpo import sandbox
from fastgrpo.core.arithmetic import OPERATIONS, NotArithmetic, evaluate
from fastgrpo.core.limits import Hung

_MOST_BITS = 4096
_MOST_CHARACTERS = 1000
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "sqrt": math.sqrt}
_SPELLINGS = str.maketrans({"\N{MULTIPLICATION SIGN}": "*", "÷": "/", "\N{MINUS SIGN}": "-", "^": "**"})


def calculator(expression: str) -> str:
    """Calculate the exact value of an arithmetic expression.

    Args:
        expression: Such as (12 + 5) * 3.
    """
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(expression).translate(_SPELLINGS)).strip().removesuffix("=")
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"The expression has more than {_MOST_CHARACTERS} characters.")
    try:
        tree = ast.parse(text, mode="eval").body
        value = evaluate(tree, lambda digits: _checked(Fraction(digits)), _step, functions=_FUNCTIONS)
    except (SyntaxError, NotArithmetic, TypeError, RecursionError):
        raise ValueError("Use numbers, brackets, + - * / // % **, abs and sqrt.") from None
    except ZeroDivisionError:
        raise ValueError("Division by zero.") from None
    if isinstance(value, float) or value.denominator != 1:
        return f"{float(value):.15g}"
    # Small models like to write a long number in groups, and change digits if they have to regroup it themselves.
    return f"{int(value)} ({int(value):,})" if abs(value) >= 10**6 else str(value)


def python(code: str) -> str:
    """Run a Python program, and return what it prints. Each call starts anew, with the standard library alone.

    Args:
        code: The program.
    """
    result = sandbox.run(code, echo=True)
    if result.status is None:
        raise Hung("ran out of time")
    output = (result.stdout + result.stderr).strip()
    if len(output) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2
        output = f"{output[:half]}\n[...]\n{output[-half:]}"
    if result.status:
        raise RuntimeError(output or f"The program exited with status {result.status}.")
    return output or "The program printed nothing."


TOOLS: dict[str, Callable[..., str]] = {"calculator": calculator, "python": python}


def _step(left: Fraction | float, symbol: str, right: Fraction | float) -> Fraction | float:
    if symbol == "**" and (_bits(left) - 1) * abs(Fraction(right)) > _MOST_BITS:  # computing it could take hours
        raise ValueError("The number is too large.")
    return _checked(OPERATIONS[symbol](left, right))


def _checked(value: Fraction | float) -> Fraction | float:
    """Refuse a huge value, and make an exact one a fraction. A float marks a result that is not exact."""
    if _bits(value) > _MOST_BITS:
        raise ValueError("The number is too large.")
    return value if isinstance(value, float) else Fraction(value)


def _bits(value: Fraction | float) -> int:
    return max(part.bit_length() for part in Fraction(value).as_integer_ratio())
