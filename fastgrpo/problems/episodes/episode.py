"""One play of a problem: the environment's side of the conversation, and how it ended."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from fastgrpo.core import RunError, UserError, pictures
from fastgrpo.core.records import FAILURES, Ending, Message, Outcome, Problem, Turn
from fastgrpo.core.seeds import OwnGenerators
from fastgrpo.problems.episodes.environment import Environment, EnvironmentFailed, Instance
from fastgrpo.problems.episodes.moves import Move, read_opening, read_reward
from fastgrpo.problems.episodes.tools import ToolResult, methods_of, run_calls

_ATTEMPTS = 3


class Episode:
    """One play of a problem. Call `reset`, then `step` until there is an `ending`, and then `finish`."""

    def __init__(self, environment: Environment, problem: Problem, seed: int) -> None:
        self.problem = problem  # as the environment poses it
        self.ending: Ending | None = None
        self.error: str | None = None
        self.environment = environment
        self._config = environment.config
        self._seed = seed
        self._generators = OwnGenerators(seed)
        self._instance: Instance | None = None
        self._turns = self._calls = 0
        self._failures = Counter(dict.fromkeys(FAILURES, 0))
        self._reward = 0.0
        self._success = False

    def reset(self) -> None:
        if self.environment.has_instances:
            with self._ending_on_failure():
                self._instance = self.environment.acquire(self.environment.name_for(self.problem))
                self.problem = self._posed(self._first_observation(self._instance))

    def step(self, turn: Turn, *, is_last: bool = False) -> list[Message]:
        """Return what the model reads after this turn, which is nothing if the episode ends with it."""
        self._turns += 1
        replies: list[Message] = []
        with self._ending_on_failure():
            if turn.is_cut_off:
                self.ending = "cut_off"
            elif turn.fault and not self._config.retry_malformed:
                self.ending = "malformed"
            elif turn.calls or turn.fault:
                replies = [] if is_last else self._use_tools(turn)  # nobody would read their results
            elif self.environment.is_game:
                replies = self._move(turn.action)
            else:
                self.ending = "finished"
        if is_last and not self.ending:
            self.ending = "max_turns"
        return [] if self.ending else replies

    def finish(self, *, with_reward: bool = True) -> Outcome:
        """Return the outcome. An instance in TRL's form goes with it to the rewards, and is released after them."""
        is_game = self.environment.is_game
        target = self._instance.target if self._instance else None
        rewards: dict[str, float | None] = {}
        if is_game:
            rewards["environment"] = None if self.error else self._reward
        elif with_reward and hasattr(target, "get_reward"):
            name = type(target).__name__
            rewards[name] = None
            if not self.error:
                with self._ending_on_failure():
                    rewards[name] = read_reward(self._call("get_reward"), "get_reward")
        if is_game or self.error:
            self.environment.release(target, is_broken=bool(self.error))
        has_tools = bool(self.problem.tools)
        return Outcome(
            self.ending or "finished",
            self._turns,
            self._calls if has_tools else None,
            dict(self._failures) if has_tools else {},
            rewards,
            self._success if is_game else None,
            self.error,
            None if is_game else target,
        )

    def _first_observation(self, instance: Instance) -> str:
        if self.environment.is_game:
            return read_opening(self._call("reset", seed=self._seed))
        row = dict(self.problem.columns)
        if instance.name is not None:
            del row["environment"]  # it chose the class, and TRL does not pass it on
        parameters = inspect.signature(instance.target.reset).parameters
        if "seed" in parameters:
            row.setdefault("seed", self._seed)
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            row = {name: cell for name, cell in row.items() if name in parameters}
        observation = self._call("reset", **{name: pictures.opened(cell) for name, cell in row.items()})
        if not isinstance(observation, str | None):
            raise UserError(f"The environment's reset should return text or None, not {observation!r:.80}.")
        return observation or ""

    def _posed(self, observation: str) -> Problem:
        """Return the problem with the first observation. It follows a row's prompt, and replaces a seeded one."""
        *earlier, last = self.problem.chat
        is_seeded = self.problem.seed is not None
        content = observation if is_seeded else _appended(last["content"], observation)
        if content == last["content"]:
            return self.problem
        if is_seeded and self.problem.question:
            cause = "The environment's reset gives another text for the same seed, so a group plays different puzzles."
            self.environment.warn_once("seed", f"{cause} Draw from random.Random(seed).")
        return replace(self.problem, messages=(*earlier, last | {"content": content}))

    def _use_tools(self, turn: Turn) -> list[Message]:
        if turn.fault:
            results = [ToolResult.failed("error", "malformed", f"The tool call is malformed: {turn.fault}.")]
        else:
            own = methods_of(self._instance.target) if self._instance and not self.environment.is_game else {}
            lanes = dict.fromkeys(own, self._instance.lane) if self._instance else {}
            results = run_calls(turn.calls, self.environment.tools | own, lanes, self._config)
        self._calls += len(results)
        self._failures.update(result.failure for result in results if result.failure)
        for result in results:
            if result.cause:
                message = f"The tool '{result.name}' {result.cause} The model is told, and tool_failures counts it."
                self.environment.warn_once(f"{result.name} {result.failure}", message)
        if self._instance and self._instance.lane.is_hung:
            raise EnvironmentFailed("A method of the environment hangs, so its state is unknown (task.tool_seconds).")
        if any(len(result.content) > self._config.max_tool_output for result in results):
            self.ending = "tool_output"
        return [result.message for result in results]

    def _move(self, action: str) -> list[Message]:
        move = Move(self._call("step", action))
        self._reward += move.reward
        if move.is_last:
            self.ending = "finished"
            self._success = move.wins(self._reward, self._config.success_reward)
        return [{"role": "user", "content": move.text}]

    def _call(self, method: str, /, *arguments: Any, **named: Any) -> Any:
        assert self._instance
        function = partial(getattr(self._instance.target, method), *arguments, **named)
        # Many environments seed the global generators, or draw from them unseeded.
        is_alone = method != "get_reward" and not self.environment.is_remote
        with self._generators.in_use() if is_alone else nullcontext():
            return self.environment.call(self._instance.lane, method, function, seed=self._seed)

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except EnvironmentFailed as error:
            self.ending = "environment"
            self.error = str(error)


@contextmanager
def opened(environment: Environment, problem: Problem, seed: int) -> Iterator[tuple[Problem, Outcome]]:
    """Yield the problem as an episode with this seed poses it, and the outcome of one that ends at once."""
    for _ in range(_ATTEMPTS):
        episode = Episode(environment, problem, seed)
        episode.reset()
        outcome = episode.finish(with_reward=False)
        if not outcome.error:
            yield episode.problem, outcome
            environment.release(outcome.instance)
            return
    raise RunError(outcome.error)


def posed(environment: Environment, problem: Problem, seed: int) -> Problem:
    with opened(environment, problem, seed) as (as_posed, _):
        return as_posed


def _appended(content: Any, text: str) -> Any:
    """Add text to a message's content, which in a script's prompt may be a list of parts."""
    if isinstance(content, str):
        return content + text
    return [*content, {"type": "text", "text": text}] if text else content
