"""Validates content against a schema, and explains the first mistake in one line."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from fastgrpo.core import UserError, secrets, suggest

Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], content: Any, origin: str = "") -> Schema:
    secrets.split(content)  # from here on, errors and logs hide them
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        reason = _explain(schema, first)
        raise UserError(f"{origin}: {reason}" if origin else reason) from None


def fields_at(schema: type[BaseModel], path: Iterable[str | int]) -> dict[str, Any]:
    """Return the fields of the section at `path`, or none where that is not a section."""
    fields = schema.model_fields
    for name in path:
        if isinstance(name, str):  # a number is a place in a list
            annotation = fields[name].annotation if name in fields else None
            inner = get_args(annotation)  # as in list[RewardConfig]
            fields = getattr(inner[0] if inner else annotation, "model_fields", {})
    return fields


def _explain(schema: type[BaseModel], error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. {_suggest_key(schema, key, error['loc'])}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}." if key else f"{error['ctx']['error']}."
    problem = "should hold 'key: value' lines" if error["type"] == "model_type" else error["msg"]
    return f"{key} {problem.removeprefix('Input ')}, but is {error['input']!r:.80}."


def _suggest_key(schema: type[BaseModel], key: str, path: Iterable[str | int]) -> str:
    """Suggest the same name in another section, or else a similar name in this one."""
    *section, name = path
    for other in schema.model_fields:
        if name in fields_at(schema, [other]):
            return f"Did you mean '{other}.{name}'?"
    prefix = "".join(f"{step}." for step in section)
    return suggest(key, [prefix + field for field in fields_at(schema, section)])
