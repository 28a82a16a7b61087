"""Gives a call's arguments the types that the tool's schema declares. A parser can only guess them from the text."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

Schemas = Sequence[Mapping[str, Any]]
_SCALAR_TYPES = {type(None): ["null"], bool: ["boolean"], int: ["integer", "number"], float: ["number"]}


def verbatim_grammar(grammar: Any) -> Any | None:
    """Return a response template that leaves each value as written, if calls have them unquoted between tags."""
    calls = grammar["fields"]["tool_calls"]
    settings = calls.get("content_args", {})
    is_quoted = "string_delims" in settings.get("value_parser", {}).get("args", {})
    if calls.get("content") != "xml-inline" or is_quoted:
        return None
    # One line end on each side is the template's. Any other white space is the value's, such as a line's indent.
    pattern = settings["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
    verbatim = deepcopy(grammar)
    verbatim["fields"]["tool_calls"]["content_args"] = {"tag_pattern": pattern}
    return verbatim


def parameters(name: str, tools: Schemas) -> Mapping[str, Any]:
    """Return the schema of each parameter of the named tool."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    return functions.get(name, {}).get("parameters", {}).get("properties", {})


def typed(value: Any, schema: Any, written: str | None = None) -> Any:
    """Convert a parsed value to a type that the schema allows, if possible. `written` is its text, where known."""
    if not isinstance(schema, Mapping):
        return value
    types = _declared_types(schema)
    if isinstance(value, list) and "array" in types:
        return [typed(each, schema.get("items")) for each in value]
    if isinstance(value, dict) and "object" in types:
        schemas = schema.get("properties", {})
        others = schema.get("additionalProperties")
        return {key: typed(each, schemas.get(key, others)) for key, each in value.items()}
    is_whole_float = isinstance(value, float) and value.is_integer()
    if is_whole_float and "integer" in types and "number" not in types:
        return int(value)
    if "string" not in types or types.intersection(_SCALAR_TYPES.get(type(value), ())):
        return value
    if written is not None:
        return written
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _declared_types(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for choice in schema.get("anyOf", ()):
        types |= _declared_types(choice)
    return types | {"null"} if schema.get("nullable") else types
