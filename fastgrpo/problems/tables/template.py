"""Fills `task.prompt_template`, which is sandboxed Jinja over a row's columns."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fastgrpo.core import UserError
from fastgrpo.core.pictures import Picture
from fastgrpo.problems.tables.table import unpacked

# Two unlike values. A template that only wraps its column prints both between the same texts.
_SLOT = "SLOT7f3a"
_OTHER_TEXT = "a Longer text,\nof 2 lines? " * 20 + "end"


class PromptTemplate:
    def __init__(self, source: str) -> None:
        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_check_printable)
        jinja.globals.update(zip=zip, enumerate=enumerate)
        try:
            tree = jinja.parse(source)
            self.variables = sorted(meta.find_undeclared_variables(tree))
            self._template = jinja.from_string(source)
        except TemplateSyntaxError as error:
            raise UserError(f"task.prompt_template, line {error.lineno}: {error.message}") from error
        self.builtins = sorted(_names([tree]) & jinja.globals.keys())  # such as `range`, which a column replaces
        looped = [loop.iter for loop in tree.find_all(nodes.For)]
        filtered = [each for each in tree.find_all(nodes.Filter) if each.name in ("join", "first", "last", "map")]
        # In a CSV file, the columns that it uses as lists or dicts are text, and have to be parsed.
        self._containers = _names([*looped, *filtered, *tree.find_all((nodes.Getattr, nodes.Getitem))])
        if not (self.variables or self.builtins):
            raise UserError("task.prompt_template names no column. Put each in double braces: {{ question }}.")

    def fill(self, values: Mapping[str, Any]) -> str:
        """Render the template. Raises ValueError for a row that it cannot use."""
        values = {name: unpacked(cell) if name in self._containers else cell for name, cell in values.items()}
        try:
            return self._template.render(values)
        except Exception as error:  # a template can raise whatever Python can
            raise ValueError(f"task.prompt_template failed: {str(error).rstrip('.')}") from error

    def around_its_column(self) -> tuple[str, ...] | None:
        """Return the texts between which it prints its one column. None if it has several, or does more with it."""
        if len(self.variables) == 1:
            with suppress(ValueError):
                around = self.fill({self.variables[0]: _SLOT}).split(_SLOT)
                if len(around) > 1 and self.fill({self.variables[0]: _OTHER_TEXT}) == _OTHER_TEXT.join(around):
                    return tuple(around)
        return None


def _names(trees: list[nodes.Node]) -> set[str]:
    return {node.name for node in nodes.List(trees).find_all(nodes.Name)}


def _check_printable(value: Any) -> Any:
    if inspect.isroutine(value) or inspect.isclass(value):
        raise ValueError("it prints a function. Write a key such as items as column['items']")
    if value is None or value != value:  # NaN
        raise ValueError("a value that it prints is missing. Fill it in, or test for it with {% if column %}")
    if isinstance(value, list) and value and isinstance(value[0], Picture):
        return "".join(map(str, value))
    return value
