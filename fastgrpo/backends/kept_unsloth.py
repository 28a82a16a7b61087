"""Unsloth's side of a `KeptModel`. Its modules belong to a vLLM engine, so they are put back and not copied."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from typing import Any

import torch

from fastgrpo.backends import switches, unsloth, unsloth_loading
from fastgrpo.backends.base import Backend, choose_dtype
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.backends.vllm_engine import Engine, check_lora, slots
from fastgrpo.config import Config
from fastgrpo.core.shapes import longer_context

log = logging.getLogger(__name__)

_REMEDY = "Set model.backend=portable"


class UnslothBase:
    def __init__(
        self, config: Config, runs: Sequence[Config], tokenizer: Tokenizer, adapter: Path | None, cleanup: ExitStack
    ) -> None:
        """Load the model, with an engine that has room for the largest adapter, batch and completion of the `runs`."""
        settings = config.model
        self._dtype = choose_dtype(settings.dtype, on_gpu=True)
        self._context = min(settings.max_seq_length, tokenizer.max_positions or settings.max_seq_length)
        rank = max(check_lora(run, adapter, True, _REMEDY).get("r", run.lora.rank) for run in runs)
        rows = max(slots(run, True, torch.cuda.mem_get_info()[1]) for run in runs)
        with_room = longer_context(tokenizer.shape, self._context, max(run.rollout.room_to_finish for run in runs))

        cleanup.enter_context(switches.environment(*unsloth._LEFT_BEHIND))
        self._model = unsloth_loading.load_model(settings, self._dtype, with_room, rank, rows)
        self._engine = Engine(self._model.vllm_engine) if settings.vllm else None
        cleanup.callback(self._close)
        if self._engine:
            self._engine.check_room(self._context)
        unsloth_loading.check_precision(self._model, settings, self._dtype)
        self._as_loaded = {module: _attributes(vars(module)) for module in self._model.modules()}

    def backend(self, config: Config, tokenizer: Tokenizer, adapter: Path | None, checkpoint: Path | None) -> Backend:
        with ExitStack() as cleanup:
            cleanup.enter_context(switches.environment(*unsloth._LEFT_BEHIND))
            cleanup.callback(self._put_back)
            saved = check_lora(config, adapter, True, _REMEDY)
            model = unsloth_loading.add_adapter(self._model, config, saved, adapter, checkpoint)
            backend = unsloth.UnslothBackend(config, tokenizer, model, self._dtype, self._engine)
            if getattr(model, "_unsloth_forced_float32", False):
                backend.mixed_precision = None
            backend.prepare_updates(config.model, self._context)
            backend.cleanup = cleanup.pop_all()
        return backend

    def _put_back(self) -> None:
        """Undo all that PEFT, Unsloth and the trainer did to the modules: the adapter, its fused forwards and hooks."""
        for module, attributes in self._as_loaded.items():
            vars(module).clear()
            vars(module).update(_attributes(attributes))

    def _close(self) -> None:
        self._as_loaded = {}
        try:
            unsloth_loading.drop_tensors(self._model)
            del self._model
            if self._engine:
                self._engine.close()
        except Exception as error:  # the results, or the error that brought us here, matter more
            log.warning("The model did not shut down, so its memory may stay in use: %s", error)


def _attributes(own: dict[str, Any]) -> dict[str, Any]:
    """Copy a module's attributes, and its tables of children, parameters and hooks."""
    return {name: copy(value) if isinstance(value, dict | set) else value for name, value in own.items()}
