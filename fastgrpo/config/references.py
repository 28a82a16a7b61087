"""Turns what a layer points at (files, functions, datasets) into text that means the same from any folder."""

import filecmp
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastgrpo.config import presets
from fastgrpo.config.objects import Names, is_object

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".txt", ".xlsx")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
# These are plainly meant as data, so that the error can say how to convert them.
_OTHER_SHEETS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers")
_OTHER_FORMATS = (".tar", ".tgz", ".7z", ".rar", ".arrow", ".feather", ".pkl")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PATH_KEYS = (("model", "name"), ("model", "adapter"), ("teacher", "model"), ("warm_start", "episodes"))


def is_data_file(data: Any) -> bool:
    suffixes = (*TABLE_SUFFIXES, *COMPRESSIONS, ".zip", *_OTHER_SHEETS, *_OTHER_FORMATS)
    return isinstance(data, str | os.PathLike) and str(data).lower().endswith(suffixes)


def is_folder(path: Any) -> bool:
    return isinstance(path, str | Path) and os.path.isdir(path)  # noqa: PTH112 (Path raises on a very long name)


def names_data(task: str | Path, folder: Path) -> bool:
    """Return whether a task given by name is a data file, a folder or a Hub dataset, and not a task or its file."""
    path = folder / os.path.expanduser(task)  # noqa: PTH111
    if is_data_file(task):
        return True
    if is_folder(path):
        return isinstance(task, Path) or (bool(task) and not _is_task_name(task))
    is_hub_name = isinstance(task, str) and _HUB_NAME.fullmatch(task) and not _is_file_name(task)
    return bool(is_hub_name) and not os.path.lexists(path)


def is_same_data(stored: str, data: str) -> bool:
    """Return whether `data` is a run's `stored` data, or a copy of it, or may be that data in a new place."""
    if stored == data or (is_object(stored) and is_object(data)):
        return True
    if Path(stored).is_file() and Path(data).is_file():
        return filecmp.cmp(stored, data, shallow=False)
    return Path(stored).is_absolute() and not Path(stored).exists()


def _is_task_name(name: str) -> bool:
    """Return whether a task has this name. It wins over a folder that happens to have it too."""
    if not name.isidentifier():
        return name in presets.shipped("tasks")
    from reasoning_gym.factory import DATASETS  # slow, and needed in this case alone

    return name in DATASETS or name in presets.shipped("tasks")


def anchored(layer: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the layer with absolute paths, taken as relative to `folder`, and with names for Python's objects."""
    layer = dict(layer)
    for name, key in _PATH_KEYS:
        section = layer.get(name)
        if isinstance(section, Mapping) and key in section:
            layer[name] = {**section, key: absolute_path(section[key], folder)}
    evaluation = layer.get("eval")
    if isinstance(evaluation, Mapping) and _is_file_name(str(evaluation.get("suite"))):
        layer["eval"] = {**evaluation, "suite": absolute_path(evaluation["suite"], folder)}
    if "task" in layer:
        layer["task"] = _anchor_task(layer["task"], folder, Names())
    return layer


def _anchor_task(task: Any, folder: Path, names: Names) -> Any:
    if isinstance(task, str | Path) and names_data(task, folder):
        task = {"data": task}
    if not isinstance(task, Mapping):
        return absolute_path(task, folder) if _is_file_name(task) else _anchor_reference(task, folder)
    task = dict(task)
    if _is_file_name(task.get("preset")):
        task["preset"] = absolute_path(task["preset"], folder)
    if "name" in task:
        task["name"] = _anchor_reference(task["name"], folder)
    for key in ("data", "eval_data"):
        if isinstance(task.get(key), str | os.PathLike):
            task[key] = absolute_path(task[key], folder)
        elif task.get(key) is not None:
            task[key] = names.of_data(task[key], key)
    for key in ("transform", "extract", "match", "solution_writer", "environment", "environment_factory"):
        if key in task:
            task[key] = _anchor_function(task[key], folder, names)
    factories = task.get("environment_factory")
    if isinstance(factories, Mapping):
        task["environment_factory"] = {name: _anchor_function(each, folder, names) for name, each in factories.items()}
    for key in ("rewards", "tools"):
        if key in task:
            functions = task[key] or []
            listed = functions if isinstance(functions, list | tuple) else [functions]
            task[key] = [_anchor_function(function, folder, names) for function in listed]
    if isinstance(task.get("mix"), list | tuple):
        task["mix"] = [_anchor_task(part, folder, names) for part in task["mix"]]
    return task


def _anchor_function(function: Any, folder: Path, names: Names) -> Any:
    if isinstance(function, Mapping) and "function" in function:  # a reward with its weight
        return {**function, "function": _anchor_function(function["function"], folder, names)}
    return names.of_function(function) if callable(function) else _anchor_reference(function, folder)


def _anchor_reference(reference: Any, folder: Path) -> Any:
    """Return `file.py:name` with an absolute path. Anything else stays as it is."""
    parts = re.fullmatch(r"(.*\.py):\s*([\w.]*)\s*", reference) if isinstance(reference, str) else None
    return f"{absolute_path(parts[1], folder)}:{parts[2]}" if parts else reference


def absolute_path(name: Any, folder: Path) -> Any:
    """Return a local file's or folder's absolute path. Any other name may be on the Hub, and stays as it is."""
    if not name or not isinstance(name, str | os.PathLike):
        return name
    path = os.path.abspath(folder / os.path.expanduser(name))  # noqa: PTH100, PTH111
    is_local = isinstance(name, os.PathLike) or _is_file_name(name) or os.path.lexists(path)
    return path if is_local else name


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and (is_data_file(name) or name.lower().endswith((".py", ".yaml", ".yml")))
