"""Keeps one base model loaded for several runs in turn, each of which gets it with a new adapter."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy, deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastgrpo.backends import uses_unsloth
from fastgrpo.config import Config

if TYPE_CHECKING:
    from fastgrpo.backends import Backend, Tokenizer
    from fastgrpo.backends.kept_unsloth import KeptUnsloth

log = logging.getLogger(__name__)


class KeptModel:
    def __init__(self, configs: Sequence[Config]) -> None:
        """`configs` are those of all the runs. Their `model` sections must be the same."""
        self._configs = configs
        self._portable: Any = None
        self._unsloth: KeptUnsloth | None = None
        self._cleanup = ExitStack()

    def load(
        self, config: Config, tokenizer: "Tokenizer", adapter: Path | None, trainable: bool, checkpoint: Path | None
    ) -> "Backend":
        """Return what a backend's own `load` would. The backend before it must have been closed."""
        if not uses_unsloth(config.model):
            from fastgrpo.backends.portable import building

            return building.load(config, tokenizer, adapter, trainable, checkpoint, self._portable_copy)
        from fastgrpo.backends.kept_unsloth import KeptUnsloth

        runs = [config, *self._configs]  # a run may have raised its lengths as it began
        self._unsloth = self._unsloth or KeptUnsloth(runs, tokenizer, adapter, self._cleanup)
        return self._unsloth.backend(config, tokenizer, adapter, checkpoint)

    def close(self) -> None:
        self._portable = self._unsloth = None
        try:
            self._cleanup.close()
        except Exception as error:  # the results, or the error that brought us here, matter more
            log.warning("The model did not shut down, so its memory may stay in use: %s", error)

    def _portable_copy(self, config: Config, *arguments: Any) -> Any:
        """Return new modules, which a run may change as it likes, around the same frozen tensors."""
        from fastgrpo.backends.portable.loading import load_model

        if self._portable is None:
            self._portable = load_model(config, *arguments)
        frozen = [] if config.model.full_finetuning else self._portable.parameters()
        return deepcopy(self._portable, {id(parameter): copy(parameter) for parameter in frozen})
