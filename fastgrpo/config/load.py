"""Builds the config of a run from layers, in one pass. Later layers win:

1. the device's defaults: configs/cpu.yaml or configs/gpu.yaml;
2. the recipe: `--config`, or without it, the one that the task's file names;
3. the task: `--task`;
4. the flags `--model` and `--steps`;
5. `--set KEY=VALUE`.

layers.py reads a layer, and merging.py lays it over the others. derived.py has the few values that follow from others:
`without_unsloth` amends the defaults, `environment_as_task` drops the default task before validation, and the
remaining rules come after it. When a run is resumed, stored.py puts its config in place of what the user did not give.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastgrpo.config import derived
from fastgrpo.config.layers import Reference, read_recipe, read_task
from fastgrpo.config.merging import Merged
from fastgrpo.config.references import anchored
from fastgrpo.config.schema import Config
from fastgrpo.config.secrets import with_secrets
from fastgrpo.config.sources import Kind, Origin, Source
from fastgrpo.config.task import PROBLEM_KEYS
from fastgrpo.config.validation import validate
from fastgrpo.core import hardware

_DEFAULT_TASK = "chain_sum"
_FLAG_NAMES = {"model.name": "--model", "train.steps": "--steps"}


def load_training_config(
    config: Reference | None,
    task: Reference | None,
    settings: Mapping[str, Any],
    flags: Mapping[str, Any] | None = None,
) -> Config:
    """Return the config that `fastgrpo train` takes. Without `config`, the task's file may name the recipe."""
    if config is None:
        config = _recipe_of_task(task, settings)
    return with_secrets(load_config(config, task, settings, flags))


def load_config(
    config: Reference | None = None,
    task: Reference | None = None,
    settings: Mapping[str, Any] | None = None,
    flags: Mapping[str, Any] | None = None,
) -> Config:
    """Merge the layers, and return the validated config. Its `origin` tells where each value came from.

    `config` and `task` are a preset's name, a file or its content. `settings` and `flags` have dotted keys.
    """
    defaults = read_recipe(_device())
    recipe = [] if config is None else read_recipe(config)
    task_layers = [] if task is None else read_task(task)

    merged = Merged()
    for layer in [*defaults, derived.without_unsloth(), *recipe, *task_layers]:
        merged.add(layer)
    for key, value in (flags or {}).items():
        if value is not None:
            merged.add_setting(key, value, Source(_FLAG_NAMES[key], Kind.USER))
    for key, value in (settings or {}).items():
        merged.add_setting(key, value, Source("--set", Kind.USER))
    derived.environment_as_task(merged)

    # A file's paths are already absolute. Those that were typed are relative to the working folder.
    resolved = validate(Config, anchored(merged.values, Path()))
    resolved = derived.apply_rules(resolved, merged)
    source = (recipe or defaults)[-1].source
    recipe_name = source.name if source.kind is Kind.USER else source.name.removesuffix(".yaml")
    return resolved.with_origin(Origin(recipe_name, merged.sources))


def _device() -> str:
    return "gpu" if hardware.has_nvidia_gpu() else "cpu"


def _recipe_of_task(task: Reference | None, settings: Mapping[str, Any]) -> str | None:
    """Return the recipe that the task's file names for this device, as in `recipe: {cpu: cpu-sums}`."""
    # A file comes after the preset that it starts from, and wins.
    for layer in reversed(read_task(_DEFAULT_TASK if task is None else task)):
        if layer.recipes:
            own_keys = layer.values.get("task")
            if _chooses_another_task(settings, own_keys if isinstance(own_keys, Mapping) else {}):
                return None  # the recipe was made for the file's task
            return layer.recipes.get(_device())
    return None


def _chooses_another_task(settings: Mapping[str, Any], task: Mapping[str, Any]) -> bool:
    """Return whether `--set` swaps the task for another, where most settings only adjust it."""
    replaces_section = "task" in settings
    renames = settings.get("task.name") not in (None, task.get("name"))
    # `--set task.data=FILE` replaces a generated task, but is only new rows for a task that already has data.
    new_keys = [key for key in PROBLEM_KEYS if key not in task]
    changes_kind = any(settings.get(f"task.{key}") is not None for key in new_keys)
    return replaces_section or renames or changes_kind
