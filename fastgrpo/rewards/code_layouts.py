"""Reads a cell of tests, as HumanEval, MBPP, APPS, TACO, CodeContests, LiveCodeBench, verl and open-r1 lay one out."""

import ast
import base64
import json
import pickletools
import re
import sys
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fastgrpo.core import suggest
from fastgrpo.gym.verdicts import spelling

_WRAPPERS = ("ground_truth", "test_cases", "assert_case", "functional")  # keys under which a cell holds its tests
_CALL_TYPES = ("functional", "function_call")
_PACKED = re.compile(r"eJ[A-Za-z\d+/]+=*")  # base64 that starts with zlib's header
_IMPORTABLE = {*sys.stdlib_module_names, "numpy", "solution"}


class Case(NamedTuple):
    input: str  # what a whole program reads, or a function's arguments as a JSON list
    outputs: tuple[str, ...]  # what it must print, or the values that it may return, as JSON


def column(columns: Mapping[str, Any], name: str) -> Sequence[Any]:
    """Return a column or, for a dotted name such as `reward_model.ground_truth`, a part of it."""
    if name in columns:
        return list(columns[name])
    outer, dot, key = name.rpartition(".")
    if not dot:
        raise ValueError(f"there is no column '{name}'. {suggest(name, columns)}")
    return [_decoded(cell)[key] for cell in column(columns, outer)]


def unwrap(cell: Any) -> tuple[list[Any], str | None]:
    """Return the cell's pieces of Python or its cases, and the function that it says they call."""
    cell = _decoded(cell)
    name = None
    if isinstance(cell, Mapping):
        name = function_name(cell)
        for key in _WRAPPERS:
            if cell.get(key):
                items, inner_name = unwrap(cell[key])
                return items, inner_name or name
        inputs = cell.get("inputs", cell.get("input"))
        outputs = cell.get("outputs", cell.get("output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise ValueError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs")
            cell = [{"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]
    items = list(cell) if isinstance(cell, list | tuple) else [cell]
    if items and all(isinstance(item, str) and item.strip() for item in items):
        return items, name
    if items and all(isinstance(item, Mapping) and {"input", "output"} <= item.keys() for item in items):
        return items, name or function_name(items[0])
    raise ValueError(f"tests are Python, a list of it, or a list of texts under input and output, not {cell!r:.60}")


def function_name(record: Mapping[str, Any]) -> str | None:
    """Return the function that a row, a cell or a case names, itself or in its metadata."""
    metadata = _decoded(record.get("metadata"))
    name = record.get("fn_name") or record.get("func_name")
    return name or (function_name(metadata) if isinstance(metadata, Mapping) else None)


def called_function(cases: Sequence[Mapping[str, Any]], named: str | None, guessed: str | None) -> str | None:
    """Return the function that the cases call, or None if they are a program's input and output."""
    kind = cases[0].get("testtype") or cases[0].get("type")
    if str(kind).startswith("stdin"):
        return None
    if kind not in _CALL_TYPES:
        return named
    if not (named or guessed):
        raise ValueError(f"the cases are of testtype {kind}, and no func_name or starter_code names their function")
    return named or guessed


def read_cases(cases: Sequence[Mapping[str, Any]], *, are_calls: bool) -> tuple[Case, ...]:
    if not are_calls:
        return tuple(Case(_stream(case["input"]), (_stream(case["output"]),)) for case in cases)
    if all(isinstance(case["input"], str) for case in cases):  # LiveCodeBench has a line of JSON for each argument
        return tuple(map(_written_call, cases))
    # APPS and TACO put what some sites' functions return in a list, and do not say which.
    may_be_wrapped = all(isinstance(case["output"], list) and len(case["output"]) == 1 for case in cases)
    calls = []
    for case in cases:
        arguments = case["input"] if isinstance(case["input"], list) else [case["input"]]
        outputs = [case["output"], *case["output"]] if may_be_wrapped else [case["output"]]
        calls.append(_call(arguments, outputs))
    return tuple(calls)


def sources(cell: Any) -> list[str]:
    """Return the pieces of Python in a cell, which may be empty."""
    cell = _decoded(cell)
    return [each for each in (cell if isinstance(cell, list) else [cell]) if isinstance(each, str) and each.strip()]


def parse(source: str) -> ast.Module:
    try:
        return ast.parse(textwrap.dedent(source))
    except SyntaxError as error:
        raise ValueError(f"a test is not Python: {error.msg}, in {(error.text or '').strip()!r:.60}") from None


def read_statements(pieces: Sequence[str], entry_point: str | None) -> tuple[str, ...]:
    """Return the tests, with each bare comparison as an assert. Refuse those that could never fail, or never pass."""
    trees = [parse(piece) for piece in pieces]
    for tree in trees:
        for at, statement in enumerate(tree.body):
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
                tree.body[at] = ast.Assert(statement.value)
    statements = tuple(map(ast.unparse, trees))
    text = "\n".join(statements)
    if not re.search(r"\b(?:assert|raise\b|fail\b)", text):
        raise ValueError("the tests assert nothing")
    has_uncalled_check = re.search(r"(?m)^def check\(", text) and len(re.findall(r"\bcheck\(", text)) == 1
    if has_uncalled_check and not entry_point:
        raise ValueError("nothing calls the tests' check(). Add an entry_point column with the function's name")
    for name in re.findall(r"(?m)^\s*(?:import|from) (\w+)", text):
        if name not in _IMPORTABLE:
            raise ValueError(f"the tests import {name}, and the sandbox has only the standard library and numpy")
    return statements


def _decoded(cell: Any) -> Any:
    """Return the list or dict that a text spells out or LiveCodeBench has packed. Other cells stay as they are."""
    if isinstance(cell, str) and _PACKED.fullmatch(cell):
        with suppress(ValueError, zlib.error, StopIteration):
            # A pickle of one text. It is read without being loaded, which could run code.
            operations = pickletools.genops(zlib.decompress(base64.b64decode(cell)))
            cell = next(argument for _, argument, _ in operations if isinstance(argument, str))
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return spelling.literal(cell)
    return cell


def _written_call(case: Mapping[str, Any]) -> Case:
    try:
        arguments = [spelling.literal(line.strip()) for line in case["input"].split("\n") if line.strip()]
    except ValueError:
        raise ValueError(f"a function's arguments are a line of JSON each, not {case['input']!r:.60}") from None
    expected = case["output"]
    if isinstance(expected, str):
        with suppress(ValueError):  # then it is a text without its quotes
            expected = spelling.literal(expected.strip())
    return _call(arguments, [expected])


def _call(arguments: Sequence[Any], outputs: Sequence[Any]) -> Case:
    try:
        return Case(json.dumps(arguments), tuple(map(json.dumps, outputs)))
    except TypeError as error:
        raise ValueError(f"a function's arguments and results are plain data: {error}") from None


def _stream(value: Any) -> str:
    """Return what a program reads or prints, from a text, a number or a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"an input or an output is text or lines, unless fn_name names a function, not {value!r:.60}")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")
