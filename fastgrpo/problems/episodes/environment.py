"""A task's tools, and the pool of its environment's instances."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

from fastgrpo import sandbox
from fastgrpo.config import TaskConfig
from fastgrpo.core.errors import RunError, UserError, suggest
from fastgrpo.core.limits import Hung
from fastgrpo.core.records import Problem
from fastgrpo.problems.episodes import built_in
from fastgrpo.problems.episodes.games import load_game
from fastgrpo.problems.episodes.threads import Lane, side_by_side
from fastgrpo.problems.episodes.tools import Tool, methods_of, new_lane, schemas
from fastgrpo.rewards.loading import describe, find_function

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_HANGS_IN_A_ROW = 3


class EnvironmentFailed(Exception):
    """An instance raised, hung, or broke its contract."""


@dataclass(frozen=True)
class Instance:
    """A user's environment, and the thread on which it was made."""

    name: str | None
    target: Any
    lane: Lane


class Environment:
    """Instances are made as episodes need them, and are then used again."""

    def __init__(self, config: TaskConfig, modules: dict[str, ModuleType]) -> None:
        self.config = config
        self.is_game = config.environment is not None
        self.is_remote = str(config.environment).startswith("openenv:")
        self.tools = _load_tools(config, modules)
        named = config.environment_factory or {}
        self._factories: dict[str | None, Callable[[], Any]] = {
            name: find_function(reference, "environment_factory", modules)
            for name, reference in (named.items() if isinstance(named, dict) else [(None, named)])
        }
        if self.is_game:
            self._factories[None] = load_game(config, modules)
        self.has_instances = bool(self._factories)
        self._idle: dict[str | None, list[Instance]] = defaultdict(list)
        self._lent: dict[int, Instance] = {}
        self._warned: set[str] = set()
        self._hung_seeds: set[int | None] = set()
        """Since the last call that returned. A group shares its seed, and is likely to hang as one."""
        self._can_close = True
        self.failures_in_a_row = 0
        """Of whole episodes."""
        self.gives_reward = self.is_game
        self._schemas = {name: self._describe(name) for name in self._factories} or {None: schemas(self.tools)}

    def with_tools(self, problem: Problem) -> Problem:
        return replace(problem, tools=self._schemas[self.name_for(problem)])

    def each(self, calls: Sequence[Callable[[], T]], *, are_resets: bool = False) -> list[T]:
        """Make a call for each of several episodes: side by side, unless they need the global random generators."""
        if self.config.tool_workers < 2 or ((self.is_game or are_resets) and not self.is_remote):
            return [call() for call in calls]
        return side_by_side(calls, self.config.tool_workers)

    def name_for(self, problem: Problem) -> str | None:
        if not isinstance(self.config.environment_factory, dict):
            return None
        if (name := problem.columns.get("environment")) not in self._factories:
            hint = suggest(str(name), self.config.environment_factory)
            raise UserError(f"A row's `environment` is {name!r}, which task.environment_factory lacks. {hint}")
        return name

    def acquire(self, name: str | None) -> Instance:
        try:
            instance = self._idle[name].pop()
        except IndexError:
            lane = new_lane(self.config)
            instance = Instance(name, self.call(lane, "__init__", self._factories[name], timed=False), lane)
        self._lent[id(instance.target)] = instance
        return instance

    def release(self, target: Any, *, is_broken: bool = False) -> None:
        """Take an instance back, once the rewards have read it."""
        if instance := self._lent.pop(id(target), None):
            if is_broken or instance.lane.is_hung:
                self._close(instance)
            else:
                self._idle[instance.name].append(instance)

    def call(
        self, lane: Lane, method: str, function: Callable[[], Any], *, seed: int | None = None, timed: bool = True
    ) -> Any:
        try:
            result = lane.call(function, timed=timed)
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
        for instance in [*self._lent.values(), *(each for idle in self._idle.values() for each in idle)]:
            self._close(instance)
        self._lent.clear()
        self._idle.clear()

    def _close(self, instance: Instance) -> None:
        # In TRL's form, a method of that name is a tool.
        if self.is_game and self._can_close and hasattr(instance.target, "close") and not instance.lane.is_hung:
            with suppress(Exception):
                instance.lane.call(instance.target.close)
            self._can_close = not instance.lane.is_hung  # or each instance would cost the limit in turn

    def _describe(self, name: str | None) -> tuple[dict[str, Any], ...]:
        """The schemas of the tools that come with one kind of instance, which is checked on the way."""
        try:
            target = self.acquire(name).target
        except EnvironmentFailed as error:
            raise UserError(str(error)) from error.__cause__
        self.release(target)
        if missing := [each for each in ("reset", "step")[: 1 + self.is_game] if not hasattr(target, each)]:
            hint = " A class whose methods are tools goes in task.environment_factory." if self.is_game else ""
            raise UserError(f"The environment {type(target).__name__} has no method `{missing[0]}`.{hint}")
        self.gives_reward |= hasattr(target, "get_reward")
        return schemas(self.tools if self.is_game else self.tools | methods_of(target))


def _load_tools(config: TaskConfig, modules: dict[str, ModuleType]) -> dict[str, Tool]:
    if "python" in config.tools:
        sandbox.check()
    tools: dict[str, Tool] = {}
    for reference in config.tools:
        tool = built_in.TOOLS.get(reference) or find_function(reference, "tools", modules)
        if not inspect.isroutine(tool):
            raise UserError(f"task.tools: {reference} should be a function. A class goes in task.environment_factory.")
        if tools.setdefault(tool.__name__, tool) is not tool:
            raise UserError(f"task.tools has two tools named '{tool.__name__}'.")
    return tools
