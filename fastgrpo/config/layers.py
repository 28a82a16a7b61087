"""Reads what `--config` and `--task` refer to, as layers of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastgrpo.config import presets, yaml_files
from fastgrpo.config.earlier import migrated
from fastgrpo.config.objects import is_dataset, names_function
from fastgrpo.config.references import anchored, names_data
from fastgrpo.config.schema import Config
from fastgrpo.config.sources import Kind, Source
from fastgrpo.config.task import HOSTED, TaskConfig
from fastgrpo.core import UserError, hardware

FORMAT_VERSION = 1
GPU_RECIPES = ("gpu", "gpu-5e-6", *hardware.RECIPES)
# A file that is given by its path is the user's, but for these: a run that began on their earlier values must resume.
_TUNED_RECIPES = (*GPU_RECIPES, "cpu-sums", "cpu-needle")

Reference = str | Path | Mapping[str, Any]  # a preset's name, a file or its content


@dataclass(frozen=True)
class Layer:
    source: Source
    values: dict[str, Any] = field(default_factory=dict)  # the sections, as a YAML file has them
    recipes: Mapping[str, str] = field(default_factory=dict)  # for a task: the recipe that it names for each device


def read_recipe(recipe: Reference) -> list[Layer]:
    """Return the recipe's layer, after those of any task preset that it starts from."""
    if isinstance(recipe, Mapping):
        return _with_preset(Layer(Source("a dict", Kind.USER), dict(recipe)))
    path = presets.find("configs", recipe)
    is_tuned_recipe = path.stem in _TUNED_RECIPES and path.resolve().parent == presets.folder("configs")
    if recipe == "cpu" or recipe in GPU_RECIPES:
        kind = Kind.DEFAULTS
    elif presets.is_name("configs", recipe) or is_tuned_recipe:
        kind = Kind.RECIPE
    else:
        kind = Kind.USER
    return _with_preset(Layer(Source(path.name, kind), anchored(_read_file(path), path.parent)))


def read_task(task: Reference) -> list[Layer]:
    """Return the task's layer, after those of any preset that it starts from."""
    return _with_preset(_task_layer(task, Source("--task", Kind.USER)))


def _task_layer(task: Any, source: Source) -> Layer:
    """Tell what kind of thing `task` refers to, and return its layer."""
    if isinstance(task, Mapping):
        is_dataset_dict = task.keys() & {"train", "test"} and all(map(is_dataset, task.values()))
        if not is_dataset_dict:
            return _task_content(dict(task), source, Path())
    if not isinstance(task, str | Path) or names_data(task, Path()):
        return Layer(source, {"task": {"data": task}})
    if isinstance(task, str):
        if task.startswith(HOSTED):
            return Layer(source, {"task": {"environment": task}})
        if names_function(task):
            return Layer(source, anchored({"task": {"name": task}}, Path()))
        if not presets.is_name("tasks", task) and not presets.looks_like_path(task):
            return Layer(source, {"task": {"name": task}})
    return _task_file(task)


def _task_file(reference: str | Path) -> Layer:
    path = presets.find("tasks", reference)
    kind = Kind.PRESET if presets.is_name("tasks", reference) else Kind.USER
    layer = _task_content(_read_file(path), Source(path.name, kind), path.parent)
    return replace(layer, values=anchored(layer.values, path.parent))


def _task_content(content: dict[str, Any], source: Source, folder: Path) -> Layer:
    """Return the layer of a task's file or dict, where the keys of the `task` section may stand at the top."""
    recipes = _parse_recipes(content.pop("recipe", None) or {}, source, folder)
    if "task" not in content and content.keys() & TaskConfig.model_fields.keys():
        content["task"] = {key: content.pop(key) for key in list(content) if key not in Config.model_fields}
    return Layer(source, content, recipes)


def _parse_recipes(recipes: Any, source: Source, folder: Path) -> dict[str, str]:
    if not isinstance(recipes, Mapping) or not recipes.keys() <= {"cpu", "gpu"}:
        raise UserError(f"{source.name}: recipe should name one for cpu or gpu, as in 'recipe: {{cpu: cpu-sums}}'.")
    parsed = {}
    for device, recipe in recipes.items():
        name = str(recipe)
        parsed[device] = str(folder / Path(name).expanduser()) if presets.looks_like_path(name) else name
    return parsed


def _with_preset(layer: Layer, seen: tuple[Path, ...] = ()) -> list[Layer]:
    """Return the layer after the preset that it starts from, by `task: NAME` or `task: {preset: NAME, ...}`."""
    task = layer.values.get("task")
    if isinstance(task, str):
        below = _with_preset(_task_layer(task, layer.source), seen)
        own_keys = None
    elif isinstance(task, Mapping) and "preset" in task:
        preset = str(task["preset"])
        path = presets.find("tasks", preset).resolve()
        if path in seen:
            raise UserError(f"task.preset: {path} starts from itself.")
        below = _with_preset(_task_file(preset), (*seen, path))
        own_keys = {key: value for key, value in task.items() if key != "preset"}
    else:
        return [layer]
    return [*below, replace(layer, values={**layer.values, "task": own_keys})]


def _read_file(path: Path) -> dict[str, Any]:
    content = yaml_files.read_mapping(path)
    version = content.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which this fastgrpo cannot read. Upgrade it.")
    is_from_a_run = content.pop("provenance", None) is not None
    return migrated(content) if is_from_a_run else content
