"""Describes tools to the model, and carries out its calls as TRL does."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.core import RunError, UserError
from fastgrpo.core.limits import Hung
from fastgrpo.core.records import Failure, Message
from fastgrpo.core.secrets import redacted, without_known
from fastgrpo.problems.episodes import built_in
from fastgrpo.problems.episodes.threads import Lane, side_by_side
from fastgrpo.rewards.loading import describe

Tool = Callable[..., Any]

_NEEDS_MAIN_THREAD = ("only works in main thread", "can only be used in that same thread")


@dataclass(frozen=True)
class ToolResult:
    name: str
    content: str  # what the model reads
    failure: Failure | None = None
    cause: str = ""  # what the user is told of a failure

    @classmethod
    def failed(cls, name: str, failure: Failure, error: str, cause: str = "") -> "ToolResult":
        return cls(name, str({"error": redacted(error)}), failure, cause)

    @property
    def message(self) -> Message:
        return {"role": "tool", "name": self.name, "content": without_known(self.content)}


def methods_of(instance: Any) -> dict[str, Tool]:
    """Return an environment's tools: its public methods, but for the two that are meant for the trainer."""
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
    return {name: getattr(instance, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")}


def schemas(tools: Mapping[str, Tool]) -> tuple[dict[str, Any], ...]:
    """Describe the tools as a chat template shows them."""
    from transformers.utils import get_json_schema  # late, because Unsloth must be imported first

    described = []
    for name, tool in tools.items():
        try:
            described.append(get_json_schema(tool))
        except Exception as error:
            raise UserError(
                f"The tool '{name}' cannot be described to the model: {str(error).rstrip('.!')}. A tool needs a type "
                "for each argument, and a docstring that describes each under `Args:`."
            ) from error
    return tuple(described)


def run_calls(
    calls: Sequence[Mapping[str, Any]], tools: Mapping[str, Tool], lanes: Mapping[str, Lane], config: TaskConfig
) -> list[ToolResult]:
    """Run a turn's calls side by side, unless one is in `lanes`: an environment's methods must keep their order."""
    runs = [partial(_run, call, tools, lanes, config) for call in calls]
    is_serial = len(calls) == 1 or any(call["name"] in lanes for call in calls)
    return side_by_side(runs, 0 if is_serial else config.tool_workers)


def new_lane(config: TaskConfig) -> Lane:
    return Lane(config.tool_seconds, inline=not config.tool_workers)


def _run(call: Mapping[str, Any], tools: Mapping[str, Tool], lanes: Mapping[str, Lane], task: TaskConfig) -> ToolResult:
    name = call["name"]
    if name not in tools:
        return ToolResult.failed(name, "unknown", f"Tool {name} not found.")
    tool, arguments = tools[name], call["arguments"]
    lane = lanes.get(name) or new_lane(task)
    try:
        inspect.signature(tool).bind(**arguments)
    except TypeError as error:
        return ToolResult.failed(name, "malformed", f"{name}() {error}")
    is_users = tool not in built_in.TOOLS.values()  # ours fail only on the model's mistakes
    try:
        if lane.is_hung:
            raise Hung("was not called, because an earlier call hangs")
        # The sandbox has its own limit, which does not count the wait for a free core.
        return ToolResult(name, str(lane.call(partial(tool, **arguments), timed=tool is not built_in.python)))
    except Hung as error:
        cause = f"{error} (task.tool_seconds)." if is_users else ""
        return ToolResult.failed(name, "timeout", f"{name} {error}.", cause)
    except Exception as error:
        if any(mark in str(error) for mark in _NEEDS_MAIN_THREAD):
            remedy = "Set task.tool_workers=0, to call tools one by one on the main thread."
            raise RunError(f"The tool '{name}' raised {describe(error)} {remedy}") from error
        return ToolResult.failed(name, "raised", str(error), f"raised {describe(error)}" if is_users else "")
