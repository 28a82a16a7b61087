"""A stored config has placeholders for its secrets. This puts the secrets back, for a command that needs them."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fastgrpo.config.schema import Config
from fastgrpo.core import UserError, secrets

_of_runs: dict[Path, dict[str, str]] = {}


def keep_secrets(run: Path, config: Config) -> None:
    """Keep the secrets in this process, so that a notebook can evaluate the run that it has trained."""
    _of_runs[run.resolve()] = secrets.split(config.model_dump(mode="json"))[1]


def without_secrets(run: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config with placeholders. An earlier release stored the secrets; those are kept for the run."""
    sections, found = secrets.split({name: section for name, section in content.items() if name != "provenance"})
    _of_runs.setdefault(run.resolve(), {}).update(found)
    return {**content, **sections}


def with_secrets(config: Config, run: Path | None = None, *, needs_task: bool = True) -> Config:
    """Return the config with each placeholder filled, by what is kept for `run` or else from the environment."""
    given = dict(os.environ)
    if run:
        given.update(_of_runs.get(run.resolve(), {}))
    missing: list[str] = []

    def fill(text: str) -> str:
        for variable in secrets.PLACEHOLDER.findall(text):
            if given.get(variable):
                secrets.remember(given[variable])
                text = text.replace(f"${{{variable}}}", given[variable])
            else:
                missing.append(variable)
        return text

    filled = {name: _map_texts(section, fill) for name, section in config if needs_task or name != "task"}
    if missing:
        raise UserError(
            f"A secret is never stored, so this config only names it. Set the environment's {' and '.join(missing)}, "
            "or give that setting again, as with --task or --set."
        )
    return config.model_copy(update=filled)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return the value with `change` applied to each text in it."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_texts(each, change) for each in value]
    if isinstance(value, dict):
        return {key: _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, BaseModel):
        # An update counts as set, and a part of a mix inherits only the keys that are not.
        updates = {key: _map_texts(getattr(value, key), change) for key in value.model_fields_set}
        return value.model_copy(update=updates)
    return value
