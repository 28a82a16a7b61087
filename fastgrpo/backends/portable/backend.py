"""The portable backend: the shared path where the architecture allows it, and the plain path elsewhere."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from fastgrpo.backends.base import Backend
from fastgrpo.backends.head import agree
from fastgrpo.backends.portable.projections import Projections
from fastgrpo.backends.portable.tree import ATTENTION, Tree
from fastgrpo.backends.portable.update import SharedUpdate
from fastgrpo.backends.predictions import MicroBatch, Wanted
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config
from fastgrpo.core import UserError
from fastgrpo.core.records import Row
from fastgrpo.core.shapes import attends_to_everything, attention_window

log = logging.getLogger(__name__)


class PortableBackend(Backend):
    packs_weights = True  # whether a CPU's projections may keep copies of their weights

    def __init__(self, config: Config, tokenizer: Tokenizer, model: Any, dtype: torch.dtype, is_mixed: bool) -> None:
        super().__init__(config, tokenizer, model.eval(), dtype)
        tower = self.vision.tower if self.vision.is_fixed and self.packs_weights else []
        apart = tower if self.packs_weights else [self.causal_lm]
        self.projections = Projections(self.causal_lm, dtype, is_mixed, apart)
        # In the same arithmetic, whether a rollout or an update is the first to need a picture.
        self.vision.speeding_up = Projections(torch.nn.ModuleList(tower), dtype, is_mixed).for_training
        self.sampler_differs |= self.projections.are_rounded
        self.cache_dtype = torch.bfloat16 if self.projections.are_rounded else dtype
        self.head.multiply_back = partial(self.projections.multiply_back, self.head.linear)
        with self._checking():
            self._check_head(config.model.name)
            self.shares_prefixes = self._try_sharing(config)
        if self.shares_prefixes:  # our attention has no window
            self.context = min(self.context, attention_window(tokenizer.shape) or self.context)
        else:
            log.info("This model cannot share prompts between rows, so it takes the slower, plain path.")
        self._may_checkpoint = config.model.gradient_checkpointing is not False

    @contextmanager
    def inference(self, trained: bool) -> Iterator[None]:
        projections = nullcontext() if self.shares_prefixes else self.projections.for_plain_path()
        with projections, super().inference(trained):
            yield

    def predict(self, rows: Sequence[Row], wanted: Wanted) -> Iterator[MicroBatch]:
        # A CPU that runs out of memory kills the process, without an error, so its need is estimated ahead.
        if torch.is_grad_enabled() and self.device.type == "cpu":
            longest = max((len(row.inputs) for row in rows), default=0)
            if self._activation_bytes(self.micro_batch_tokens + longest) > self.free_bytes():
                self.start_checkpointing()
        if self.shares_prefixes:
            with self.projections.for_training():
                yield from SharedUpdate(self, rows, wanted).micro_batches()
        else:
            with self.projections.for_plain_path():
                yield from super().predict(rows, wanted)

    def use_less_memory(self, longest_row: int) -> bool:
        return super().use_less_memory(longest_row) or self.start_checkpointing()

    def start_checkpointing(self) -> bool:
        """Turn gradient checkpointing on and return True, unless it is on already or the user has ruled it out."""
        if not self._may_checkpoint or self.causal_lm.is_gradient_checkpointing:
            return False
        log.info("Gradient checkpointing is on.")
        self.causal_lm.gradient_checkpointing_enable({"use_reentrant": False})
        return True

    def unload(self) -> None:
        super().unload()
        del self.projections

    @contextmanager
    def _checking(self) -> Iterator[None]:
        with torch.no_grad(), self.autocast():
            yield

    def _check_head(self, name: str) -> None:
        probe = self.tensor(range(1, 9))[None]
        try:
            hidden = self.hidden_states(probe)
            logits = self.causal_lm(input_ids=probe).logits
        except Exception as error:  # whatever the architecture's own code raises
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise UserError(f"{name} loads, but does not run on text: {cause}\nSee docs/models.md.") from error
        self.head.check(hidden, logits)

    def _try_sharing(self, config: Config) -> bool:
        """Switch to our attention if a tree gives what separate rows give."""
        model = self.causal_lm
        if self.learns_prompt or not model.is_backend_compatible() or self.shape._attn_implementation != "sdpa":
            return False
        if not attends_to_everything(self.shape, config.model.max_seq_length):  # the probe is too short to notice
            return False
        rows = [(1, 2, 3, 4), (1, 5, 6, 7)]
        expected = self.hidden_states(torch.stack([self.tensor(row) for row in rows]))
        model.set_attn_implementation(ATTENTION)
        tree = Tree(rows)
        hidden = tree.run(self.decoder, self.vision, keep_key_values=True)
        shapes = {part.shape for pair in tree.key_values.values() for part in pair}
        is_uniform = set(tree.key_values) == set(range(self.shape.num_hidden_layers)) and len(shapes) == 1
        if is_uniform and agree(hidden[self.tensor(tree.paths[1])], expected[1]):
            return True
        model.set_attn_implementation("sdpa")
        return False
