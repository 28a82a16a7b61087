"""TextArena's games and OpenEnv's servers, as Gymnasium-style text environments."""

import json
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import requests

from fastgrpo.config import TaskConfig
from fastgrpo.core import UserError, suggest
from fastgrpo.problems.episodes.moves import SUCCESS_KEYS
from fastgrpo.rewards.loading import load_function

Step = tuple[str, float, bool, bool, dict[str, Any]]
_LIBRARIES = {"textarena": "textarena.envs.registration", "openenv": "openenv.core.generic_client"}


def load_game(config: TaskConfig, modules: dict[str, ModuleType]) -> Callable[[], Any]:
    """Return the function that makes an instance of `task.environment`."""
    reference = config.environment or ""
    kind, _, name = reference.partition(":")
    if kind not in _LIBRARIES:
        return partial(load_function(reference, "environment", modules, instantiate=False), **config.params)
    try:
        library = import_module(_LIBRARIES[kind])
    except ImportError as error:
        remedy = f"Install the {kind} extra."
        raise UserError(f"task.environment needs {kind}, which did not import: {error}. {remedy}") from error
    if kind == "openenv":
        return partial(OpenEnv, name.rstrip("/"), **config.params)
    if name not in library.ENV_REGISTRY:
        raise UserError(f"task.environment: TextArena has no game '{name}'. {suggest(name, library.ENV_REGISTRY)}")
    return partial(TextArena, name, **config.params)


class TextArena:
    """A game for one player. The model is shown only what is new: TextArena's wrappers repeat the whole history."""

    def __init__(self, name: str, **params: Any) -> None:
        self._library = import_module("textarena")
        self._game = self._library.make(name, **params)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        try:
            self._game.reset(num_players=1, seed=seed)
        except AssertionError as error:
            raise ValueError(f"only games for one player can be trained on ({error})") from error
        return self._new_messages(), {}

    def step(self, text: str) -> Step:
        is_over, _ = self._game.step(text)
        if not is_over:
            return self._new_messages(), 0.0, False, False, {}
        rewards, players = self._game.close()
        reward = rewards[0] if rewards else 0.0
        if players[0]["invalid_move"]:  # TextArena pays for coming close even then, which would teach giving up
            reward = min(reward, 0.0)
        return "", reward, True, False, {"success": reward >= 1}

    def _new_messages(self) -> str:
        own_move = self._library.ObservationType.PLAYER_ACTION
        messages = self._game.state.get_current_player_observation()
        return "\n".join(text for _, text, kind in messages if kind != own_move)


class OpenEnv:
    """A session with a server. `action` and `observation` name the fields that the model writes and reads."""

    def __init__(self, url: str, action: str | None = None, observation: str | None = None) -> None:
        self._action = action or _only_action_field(url)
        self._observation = observation
        self._client = import_module(_LIBRARIES["openenv"]).GenericEnvClient(url).sync()
        self._client.connect()

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        try:
            return self._text(self._client.reset(seed=seed).observation), {}
        except Exception as error:
            if "capacity" not in str(error).lower() and "1000 (OK)" not in str(error):
                raise
            # A full server says so and closes the connection, and either may arrive first.
            remedy = "Raise its max_concurrent_envs, or set task.max_concurrent to that number"
            raise ConnectionRefusedError(f"the server has no free session. {remedy}") from error

    def step(self, text: str) -> Step:
        try:
            result = self._client.step({self._action: text} if self._action else dict(json.loads(text)))
        except (ValueError, TypeError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "VALIDATION_ERROR" not in str(error):
                raise
            return "That is not a valid action.", 0.0, False, False, {}
        info = dict(result.metadata or {})
        info.update(result.observation.get("metadata") or {})
        info.update(result.observation)
        return self._text(result.observation), result.reward or 0.0, result.done, False, info

    def close(self) -> None:
        self._client.close()

    def _text(self, observation: dict[str, Any]) -> str:
        if self._observation:
            return str(observation[self._observation])
        shown = {name: value for name, value in observation.items() if name not in ("metadata", *SUCCESS_KEYS)}
        return str(*shown.values()) if len(shown) == 1 else json.dumps(shown, ensure_ascii=False)


@cache
def _only_action_field(url: str) -> str | None:
    """Return the name of an action's one field, or None where it has several and the model has to write JSON."""
    reply = requests.get(f"{url}/schema", timeout=30)
    reply.raise_for_status()
    schema = reply.json()["action"]
    fields = schema.get("required") or [name for name in schema["properties"] if name != "metadata"]
    return fields[0] if len(fields) == 1 else None
