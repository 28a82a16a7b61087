"""Lays one layer over others, and remembers which layer set each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastgrpo.config.earlier import renamed
from fastgrpo.config.layers import Layer
from fastgrpo.config.references import is_data_file, is_folder
from fastgrpo.config.sources import Kind, Source, sources_of
from fastgrpo.config.task import GYM_KEYS, TABLE_KEYS

_GAME_KEYS = ("environment", "environment_factory", "max_concurrent", "success_reward")
_ENTRY_PREFIXES = ("task.params.", "prompt.template_args.")


class Merged:
    """The layers so far, as one. The values are not validated yet."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.layers: dict[str, Layer] = {}  # by dotted key, the layer that set it

    @property
    def sources(self) -> dict[str, Source]:
        return {key: layer.source for key, layer in self.layers.items()}

    def section(self, name: str) -> Mapping[str, Any]:
        """Return a section's values. Anything but a mapping counts as empty here, and validation refuses it."""
        section = self.values.get(name)
        return section if isinstance(section, Mapping) else {}

    def is_set_by(self, key: str, *kinds: Kind) -> bool:
        return any(source.kind in kinds for source in sources_of(self.sources, key).values())

    def add(self, layer: Layer) -> None:
        """Merge a layer, key by key. A key's value, `task.params` included, is replaced whole."""
        for name, section in renamed(layer.values).items():
            if name == "task" and isinstance(section, str):
                section = {"name": section}
            if isinstance(section, Mapping):
                if name == "train" and "steps" in section:
                    section = {"epochs": None, **section}  # or an earlier layer's epochs would decide the steps
                self._merge_section(name, section)
                for key in section:
                    self.record(f"{name}.{key}", layer)
            elif section is not None or name not in self.values:
                self.values[name] = section

    def add_setting(self, key: str, value: Any, source: Source) -> None:
        """Merge a single setting. Unlike a layer's value, it changes as little beside itself as it can."""
        layer = Layer(source, _nested(key, value))
        task = self.section("task")
        if key.startswith(_ENTRY_PREFIXES):
            section, name, entry = key.split(".")[:3]
            earlier = self.section(section).get(name)
            entries = dict(earlier) if isinstance(earlier, Mapping) else {}
            entries.update(layer.values[section][name])
            self._merge_section(section, {name: entries})
            self.record(f"{section}.{name}.{entry}", layer)
        elif key == "task.name" and task.get("environment"):  # a game's name is only its label
            self.values["task"]["name"] = value
            self.record(key, layer)
        elif key == "task.data" and task.get("eval_data"):  # the test set stays
            self._merge_section("task", {"data": value, "eval_data": task["eval_data"]})
            self.record(key, layer)
        else:
            self.add(layer)

    def record(self, key: str, layer: Layer) -> None:
        """Note that the key's whole value comes from this layer."""
        self._forget(key)
        self.layers[key] = layer

    def _merge_section(self, name: str, above: Mapping[str, Any]) -> None:
        values = dict(self.section(name))
        if name == "task":
            for key in _stale_task_keys(values, above).difference(above):
                values.pop(key, None)
                self._forget(f"task.{key}")
        self.values[name] = {**values, **above}

    def _forget(self, key: str) -> None:
        for name in sources_of(self.sources, key):
            del self.layers[name]


def _nested(key: str, value: Any) -> dict[str, Any]:
    """Turn `a.b` and a value into `{"a": {"b": value}}`."""
    name, dot, rest = key.partition(".")
    return {name: _nested(rest, value) if dot else value}


def _stale_task_keys(below: Mapping[str, Any], above: Mapping[str, Any]) -> set[str]:
    """Return the task keys that `above` drops, because one task's params or columns mean nothing to another."""
    is_table = above.get("data") is not None
    is_renamed = "name" in above and above["name"] != below.get("name")
    is_new_mix = bool(above.get("mix")) and not below.get("mix")
    is_other_task = is_renamed or is_new_mix

    if above.get("environment"):
        changes_game = above["environment"] != below.get("environment")
    else:
        changes_game = bool(below.get("environment")) and (is_other_task or is_table)
    if changes_game:
        return {"name", "label", "mix", "solution_writer", *_GAME_KEYS, *GYM_KEYS, *TABLE_KEYS}

    stale = set()
    if below.get("environment_factory") and is_other_task:
        stale.add("environment_factory")
    if above.get("tests_column") and not below.get("tests_column"):
        stale |= {"extract", "answer_column"}
    if below.get("data") is None:
        if is_other_task or is_table:
            stale |= {"name", "label", "params", "mix"}
        if is_table:
            stale |= GYM_KEYS
    elif is_other_task:
        stale |= {"name", "label", "size", "rewards", "conversational", *TABLE_KEYS}
    else:
        stale |= _stale_table_keys(below, above)
    return stale


def _stale_table_keys(below: Mapping[str, Any], above: Mapping[str, Any]) -> set[str]:
    """Return the keys that `above` drops from a task with data. New data alone keeps the columns and rewards."""
    stale = set()
    data = above.get("data")
    eval_data = above.get("eval_data")
    if data is not None:
        stale |= {"data_config", "split", "eval_data"}
        # A folder may be a local copy of the dataset, with the same splits.
        is_copy = is_folder(data) and not below.get("eval_data")
        if eval_data is None and not is_copy:
            stale.add("eval_split")
    has_splits = isinstance(eval_data, str | Path | Mapping) and not is_data_file(eval_data)
    if eval_data is not None and not has_splits:
        stale.add("eval_split")
    if above.get("prompt_template"):
        stale.add("prompt_column")
    if above.get("prompt_column"):
        stale.add("prompt_template")
    return stale
