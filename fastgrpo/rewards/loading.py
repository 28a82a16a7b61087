"""Finds the function that `file.py:name` or `module:name` stands for."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from fastgrpo.config import objects
from fastgrpo.config.task import RewardConfig
from fastgrpo.errors import UserError, suggest
from fastgrpo.seeds import derive_seed

_PACKAGE = str(Path(__file__).parent.parent)


def load_function(reward: RewardConfig, modules: dict[str, ModuleType]) -> Callable[..., Any]:
    """`modules` holds what is loaded already, so that the functions of one file share its state."""
    try:
        with redirect_stdout(sys.stderr):
            target = _find(reward.function, modules)
            if reward.args is not None or inspect.isclass(target):
                target = target(**reward.args or {})
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load the reward {reward.function}: {describe(error)}") from error
    if not callable(target):
        raise UserError(f"The reward {reward.function} should be a function, not {type(target).__name__}.")
    return target


def describe(error: BaseException) -> str:
    """The error, with the line of the user's own code that led to it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<frozen", str(Path(inspect.__file__).parent)))
    ]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ").rstrip(".") + f"{place}."


def _find(reference: str, modules: dict[str, ModuleType]) -> Any:
    if objects.is_object(reference):
        return objects.recall(reference, "rewards")
    place, _, name = reference.rpartition(":")
    if place not in modules:
        modules[place] = _run_file(Path(place)) if place.endswith(".py") else _import(place)
    target: Any = modules[place]
    for step in name.split("."):
        if not hasattr(target, step):
            public = [other for other in dir(target) if not other.startswith("_")]
            raise UserError(f"{place} has no '{step}'. {suggest(step, public) if public else ''}".strip())
        target = getattr(target, step)
    return target


def _import(name: str) -> ModuleType:
    _allow_imports_from(Path.cwd())  # as `python -m fastgrpo` does by itself
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    """Always from the source, so that an edit counts at once, in a notebook too."""
    if not path.is_file():
        raise UserError(f"task.rewards: there is no file {path}.")
    _allow_imports_from(path.parent)
    module = ModuleType(f"{path.stem}_{derive_seed(str(path)):x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look it up there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _allow_imports_from(folder: Path) -> None:
    # Last, so that a user's file never hides a library that is imported later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
