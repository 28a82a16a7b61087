"""Loads the user's function that `file.py:name` or `module:name` stands for, and supervises its calls."""

import asyncio
import inspect
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fastgrpo.config import TaskConfig, objects
from fastgrpo.core import RunError, UserError, suggest
from fastgrpo.core.digest import SCHEME, code_digest
from fastgrpo.core.limits import WATCHDOG, Terminated
from fastgrpo.core.modules import load_module

_PACKAGE = str(Path(__file__).parent.parent)
_STARTING = threading.Lock()  # tools on several threads must not each start a loop
_digests: dict[str, str] = {}  # for each reference, the digest of its function when it was last loaded


def load_function(
    reference: str,
    key: str,
    modules: dict[str, ModuleType] | None = None,
    args: Mapping[str, Any] | None = None,
    *,
    instantiate: bool = True,
) -> Callable[..., Any]:
    """Load the function that `task.<key>` names. To `instantiate` is to call a class, or a factory with `args`.

    `modules` holds what is loaded already, so that the functions of one file share its state.
    """
    try:
        with redirect_stdout(sys.stderr):
            target = _find(reference, key, {} if modules is None else modules)
            if instantiate and (args is not None or inspect.isclass(target)):
                target = target(**args or {})
    except (UserError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        role = "the reward" if key == "rewards" else f"task.{key}"
        raise UserError(f"Cannot load {role} {reference}: {describe(error)}") from error
    if not callable(target):
        raise UserError(f"task.{key}: {reference} should be a function, not {type(target).__name__}.")
    return target


def on_event_loop(awaitable: Awaitable[Any]) -> Future[Any]:
    """Start what a user's async function returned."""
    with _STARTING:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, None), _event_loop())


def loaded_digest(reference: str | None) -> str:
    """Return what a task's data digest ends in: the digests' scheme, and this function's digest if it is loaded."""
    return f"@{SCHEME}:{_digests.get(reference or '', '')}"


def loaded_digests(tasks: Iterable[TaskConfig]) -> dict[str, str]:
    """Return the digest of each function of these open tasks, under a name that does not say where its file lies."""
    digests: dict[str, str] = {}
    for task in tasks:
        for _, reference in task.functions:
            if reference in _digests:
                name = objects.plain_name(reference).rpartition("/")[2]
                # A function from Python has a digest of its settings in its reference.
                settings = reference.partition("#")[2] if objects.is_object(reference) else ""
                digests[name] = digests.get(name, "") + _digests[reference] + settings
    return digests


@contextmanager
def blaming(role: str, hint: Callable[[BaseException], str] = lambda _: "") -> Iterator[None]:
    """Watch a call of the user's function. An error becomes one that names its `role`, the line, and any `hint`."""
    try:
        with WATCHDOG.watching(role):
            yield
    except Terminated:
        raise
    except (RunError, UserError) as error:  # from a function of ours, which has said why
        raise RunError(f"{role} failed. {error}") from error
    except (Exception, SystemExit) as error:
        raise RunError(f"{role} raised {describe(error)}{hint(error)}") from error


def describe(error: BaseException) -> str:
    """Describe the error, with the line of the user's own code that led to it."""
    not_the_users = (_PACKAGE, "<frozen", str(Path(inspect.__file__).parent))
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(not_the_users)]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ").rstrip(".") + f"{place}."


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop, on a thread of its own: a notebook's is busy, and a client is tied to its first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _find(reference: str, key: str, modules: dict[str, ModuleType]) -> Any:
    if objects.is_object(reference):
        function = objects.recall(reference, key)
        _digests[reference] = code_digest(function)
        return function
    place, _, name = reference.rpartition(":")
    if place not in modules:
        if place.endswith(".py") and not Path(place).is_file():
            raise UserError(f"task.{key}: there is no file {Path(place)}.")
        modules[place] = load_module(place)
    target: Any = modules[place]
    for step in name.split("."):
        if not hasattr(target, step):
            public = [other for other in dir(target) if not other.startswith("_")]
            raise UserError(f"{place} has no '{step}'. {suggest(step, public) if public else ''}".strip())
        target = getattr(target, step)
    _digests[reference] = code_digest(modules[place], name.split("."))
    return target
