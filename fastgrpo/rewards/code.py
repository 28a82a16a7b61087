"""Judges code by its unit tests, in the sandbox."""

import json
import math
import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from fastgrpo import sandbox
from fastgrpo.rewards import code_layouts
from fastgrpo.rewards.code_layouts import Case
from fastgrpo.rewards.starter import BLOCK, Starter

_DEFINITION = re.compile(r"^(?:async def|def|class) (?![Tt]est)(\w+)", re.MULTILINE)
_IMPORTS = re.compile(r"(?:(?:import|from) .*\s*)+")
# It reads and prints. One that sets its own stdin is a demonstration.
_WHOLE_PROGRAM = re.compile(
    r"(?=.*(?:\binput\(|\bstdin\b|\bopen\(0))(?=.*\b(?:print|write)\()(?!.*\bstdin *= *(?:io\.)?StringIO)", re.DOTALL
)
_DECLARATION = re.compile(
    r"^(?:(?:@.*\n)*(?:async def|def|class|import|from) |\w+ = [-\d *+.e]+$).*(?:\n(?![\w@]).*)*", re.MULTILINE
)
_DECIMAL = re.compile(r"-?\d+\.\d+(?:[eE][-+]?\d+)?")
_TOLERANCE = 1e-6  # absolute or relative, as contests allow


@dataclass(frozen=True)
class Tests:
    COLUMNS: ClassVar = (
        "entry_point", "fn_name", "func_name", "metadata", "prompt", "starter_code", "test_imports", "test_setup_code",
        "code",
    )  # fmt: skip
    """The columns that the public data sets keep beside their tests."""

    statements: tuple[str, ...] = ()  # Python that uses what the solution defines
    cases: tuple[Case, ...] = ()
    entry_point: str | None = None  # what `check` gets, or what the cases call; without it they run a whole program
    starter: Starter = field(default_factory=Starter)
    defined: tuple[str, ...] = ()  # the functions of the row's own solution

    @classmethod
    def read(cls, cell: Any, entry_point: str | None = None, *, shown: Any = None, **row: Any) -> "Tests":
        """Read a cell's tests, given its row's `COLUMNS` and the prompt that is `shown`. Raises ValueError for none."""
        items, named = code_layouts.unwrap(cell)
        named = named or code_layouts.function_name(row)
        name = entry_point or named
        starter = Starter.read([row.get("prompt"), shown, row.get("starter_code")], name)
        if not isinstance(items[0], str):
            is_stubbed = entry_point and starter.header
            function = code_layouts.called_function(items, starter.name if is_stubbed else named, starter.name)
            cases = code_layouts.read_cases(items, are_calls=bool(function))
            if not function:
                return cls(cases=cases)
            return cls(cases=cases, entry_point=function, starter=replace(starter, name=function).with_usual_imports())
        setup = [*code_layouts.sources(row.get("test_imports")), *code_layouts.sources(row.get("test_setup_code"))]
        starter, setup = starter.with_setup(setup)
        return cls(
            statements=code_layouts.read_statements([*setup, *items], name),
            entry_point=name,
            starter=starter.with_usual_imports() if starter.is_method else starter,
            defined=tuple(re.findall(r"(?m)^def (\w+)", str(row.get("code")))),
        )

    def pass_on(self, code: str, limits: sandbox.Limits) -> bool:
        """Return whether the code passes all of these tests."""
        solution = self.starter.solution(code)
        if self.statements:
            suite = sandbox.Suite(self.statements, self.entry_point, self.starter.helpers, self.defined)
            return sandbox.passes(solution, suite, limits)
        longest = max(max(map(len, case.outputs)) for case in self.cases)
        limits = replace(limits, output_bytes=limits.output_bytes + 2 * longest)
        if self.entry_point:
            return all(_function_passes(solution, case, limits) for case in self.cases)
        program = re.sub(r"""(["'])/dev/stdin\1""", "0", code.strip())  # the sandbox has no such file
        return all(_program_passes(program, case, limits) for case in self.cases)


class UnitTests:
    """A reward function: 1 where the completion's code passes all the tests in its row's `column`, and else 0."""

    def __init__(self, column: str = "tests", seconds: float = 5, megabytes: int = 512) -> None:
        sandbox.check()
        self.__name__ = type(self).__name__
        self._column = column
        self._limits = sandbox.Limits(math.ceil(seconds), int(megabytes))

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float]:
        beside = {name: columns[name] for name in Tests.COLUMNS if columns.get(name)}
        if columns.get("prompts"):
            beside["shown"] = columns["prompts"]
        tests = []
        for row, cell in enumerate(code_layouts.column(columns, self._column)):
            tests.append(Tests.read(cell, **{name: cells[row] for name, cells in beside.items()}))
        texts = [each if isinstance(each, str) else each[-1].get("content") or "" for each in completions]
        codes = [extract_code(text) for text in texts]
        return [float(passed) for passed in run_tests(codes, tests, self._limits)]


def run_tests(codes: Sequence[str | None], tests: Sequence[Tests], limits: sandbox.Limits) -> list[bool]:
    """Return whether each piece of code passes its tests. Equal pairs run once."""
    pairs = list(zip(codes, tests, strict=True))
    with ThreadPoolExecutor(sandbox.WORKERS) as pool:
        runs = {(code, own): pool.submit(own.pass_on, code, limits) for code, own in dict.fromkeys(pairs) if code}
        try:
            return [runs[code, own].result() if code else False for code, own in pairs]
        finally:
            pool.shutdown(cancel_futures=True)


def extract_code(text: str) -> str | None:
    """Return the last Python block that is more than an example, after the blocks that it needs, or else all text."""
    text = text.replace("\r\n", "\n").rpartition("</think>")[2].partition("<think>")[0]
    text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    found = [(language.lower(), _trimmed(body)) for language, body in BLOCK.findall(text)]
    labelled = [body for language, body in found if language in ("py", "python", "python3")]
    blocks = labelled or [body for language, body in found if not language]
    if not blocks:
        return _trimmed(text) or None
    programs = [block for block in blocks if not _IMPORTS.fullmatch(block)] or blocks
    solutions = [each for each in programs if _DEFINITION.search(each) or _WHOLE_PROGRAM.match(each)]
    last = solutions[-1] if solutions else programs[0]
    needed = _needed_by(last, blocks[: blocks.index(last)])
    if any(map(_DEFINITION.search, needed)) and not _DEFINITION.search(last):  # it may only show them in use
        last = f'if __name__ == "__main__":\n{textwrap.indent(last, "    ")}'
    return "\n".join([*needed, last]) or None


def _needed_by(code: str, earlier: Sequence[str]) -> list[str]:
    """Return the blocks that only import, and the latest to define each name that the code lacks.

    Code that defines nothing also gets the latest block that does.
    """
    needed: list[str] = []
    for block in reversed(earlier):
        if _WHOLE_PROGRAM.match(block):  # all but its definitions, imports and constants would use up the input
            block = "\n".join(_DECLARATION.findall(block))
        so_far = "\n".join([*needed, code])
        defined = set(_DEFINITION.findall(so_far))
        offered = set(_DEFINITION.findall(block))
        lacking = set(re.findall(r"(?<![\w.])\w+", so_far)) - defined
        if _IMPORTS.fullmatch(block) or offered & lacking or (offered and not defined):
            needed.insert(0, block)
    return needed


def _trimmed(code: str) -> str:
    """Dedent the code. The first line stays indented if a later one is not: it begins a function's body."""
    return textwrap.dedent(code).lstrip("\n").rstrip()


def _program_passes(code: str, case: Case, limits: sandbox.Limits) -> bool:
    result = sandbox.run(code, case.input, limits, inline_threads=True)
    printed, expected = (text.rstrip().lstrip("\n").splitlines() for text in (result.stdout, case.outputs[0]))
    return result.status == 0 and len(printed) == len(expected) and all(map(_is_same_line, printed, expected))


def _is_same_line(printed: str, expected: str) -> bool:
    if printed.rstrip() == expected.rstrip():
        return True
    words, wanted = printed.split(), expected.split()
    return bool(_DECIMAL.search(expected)) and len(words) == len(wanted) and all(map(_is_same_word, words, wanted))


def _is_same_word(printed: str, expected: str) -> bool:
    try:
        return _is_same(float(printed), float(expected)) if _DECIMAL.fullmatch(expected) else printed == expected
    except ValueError:
        return False


def _function_passes(solution: sandbox.Solution, case: Case, limits: sandbox.Limits) -> bool:
    result = sandbox.call(solution, case.input, limits)
    try:
        value = json.loads(result.stdout)
        return result.status == 0 and any(_is_same(value, json.loads(output)) for output in case.outputs)
    except (ValueError, RecursionError, OverflowError):
        return False


def _is_same(value: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(value, int | float):
        return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    if isinstance(expected, list) and isinstance(value, list):
        return len(value) == len(expected) and all(map(_is_same, value, expected))
    return bool(value == expected)
