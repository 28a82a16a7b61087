"""Unsloth's side of a `KeptModel`. Its modules belong to a vLLM engine, so they are put back and not copied."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from typing import Any

from fastgrpo.backends import switches
from fastgrpo.backends.base import Backend
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.backends.unsloth import on_base
from fastgrpo.backends.unsloth_loading import LEFT_BEHIND, load_base
from fastgrpo.config import Config


class KeptUnsloth:
    def __init__(self, runs: Sequence[Config], tokenizer: Tokenizer, adapter: Path | None, cleanup: ExitStack) -> None:
        self._base = load_base(runs, tokenizer, adapter, True, cleanup)
        self._as_loaded = {module: _attributes(vars(module)) for module in self._base.model.modules()}
        cleanup.callback(self._let_go)

    def backend(self, config: Config, tokenizer: Tokenizer, adapter: Path | None, checkpoint: Path | None) -> Backend:
        with ExitStack() as cleanup:
            cleanup.enter_context(switches.environment(*LEFT_BEHIND))
            cleanup.callback(self._put_back)
            backend = on_base(self._base, config, tokenizer, adapter, True, checkpoint)
            backend.cleanup = cleanup.pop_all()
        return backend

    def _put_back(self) -> None:
        """Undo all that PEFT, Unsloth and the trainer did to the modules: the adapter, its fused forwards and hooks."""
        for module, attributes in self._as_loaded.items():
            vars(module).clear()
            vars(module).update(_attributes(attributes))

    def _let_go(self) -> None:
        """Hold no weight any more, or vLLM could not free it."""
        self._as_loaded = {}
        del self._base


def _attributes(own: dict[str, Any]) -> dict[str, Any]:
    """Copy a module's attributes, and its tables of children, parameters and hooks."""
    return {name: copy(value) if isinstance(value, dict | set) else value for name, value in own.items()}
