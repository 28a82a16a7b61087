"""Evaluates the syntax tree of an arithmetic expression. The text is never run."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"}
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}


class NotArithmetic(ValueError):
    """The expression holds an unknown name, or something other than numbers and operators."""


def evaluate(
    tree: ast.expr,
    number: Callable[[str], Any],
    step: Callable[[Any, str, Any], Any] = lambda left, symbol, right: OPERATIONS[symbol](left, right),
    *,
    names: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable[[Any], Any]] | None = None,
    source: str | None = None,
) -> Any:
    """Return the expression's value, in the type that `number` makes from a number's text.

    `step(left, symbol, right)` carries out each operation, so it can record the working or refuse a huge power.
    With the tree's `source`, numbers are read as written, so that 1.50 keeps its places.
    """

    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if type(value) in (int, float):
                written = ast.get_source_segment(source, node) if source else None
                return number(written or repr(value))
            case ast.Name(name) if names and name in names:
                return names[name]
            case ast.UnaryOp(ast.UAdd(), operand):
                return value_of(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -value_of(operand)
            case ast.BinOp(left, operation, right) if type(operation) in SYMBOLS:
                return step(value_of(left), SYMBOLS[type(operation)], value_of(right))
            case ast.Call(ast.Name(name), [argument], []) if functions and name in functions:
                return functions[name](value_of(argument))
        raise NotArithmetic("not arithmetic")

    return value_of(tree)
