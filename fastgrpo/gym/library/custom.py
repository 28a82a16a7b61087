"""Finds a user's own `ProceduralDataset`, with its config and curriculum classes."""

import dataclasses
import inspect
import typing
from contextlib import AbstractContextManager, chdir, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import dill
from reasoning_gym.coaching import BaseCurriculum
from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import CURRICULA, DATASETS

from fastgrpo.core import UserError, suggest
from fastgrpo.core.modules import load_module

_CALLERS_FOLDER = Path.cwd()  # the supervisor imports this module before it moves to a scratch folder


class Classes(NamedTuple):
    dataset: Any
    config: Any
    curriculum: Any


def is_custom(task: str) -> bool:
    return ":" in task


def working_folder(task: str) -> AbstractContextManager[Any]:
    """Run a user's code where the user started us, so that its relative paths hold."""
    return chdir(_CALLERS_FOLDER) if is_custom(task) else nullcontext()


def registered(name: str) -> Classes:
    dataset, config = DATASETS[name]
    return Classes(dataset, config, CURRICULA.get(name))


@cache
def find(task: str) -> Classes:
    """Find the classes of `file.py:name` or `module:name`, where the name is a class's or a registered one.

    Call it in the task's `working_folder`.
    """
    place, _, name = task.rpartition(":")
    if place.endswith(".pickle"):  # `Gym` wrote it, for classes that were registered in the caller's process
        return Classes(*dill.loads(Path(place).read_bytes()))
    module = _load(place)
    ours = {key: registered(key) for key, (kind, _) in DATASETS.items() if _is_users(kind)}
    defined = {key: value for key, value in vars(module).items() if _is_subclass(value, ProceduralDataset)}
    if name in ours:
        return ours[name]
    if name not in defined:
        valid = [*ours, *(key for key, kind in defined.items() if _is_users(kind))]
        advice = suggest(name, valid) if valid else "Derive a class from reasoning_gym.dataset.ProceduralDataset."
        raise UserError(f"{place} has no dataset '{name}'. {advice}")
    dataset = defined[name]
    known = next((each for each in ours.values() if each.dataset is dataset), None)
    config = known.config if known else _config_class(dataset, module)
    curriculum = known.curriculum if known else None
    if not curriculum:
        kinds = [each for each in vars(module).values() if _is_subclass(each, BaseCurriculum)]
        curriculum = next((kind for kind in kinds if type(kind().generate_configuration()) is config), None)
    return Classes(dataset, config, curriculum)


@cache
def _load(place: str) -> ModuleType:
    if place.endswith(".py"):
        place = str(Path(place).absolute())
        if not Path(place).is_file():
            raise UserError(f"There is no file {place}.")
    return load_module(place)


def _config_class(dataset: Any, module: ModuleType) -> Any:
    """Return the class that `config` is annotated with, or else the module's only dataclass that has a seed."""
    hint = typing.get_type_hints(dataset.__init__).get("config")
    if dataclasses.is_dataclass(hint):
        return hint
    found = [each for each in vars(module).values() if "seed" in getattr(each, "__dataclass_fields__", ())]
    if len(found) != 1:
        raise UserError(
            f"Cannot tell which config {dataset.__name__} takes. Give it `__init__(self, config: YourConfig)`, "
            "where YourConfig is a dataclass with `seed` and `size`."
        )
    return found[0]


def _is_subclass(value: Any, base: type) -> bool:
    return inspect.isclass(value) and base in inspect.getmro(value)[1:]


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith("reasoning_gym.")
