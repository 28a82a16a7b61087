"""The tools that `task.tools` knows by name. The model reads their docstrings."""

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from fastgrpo import sandbox
from fastgrpo.problems.episodes.threads import Hung

_MOST_BITS = 4096
_MOST_CHARACTERS = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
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
        value = _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError, RecursionError):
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
    output = _shortened((result.stdout + result.stderr).strip())
    if result.status:
        raise RuntimeError(output or f"The program exited with status {result.status}.")
    return output or "The program printed nothing."


TOOLS: dict[str, Callable[..., str]] = {"calculator": calculator, "python": python}


def _value(node: ast.expr) -> Fraction | float:
    """The expression is read as a tree, and never run. A float marks a result that is not exact."""
    value: Fraction | float
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value = Fraction(repr(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            first, second = _value(left), _value(right)
            if isinstance(sign, ast.Pow) and (_bits(first) - 1) * abs(Fraction(second)) > _MOST_BITS:
                raise ValueError("The number is too large.")
            value = _OPERATORS[type(sign)](first, second)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](_value(argument))
        case _:
            raise SyntaxError
    if _bits(value) > _MOST_BITS:
        raise ValueError("The number is too large.")
    return value if isinstance(value, float) else Fraction(value)


def _bits(value: Fraction | float) -> int:
    return max(part.bit_length() for part in Fraction(value).as_integer_ratio())


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"
