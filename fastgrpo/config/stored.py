"""Gives a resumed run its stored config in place of the shipped layers, which may have been tuned since it began."""

from collections.abc import Mapping
from typing import Any

from fastgrpo.config import presets
from fastgrpo.config.minutes import NO_CEILING
from fastgrpo.config.schema import Config
from fastgrpo.config.sources import Kind, Origin, Source, sources_of
from fastgrpo.config.task import HARDER_SUMS, PROBLEM_KEYS, TaskConfig
from fastgrpo.config.validation import validate
from fastgrpo.core import UserError

_RUN = Source("the run's config", Kind.RUN)
# The folder may be someone else's, so only the command can have data sent out or a model's code run.
_NEVER_STORED = ("tracking.", "hub.", "rollout.servers", "model.trust_remote_code")


def with_stored_values(config: Config, stored: Mapping[str, Any], *, names_recipe: bool) -> Config:
    """Return the config with the run's value for each key that the user did not set.

    A command for another recipe or task keeps its config, which is then refused with a list of the differences.
    """
    recipe = stored.get("provenance", {}).get("recipe")
    try:
        is_same_task = config.task.title == validate(TaskConfig, stored["task"]).title
        if recipe is None:  # older runs did not store it
            is_same_recipe = is_same_task and config.model.name == stored["model"].get("name")
        else:
            is_same_recipe = recipe == config.origin.recipe
        names_another_task = _names_task(config) and not is_same_task
        names_another_recipe = names_recipe and not is_same_recipe
        if not (names_another_task or names_another_recipe):
            return _merge(config, stored, recipe)
    except UserError as error:  # the user's values and the run's cannot stand together
        if str(error).startswith("eval."):  # these may differ from the run's, so no later check would refuse them
            raise
    return config


def _names_task(config: Config) -> bool:
    sources = [config.origin.sources.get(f"task.{key}") for key in ("name", *PROBLEM_KEYS)]
    return any(source and source.kind in (Kind.PRESET, Kind.USER) for source in sources)


def _merge(config: Config, stored: Mapping[str, Any], recipe: str | None) -> Config:
    content = config.content()
    sources = dict(config.origin.sources)
    kept = []
    for section, values in content.items():
        for name, value in values.items():
            key = f"{section}.{name}"
            if name not in stored.get(section, {}) or not _takes_stored_value(config, key, value, stored):
                continue
            values[name] = stored[section][name]
            # An entry that was set on its own, as by `--set task.params.NAME=VALUE`, lies on top.
            for entry_key in sources_of(config.origin.sources, key).keys() - {key}:
                entry = entry_key.removeprefix(f"{key}.")
                values[name] = {**values[name], entry: value[entry]}
            sources[key] = _RUN
            # `auto` is stored as the precision that it chose, which is no news.
            is_open_length = key == "train.steps" and values[name] == NO_CEILING  # nor is this, under train.minutes
            if values[name] != value and key != "model.dtype" and not is_open_length:
                kept.append(key)
    return validate(Config, content).with_origin(Origin(recipe, sources, tuple(kept)))


def _takes_stored_value(config: Config, key: str, value: Any, stored: Mapping[str, Any]) -> bool:
    if key.startswith(_NEVER_STORED):
        return False
    if key == "task.params" and config.task.finds_difficulty and stored["task"].get("params") in HARDER_SUMS:
        return True  # the user left the difficulty open, and the run has found it
    source = config.origin.sources.get(key)
    if key == "model.backend" and source and source.kind is Kind.DERIVED:
        return False  # replicas or shards have been added
    if source and source.kind is Kind.PRESET:
        # A preset's files move with the installation. The run's digests tell whether they have changed.
        return str(presets.folder("tasks")) not in str(value)
    return not (source and source.kind is Kind.USER)
