"""Combines defaults, files, flags and single settings into one config. Later layers win."""

from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fastgrpo import hardware
from fastgrpo.config import presets, yaml_files
from fastgrpo.config.fields import Location
from fastgrpo.config.schema import Config
from fastgrpo.config.task import TaskConfig
from fastgrpo.errors import UserError, suggest

FORMAT_VERSION = 1

Layer = dict[str, Any]
Reference = str | Path | Mapping[str, Any]
Schema = TypeVar("Schema", bound=BaseModel)


def load_config(
    config: Reference | None = None,
    task: Reference | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Config:
    """`config` and `task` are a preset's name, a file or its content; `settings` maps dotted keys to values."""
    layers = [*_hardware_defaults()]
    if config is not None:
        layers.append(dict(config) if isinstance(config, Mapping) else _read(presets.find("configs", config)))
    if task is not None:
        layers.append(_task_layer(task))
    merged = reduce(_overlay, layers)
    for key, value in (settings or {}).items():
        merged = _assign(merged, key, value)
    return validate(Config, merged)


def with_flags(flags: Mapping[str, Any], settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """The flags that were given, and then the settings, which win."""
    return {key: value for key, value in flags.items() if value is not None} | dict(settings or {})


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """The values of `--set KEY=VALUE`. A key that takes text gets what was typed."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(f"--set takes KEY=VALUE, such as train.steps=100, not '{assignment}'.")
        *section, name = key.split(".")
        field = _fields(Config, section).get(name)
        is_text = (
            field is not None and field.annotation in (str, str | None, Location | None) and value != "null"
        )
        settings[key] = value if is_text else yaml_files.parse(value, f"--set {key}")
    return settings


def validate(schema: type[Schema], content: Any, origin: str = "") -> Schema:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise UserError(f"{origin}: " * bool(origin) + _explain(schema, first)) from None


def _hardware_defaults() -> list[Layer]:
    if not hardware.has_nvidia_gpu():
        return [_read(presets.find("configs", "cpu"))]
    gpu = _read(presets.find("configs", "gpu"))
    if hardware.is_installed("unsloth"):
        return [gpu]
    return [gpu, {"model": {"load_in_4bit": False}, "train": {"optimizer": "adamw"}}]


def _read(path: Path) -> Layer:
    layer = yaml_files.read_mapping(path)
    version = layer.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which this fastgrpo cannot read. Upgrade it.")
    layer.pop("provenance", None)
    return layer


def _task_layer(task: Reference) -> Layer:
    if isinstance(task, str) and task not in presets.shipped("tasks") and not presets.looks_like_path(task):
        return {"task": {"name": task}}
    layer = dict(task) if isinstance(task, Mapping) else _read(presets.find("tasks", task))
    is_bare_section = "task" not in layer and layer.keys() & TaskConfig.model_fields.keys()
    return {"task": layer} if is_bare_section else layer


def _overlay(below: Layer, above: Layer) -> Layer:
    """Sections merge key by key. A key's value, `task.params` included, is replaced whole."""
    merged = dict(below)
    for name, section in above.items():
        if name == "task" and isinstance(section, str):
            section = {"name": section}
        kept = merged.get(name)
        if isinstance(section, Mapping) and isinstance(kept, Mapping):
            merged[name] = _overlay_task(kept, section) if name == "task" else {**kept, **section}
        elif section is not None or name not in merged:
            merged[name] = section
    return merged


def _overlay_task(below: Mapping[str, Any], above: Mapping[str, Any]) -> Layer:
    """One task's params mean nothing to another, so naming a new task drops them."""
    name = above.get("name", "mix" if above.get("mix") else below.get("name"))
    if name != below.get("name"):
        below = {key: value for key, value in below.items() if key not in ("label", "params", "mix")}
    return {**below, **above, "name": name}


def _assign(config: Layer, key: str, value: Any) -> Layer:
    layer = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
    if key.startswith("task.params.") and isinstance(config["task"], Mapping):
        params = config["task"].get("params")
        layer["task"]["params"] = {
            **(params if isinstance(params, Mapping) else {}),
            **layer["task"]["params"],
        }
    return _overlay(config, layer)


def _fields(schema: type[BaseModel], path: Iterable[str | int]) -> dict[str, Any]:
    """The fields of the section at `path`, or none where that is not a section."""
    fields = schema.model_fields
    for name in (step for step in path if isinstance(step, str)):
        annotation = fields[name].annotation if name in fields else None
        fields = getattr((*get_args(annotation), annotation)[0], "model_fields", {})
    return fields


def _explain(schema: type[BaseModel], error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        *section, name = error["loc"]
        elsewhere = [f"{other}.{name}" for other in schema.model_fields if name in _fields(schema, [other])]
        beside = [".".join(map(str, [*section, field])) for field in _fields(schema, section)]
        hint = f"Did you mean '{elsewhere[0]}'?" if elsewhere else suggest(key, beside)
        return f"Unknown key '{key}'. {hint}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] == "value_error":
        return f"{key}: " * bool(key) + f"{error['msg'].removeprefix('Value error, ')}."
    problem = "should hold 'key: value' lines" if error["type"] == "model_type" else error["msg"]
    return f"{key} {problem.removeprefix('Input ')}, but is {error['input']!r:.80}."
