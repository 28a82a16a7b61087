"""The code that a prompt gives: its imports and helpers, and the stub that a function's body completes."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastgrpo import sandbox
from fastgrpo.rewards.code_layouts import parse

BLOCK = re.compile(r"```[ \t]*([\w+]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_CODE = re.compile(r"^(?:(?:async )?def \w+\(|class \w+|import \w|from \S+ import |@\w).*", re.DOTALL | re.MULTILINE)
_IMPORT = ast.Import | ast.ImportFrom
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
_ASSIGNMENT = ast.Assign | ast.AnnAssign
_INDENT = "    "
# LeetCode has these imported, and so have the harnesses of the data sets that call a function.
_USUAL_MODULES = "typing bisect collections copy functools heapq itertools math operator random string"
_USUAL_IMPORTS = (
    *(f"from {name} import *" for name in _USUAL_MODULES.split()),
    # After the names, so that bisect, copy and random are the modules.
    "import bisect, collections, copy, functools, heapq, itertools, math, operator, random, re, string, sys",
    "del abs, pow",  # math's and operator's are not the builtins
    "sys.setrecursionlimit(100_000)",
)


@dataclass(frozen=True)
class Starter:
    name: str | None = None  # the function to write
    header: str = ""  # its signature, after the rest of its class if it is a method; empty without a stub
    context: tuple[str, ...] = ()  # what a solution may rely on
    helpers: tuple[str, ...] = ()  # what the tests may rely on; no classes, whose instances the solution must hold

    @classmethod
    def read(cls, prompts: Iterable[Any], entry_point: str | None) -> "Starter":
        """Read texts or chat messages. Without an `entry_point`, the function to write is the last stub."""
        texts = dict.fromkeys(text for prompt in prompts for text in _texts(prompt))
        modules = [module for text in texts for module in _modules(text)]
        stubs = []
        for module in modules:
            for owner in module.body:
                stubs += [(owner, each) for each in _functions(owner) if _is_stub(each)]
        name = entry_point.rpartition(".")[2] if entry_point else None
        if name is None and not stubs:
            return cls()  # any function in the prompt may be the one to mend
        name = name or stubs[-1][1].name
        given = [each for module in modules for each in _given(module, name)]
        own = [(owner, stub) for owner, stub in stubs if stub.name == name]
        for _, stub in own:
            given += [each for each in stub.body if isinstance(each, _IMPORT)]
        helpers = [each for each in given if not isinstance(each, ast.ClassDef)]
        return cls(name, _header(*own[-1]) if own else "", _unparsed(given), _unparsed(helpers))

    @property
    def is_method(self) -> bool:
        return bool(re.search(r"(?m)^class ", self.header))

    def with_usual_imports(self) -> "Starter":
        return replace(self, context=(*_USUAL_IMPORTS, *self.context))

    def with_setup(self, setup: Sequence[str]) -> tuple["Starter", list[str]]:
        """Return a starter with the imports and classes of the tests' setup, and the setup that is left to run."""
        statements = [each for source in setup for each in parse(source).body]
        shared = _unparsed(each for each in statements if isinstance(each, _IMPORT | ast.ClassDef))
        rest = "\n".join(ast.unparse(each) for each in statements if not isinstance(each, ast.ClassDef))
        return replace(self, context=(*self.context, *shared)), [rest] if rest else []

    def solution(self, code: str) -> sandbox.Solution:
        """Read the code as a whole program, or as the stub's body, or as a method without its class."""
        whole = code.strip()
        if self.name and re.match(rf"(?ms)(?!.*^class ).*^def {re.escape(self.name)}\(\s*self\b", whole):
            whole += f"\nclass Solution:\n{_INDENT}{self.name} = {self.name}"
        bodies = []
        if self.header:
            indent = 2 * _INDENT if self.is_method else _INDENT
            # Text that was stripped has lost the indentation of its first line alone.
            bodies = [code if code[0] in " \t" else textwrap.indent(code, indent), indent + whole]
        completed = [f"{self.header}\n{body}" for body in bodies]
        name = re.escape(self.name or "")
        is_whole = re.search(rf"\bdef {name}\b|(?m:^{name} *=)", whole)
        return sandbox.Solution([whole, *completed] if is_whole else [*completed, whole], self.context, self.name)


def _texts(prompt: Any) -> list[str]:
    turns = prompt if isinstance(prompt, list | tuple) else [prompt]
    contents = [turn.get("content") if isinstance(turn, Mapping) else turn for turn in turns]
    return [each for each in contents if isinstance(each, str)]


def _modules(text: str) -> list[ast.Module]:
    """Parse the text if it is Python, or else its blocks, or else what follows its prose."""
    if not re.search(r"\b(?:def|class|import) ", text):
        return []
    whole = _try_parse(text)
    if whole:
        return [whole]
    blocks = [textwrap.dedent(body) for _, body in BLOCK.findall(text)] or _CODE.findall(text)
    return [module for module in map(_try_parse, blocks) if module]


def _try_parse(code: str) -> ast.Module | None:
    """Parse starter code, which often ends where its last function's body would begin."""
    for source in (code, f"{code.rstrip()}\n{3 * _INDENT}pass"):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    return None


def _functions(statement: ast.stmt) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    """Return the function that the statement defines, or the methods of its class."""
    members = statement.body if isinstance(statement, ast.ClassDef) else [statement]
    return [each for each in members if isinstance(each, _FUNCTION)]


def _is_stub(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Return whether the body has only docstrings, `...`, `pass`, imports and `raise NotImplementedError`."""
    nodes = [each.value if isinstance(each, ast.Expr) else each for each in function.body]
    code = [each for each in nodes if not isinstance(each, ast.Constant | ast.Pass | _IMPORT)]
    return all(ast.unparse(each).startswith("raise NotImplemented") for each in code)


def _given(module: ast.Module, name: str) -> Iterator[ast.stmt]:
    """Yield the statements that are ready for use. Assignments without a definition beside them are an example."""
    has_definitions = any(isinstance(each, _FUNCTION | ast.ClassDef) for each in module.body)
    for each in module.body:
        if isinstance(each, _FUNCTION | ast.ClassDef):
            if not any(function.name == name or _is_stub(function) for function in _functions(each)):
                yield each
        elif isinstance(each, _IMPORT) or (isinstance(each, _ASSIGNMENT) and has_definitions):
            yield each


def _header(owner: ast.stmt, stub: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    """Empty the stub and move it to the end of its owner. Return the text up to where the stub's body begins."""
    stub.body = [ast.Pass()]
    if isinstance(owner, ast.ClassDef):
        owner.body = [each for each in owner.body if each is not stub] + [stub]
    return ast.unparse(owner).rpartition("\n")[0]


def _unparsed(statements: Iterable[ast.stmt]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(ast.unparse, statements)))
