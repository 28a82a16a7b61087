"""Formulas as checked syntax trees. The text is parsed, never run."""

import ast
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import sympy

from fastgrpo.core.arithmetic import evaluate

_FUNCTIONS = {name: getattr(sympy, name) for name in ("exp", "log", "ln", "sqrt", "Abs", "sin", "cos", "tan")}
_FUNCTIONS |= {"asin": sympy.asin, "acos": sympy.acos, "atan": sympy.atan}
_FUNCTIONS |= {"arcsin": sympy.asin, "arccos": sympy.acos, "arctan": sympy.atan, "abs": sympy.Abs}
_CONSTANTS = {"E": sympy.E, "e": sympy.E, "pi": sympy.pi}
_SPELLINGS = {"\\times": "*", "\\cdot": "*", "\\div": "/", "\u00d7": "*", "·": "*", "÷": "/", "^": "**"}
_SPELLINGS |= {"π": "pi", "√": "sqrt", "[": "(", "]": ")"}
_NAMES = "|".join(sorted(_FUNCTIONS, key=len, reverse=True))
_POWER = r"\*\*(?:\d+|\(\d+\))"
_SHORTHAND = [
    (r"\\(?=[a-z])", " "),
    (r"\|([^|]+)\|", r"(abs(\1))"),
    (r"sqrt\((\d)\)\(([^()]*)\)", r"((\2)**(1/\1))"),  # \sqrt[3]{x}
    (r"(?<![a-z])(sin|cos|tan) ?\*\*\(-1\)", r"a\1"),
    (rf"({_NAMES})({_POWER})? *((?:\d+ ?)?(?!{_NAMES})[A-Za-z](?:{_POWER})?|\d+)", r"\1\2(\3)"),  # sin 2x
    (rf"({_NAMES})({_POWER}) *(\((?:[^()]|\([^()]*\))*\))", r"\1\3\2"),  # sin^2(x)
]
_TOKEN = re.compile(rf"{_NAMES}|pi|[\d.]+|\*\*|\S")

MAX_LENGTH = 4000
MAX_EXPONENT = 100
MAX_SIZE = 20_000  # roughly the digits, or the degree, of the formula's value


def parse(text: str) -> ast.expr:
    """Parse a formula in Python's notation. Raises ValueError for anything else or anything huge."""
    if len(text) > MAX_LENGTH or not re.fullmatch(r"[A-Za-z0-9.+\-*/() ]+", text):
        raise ValueError("not a formula")
    if re.search(r"[\d.][A-Za-z]", text):
        raise ValueError("not a plain number")  # 0x18, 1e999999, 2j
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        size = _size(tree)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError("not a formula") from error
    if size > MAX_SIZE:
        raise ValueError("too large")
    return tree


def read(text: str) -> ast.expr:
    """Parse a formula that may also use `3x^2`, `sin 2x`, LaTeX and the printed signs for times and divide."""
    if len(text) > 2 * MAX_LENGTH:
        raise ValueError("not a formula")
    for spelling, meaning in _SPELLINGS.items():
        text = text.replace(spelling, meaning)
    text = _without_braces(text)
    for pattern, replacement in _SHORTHAND:
        text = re.sub(pattern, replacement, text)
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        after_value = tokens and tokens[-1] not in _FUNCTIONS and re.search(r"[\w)]$", tokens[-1])
        if after_value and (token.isalpha() or token == "("):
            tokens.append("*")
        tokens.append(token)
    return parse(" ".join(tokens))


def _without_braces(text: str) -> str:
    """Turn LaTeX's braces into parentheses, and its fractions into divisions."""
    text = re.sub(r"(\\[dt]?frac) ?(\d)(\d)", r"\1{\2}{\3}", text)
    closers: list[str] = []  # what each open brace closes with
    pieces = [""]
    for piece in re.split(r"(\\[dt]?frac ?\{| ?\{|\})", text):
        if piece == "}" and closers:
            pieces.append(closers.pop())
        elif piece.endswith("{") and "frac" in piece:
            closers.append(")/")
            pieces.append("((")
        elif piece.endswith("{"):
            closers.append("))" if pieces[-1] == ")/" else ")")  # a denominator also closes its fraction
            pieces.append("(")
        elif piece:
            pieces.append(piece)
    return "".join(pieces)


def exact_value(tree: ast.expr) -> Fraction:
    """Return the value of plain arithmetic: numbers and the four operations."""
    if any(isinstance(node, ast.Name | ast.Pow) for node in ast.walk(tree)):
        raise ValueError("not plain arithmetic")
    try:
        return evaluate(tree, Fraction)
    except ZeroDivisionError as error:
        raise ValueError("division by zero") from error


def to_sympy(tree: ast.expr, symbols: Mapping[str, Any]) -> Any:
    return evaluate(tree, sympy.Rational, names={**_CONSTANTS, **symbols}, functions=_FUNCTIONS)


def _size(node: ast.expr) -> int:
    """Return a bound on how large the value can grow. This is also the grammar: other nodes are refused."""
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return len(repr(value))
        case ast.Name(name) if len(name) == 1 or name in _CONSTANTS:
            return 1
        case ast.UnaryOp(ast.UAdd() | ast.USub(), operand):
            return _size(operand)
        case ast.BinOp(ast.Name("E" | "e"), ast.Pow(), power) | ast.Call(ast.Name("exp"), [power], []):
            if any(isinstance(each, ast.Name) and each.id in ("log", "ln") for each in ast.walk(power)):
                raise ValueError("too large")  # sympy turns exp(n*log(9)) into 9**n
            return _size(power)
        case ast.BinOp(base, ast.Pow(), power):
            _size(power)
            exponent = abs(exact_value(power))
            if exponent > MAX_EXPONENT:
                raise ValueError("too large")
            return _size(base) * (int(exponent) + 1)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
            return _size(left) + _size(right)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _size(argument)
    raise ValueError("not a formula")
