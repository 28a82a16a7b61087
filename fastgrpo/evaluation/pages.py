"""Fills the HTML templates. Every value is escaped, so a model's text stays text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fastgrpo.evaluation import table


def render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(values)
    return page.encode("utf-8", "replace").decode()  # JSON can hold half a surrogate pair, and UTF-8 cannot


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fastgrpo.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["table"] = table
    return environment
