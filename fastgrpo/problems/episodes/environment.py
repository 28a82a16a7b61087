"""A task's tools, and the pool of its environment's instances."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from fastgrpo import sandbox
from fastgrpo.config import TaskConfig
from fastgrpo.core import RunError, UserError, suggest
from fastgrpo.core.limits import Hung
from fastgrpo.core.records import Problem
from fastgrpo.problems.episodes import built_in
from fastgrpo.problems.episodes.games import load_game
from fastgrpo.problems.episodes.threads import Lane, side_by_side
from fastgrpo.problems.episodes.tools import Tool, methods_of, new_lane, schemas
from fastgrpo.rewards.loading import describe, load_function

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_HANGS_IN_A_ROW = 3


class EnvironmentFailed(Exception):
    """An instance raised, hung, or broke its contract."""


class Instance(NamedTuple):
    """A user's environment, and the thread on which it was made."""

    name: str | None
    target: Any
    lane: Lane


class Environment:
    """A task's tools and instances. Instances are made as episodes need them, and are then used again."""

    def __init__(self, config: TaskConfig, modules: dict[str, ModuleType]) -> None:
        self.config = config
        self.is_game = config.environment is not None
        self.is_remote = str(config.environment).startswith("openenv:")
        self.tools = _load_tools(config, modules)
        named = config.environment_factory or {}
        references = named if isinstance(named, dict) else {None: named}
        self._factories: dict[str | None, Callable[[], Any]] = {}
        for name, reference in references.items():
            self._factories[name] = load_function(reference, "environment_factory", modules, instantiate=False)
        if self.is_game:
            self._factories[None] = load_game(config, modules)
        self.has_instances = bool(self._factories)
        self._idle: dict[str | None, list[Instance]] = defaultdict(list)
        self._lent: dict[int, Instance] = {}
        self._warned: set[str] = set()
        # Hangs are counted by seed, because a group shares one and is likely to hang as one.
        self._hung_seeds: set[int | None] = set()  # since the last call that returned
        self._can_close = True
        self.failures_in_a_row = 0  # whole episodes that have failed since the last that did not
        self.gives_reward = self.is_game
        self._schemas = {name: self._describe(name) for name in self._factories} or {None: schemas(self.tools)}

    def with_tools(self, problem: Problem) -> Problem:
        return replace(problem, tools=self._schemas[self.name_for(problem)])

    def each(self, calls: Sequence[Callable[[], T]], *, are_resets: bool = False) -> list[T]:
        """Make a call for each of several episodes: side by side, unless they need the global random generators."""
        needs_generators = (self.is_game or are_resets) and not self.is_remote
        return side_by_side(calls, 0 if needs_generators else self.config.tool_workers)

    def name_for(self, problem: Problem) -> str | None:
        """Return the factory that the problem's row names, or None if the task has no named ones."""
        if not isinstance(self.config.environment_factory, dict):
            return None
        name = problem.columns.get("environment")
        if name not in self._factories:
            hint = suggest(str(name), self.config.environment_factory)
            raise UserError(f"A row's `environment` is {name!r}, which task.environment_factory lacks. {hint}")
        return name

    def acquire(self, name: str | None) -> Instance:
        try:  # episodes may reset on several threads, so there is no checking first
            instance = self._idle[name].pop()
        except IndexError:
            lane = new_lane(self.config)
            instance = Instance(name, self.call(lane, "__init__", self._factories[name]), lane)
        self._lent[id(instance.target)] = instance
        return instance

    def release(self, target: Any, *, is_broken: bool = False) -> None:
        """Take an instance back, once the rewards have read it."""
        instance = self._lent.pop(id(target), None)
        if instance and (is_broken or instance.lane.is_hung):
            self._close(instance)
        elif instance:
            self._idle[instance.name].append(instance)

    def call(self, lane: Lane, method: str, function: Callable[[], Any], *, seed: int | None = None) -> Any:
        """Call an instance's method on its lane. Raises `EnvironmentFailed` if it raises or hangs."""
        try:
            result = lane.call(function, timed=method != "__init__")  # making an instance has no time limit
        except Hung as error:
            self._hung_seeds.add(seed)
            message = f"The environment's {method} {error} (task.tool_seconds)."
            if len(self._hung_seeds) >= _MOST_HANGS_IN_A_ROW and not self.is_remote:  # each costs the limit in turn
                raise RunError(f"{message} That happened on {len(self._hung_seeds)} problems in a row.") from error
            raise EnvironmentFailed(message) from error
        except Exception as error:
            raise EnvironmentFailed(f"The environment's {method} raised {describe(error)}") from error
        self._hung_seeds.clear()
        return result

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s: %s", self.config.title, message)

    def close(self) -> None:
        for instance in list(chain(self._lent.values(), *self._idle.values())):
            self._close(instance)
        self._lent.clear()
        self._idle.clear()

    def _close(self, instance: Instance) -> None:
        has_close = self.is_game and hasattr(instance.target, "close")  # in TRL's form, such a method is a tool
        if has_close and self._can_close and not instance.lane.is_hung:
            with suppress(Exception):
                instance.lane.call(instance.target.close)
            self._can_close = not instance.lane.is_hung  # or each instance would cost the limit in turn

    def _describe(self, name: str | None) -> tuple[dict[str, Any], ...]:
        """Check one kind of instance, and return the schemas of the tools that come with it."""
        try:
            target = self.acquire(name).target
        except EnvironmentFailed as error:
            raise UserError(str(error)) from error.__cause__
        self.release(target)
        for method in ("reset", "step") if self.is_game else ("reset",):
            if not hasattr(target, method):
                hint = " A class whose methods are tools goes in task.environment_factory." if self.is_game else ""
                raise UserError(f"The environment {type(target).__name__} has no method `{method}`.{hint}")
        self.gives_reward |= hasattr(target, "get_reward")
        return schemas(self.tools if self.is_game else self.tools | methods_of(target))


def _load_tools(config: TaskConfig, modules: dict[str, ModuleType]) -> dict[str, Tool]:
    if "python" in config.tools:
        sandbox.check()
    tools: dict[str, Tool] = {}
    for reference in config.tools:
        tool = built_in.TOOLS.get(reference) or load_function(reference, "tools", modules, instantiate=False)
        if not inspect.isroutine(tool):
            raise UserError(f"task.tools: {reference} should be a function. A class goes in task.environment_factory.")
        if tools.setdefault(tool.__name__, tool) is not tool:
            raise UserError(f"task.tools has two tools named '{tool.__name__}'.")
    return tools
