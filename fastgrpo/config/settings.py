"""Turns flags and `--set KEY=VALUE` into settings: values by dotted key."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fastgrpo.config import yaml_files
from fastgrpo.config.schema import Config
from fastgrpo.config.validation import fields_at
from fastgrpo.core import UserError, secrets

# A stop text such as `Question:` or `[END]` is no YAML, unless it is quoted or plainly a list.
_STOP_AS_YAML = re.compile(r"""null|["'].*|\[(.*["',].*)?\]""")


def with_flags(flags: Mapping[str, Any], settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the flags that were given, and then the settings, which win."""
    given = {key: value for key, value in flags.items() if value is not None}
    return {**given, **(settings or {})}


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(f"--set takes KEY=VALUE, such as train.steps=100, not '{assignment}'.")
        settings[key] = _parse_value(key, text)
    return settings


def as_assignments(settings: Mapping[str, Any]) -> list[str]:
    """Return the texts from which `parse_settings` gives these settings."""
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def without_secrets(assignments: Mapping[str, str]) -> dict[str, str]:
    """Return the texts, by key, with a placeholder for each secret, which a command fills from the environment."""
    values = parse_settings(f"{key}={text}" for key, text in assignments.items())
    shown = dict(assignments)
    for key, hidden in secrets.withheld(values).items():
        if hidden != values[key]:
            shown[key] = hidden if values[key] == assignments[key] else json.dumps(hidden)
    return shown


def _parse_value(key: str, text: str) -> Any:
    """Read the text as YAML, unless the key takes text: that gets what was typed."""
    if key == "rollout.stop" and not _STOP_AS_YAML.fullmatch(text):
        return text.replace(r"\n", "\n").replace(r"\t", "\t")
    *section, name = key.split(".")
    field = fields_at(Config, section).get(name)
    takes_text = field is not None and field.annotation in (str, str | None)
    if takes_text and text != "null":
        return text
    return yaml_files.parse(text, f"--set {key}")
