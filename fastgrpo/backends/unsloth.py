"""The Unsloth backend: Unsloth's kernels train, on the same copy of the weights that vLLM samples with."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgrpo.backends import room, switches
from fastgrpo.backends.base import ACTIVATIONS, Backend
from fastgrpo.backends.head import CHUNK_LOGITS, agree
from fastgrpo.backends.predictions import MicroBatch, Wanted
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.backends.unsloth_loading import USE_PORTABLE, WITHOUT_VLLM, Base, add_adapter, load_base
from fastgrpo.backends.vllm_engine import Engine, check_lora
from fastgrpo.config import Config, ModelConfig
from fastgrpo.core import RunError
from fastgrpo.core.records import Row, Tokens
from fastgrpo.core.shapes import attends_to_everything

log = logging.getLogger(__name__)

_MARGIN = 2  # the estimate of activations is rough, and some of what torch has cached cannot be reused


def load(
    config: Config, tokenizer: Tokenizer, adapter: Path | None, trainable: bool, checkpoint: Path | None
) -> Backend:
    with ExitStack() as cleanup:
        base = load_base([config], tokenizer, adapter, trainable, cleanup)
        backend = on_base(base, config, tokenizer, adapter, trainable, checkpoint)
        backend.cleanup = cleanup.pop_all()
    return backend


def on_base(
    base: Base, config: Config, tokenizer: Tokenizer, adapter: Path | None, trainable: bool, checkpoint: Path | None
) -> "UnslothBackend":
    """Give the loaded model its adapter, and return its backend."""
    model = base.model
    if adapter or trainable:
        model = add_adapter(model, config, check_lora(config, adapter, trainable, USE_PORTABLE), adapter, checkpoint)
    backend = UnslothBackend(config, tokenizer, model, base.dtype, base.engine)
    # Where float16 overflows, as in Gemma 3, Unsloth keeps parts in float32 and refuses a loss scale.
    if getattr(model, "_unsloth_forced_float32", False):
        backend.mixed_precision = None
    if trainable or config.teacher.distils:  # a teacher gives log-probs too
        backend.prepare_updates(config.model, base.context)
    return backend


def adopt(config: Config, tokenizer: Tokenizer, model: Any, dtype: torch.dtype) -> Backend:
    engine = Engine(model.vllm_engine) if config.model.vllm else None
    backend = UnslothBackend(config, tokenizer, model, dtype, engine)
    backend.prepare_updates(config.model, config.model.max_seq_length)
    return backend


class UnslothBackend(Backend):
    _calls_decoder = False  # whether hidden states come from the decoder, as Unsloth's own forward is missing
    _has_run_out = False  # of memory, in an earlier update
    packs_rows = False  # whether a micro-batch is one line of rows end to end, in place of padded ones
    shares_prompts = False  # whether that line holds each prompt once

    def __init__(
        self, config: Config, tokenizer: Tokenizer, model: Any, dtype: torch.dtype, engine: Engine | None
    ) -> None:
        super().__init__(config, tokenizer, model, dtype)
        self.engine = engine
        self.cleanup = ExitStack()  # what `close` has to undo, which for a script's model is nothing
        self._recomputes = config.model.gradient_checkpointing
        self._checkpointing = False if self._recomputes is False else "unsloth"

    def prepare_updates(self, settings: ModelConfig, context: int) -> None:
        """Check the model's head, and find out how its rows can be laid out."""
        self._check_head(settings)
        self.packs_rows = self._can_pack(context)
        self.shares_prompts = settings.share_prompts and self._can_share_prompts()

    def predict(self, rows: Sequence[Row], wanted: Wanted) -> Iterator[MicroBatch]:
        self._plan = self._make_room(rows)
        recomputes = self._plan.recomputes and torch.is_grad_enabled()
        # `train()` alone would leave gradient checkpointing off after `for_inference()`.
        self.model.for_training(use_gradient_checkpointing=self._checkpointing if recomputes else False)
        return super().predict(rows, wanted)

    def use_less_memory(self, longest_row: int) -> bool:
        """Turn standby and checkpointing on for good, where allowed. If memory runs out again, halve the batches."""
        if self._has_run_out:
            return super().use_less_memory(longest_row)
        self._has_run_out = True
        return True

    def hidden_states(self, input_ids: Tensor, **inputs: Any) -> Tensor:
        if self._calls_decoder:
            return super().hidden_states(input_ids, **inputs)
        # Calling the decoder directly would skip the causal mask that the outer forward sets for xformers.
        with switches.environment(UNSLOTH_RETURN_HIDDEN_STATES="1"):
            return self.model(input_ids=input_ids, use_cache=False, **inputs).logits

    def close(self) -> None:
        try:
            with self.cleanup:
                super().close()
        except Exception as error:  # the results, or the error that brought us here, matter more
            log.warning("The model did not shut down, so its memory may stay in use: %s", error)

    def _make_room(self, rows: Sequence[Row]) -> room.Plan:
        """Return the quickest plan that should fit. vLLM sleeps only if none does, since waking it takes time."""
        plans = room.plans(self.micro_batch_tokens, self._recomputes)
        if not rows:
            return plans[0]
        plan = None if self._has_run_out else self._first_that_fits(plans, rows)
        if plan:
            return plan
        if self.engine:
            self.engine.stand_by()
        if self._has_run_out:
            return room.Plan(self.micro_batch_tokens, recomputes=True)
        return self._first_that_fits(plans, rows) or plans[-1]

    def _first_that_fits(self, plans: Sequence[room.Plan], rows: Sequence[Row]) -> room.Plan | None:
        free = self.free_bytes()
        return next((plan for plan in plans if self._needed_bytes(plan, rows) < free), None)

    def _needed_bytes(self, plan: room.Plan, rows: Sequence[Row]) -> int:
        """Estimate what an update on these rows adds to the memory that is in use."""
        lengths = [len(row.inputs) for row in rows]
        tokens = max(min(sum(lengths), plan.tokens), *lengths)
        activations = self._activation_bytes(tokens)
        if plan.recomputes:  # each layer's input, and everything of one layer
            layers = self.shape.num_hidden_layers
            activations = activations * (layers + ACTIVATIONS) // (layers * ACTIVATIONS)
        logits = 3 * 4 * CHUNK_LOGITS[self.device.type]  # three float32 copies of a chunk
        # Adam makes its moments in the first step, once the activations are gone.
        moments = 2 * sum(parameter.nbytes for parameter in self.trainable_parameters)
        return max(_MARGIN * activations + logits, moments)

    def free_bytes(self) -> int:
        return room.free_gpu_bytes(self.device) if self.device.type == "cuda" else super().free_bytes()

    def _forward(self, rows: Sequence[Row]) -> tuple[Tensor, Sequence[int]]:
        return self._forward_packed(rows, self.shares_prompts) if self.packs_rows else super()._forward(rows)

    def _forward_packed(self, rows: Sequence[Row], share_prompts: bool) -> tuple[Tensor, Sequence[int]]:
        """Run the rows end to end in one line. With `share_prompts`, neighbours hold one copy of their prompt."""
        tokens: list[int] = []
        positions: list[int] = []
        starts, groups = [], []  # what to add to each row's sources, and each stem's length with its rows' lengths
        for stem, alike in groupby(rows, lambda row: _stem(row, share_prompts)):
            tokens += stem
            positions += range(len(stem))
            own_lengths = []
            for row in alike:
                starts.append(len(tokens) - len(stem))
                tokens += row.inputs[len(stem) :]
                positions += range(len(stem), len(row.inputs))
                own_lengths.append(len(row.inputs) - len(stem))
            groups.append((len(stem), own_lengths))
        if share_prompts:
            from unsloth.utils.prefix_grouper_kernel import build_seg_info_multigroup

            layout = {"prefix_seg_info": build_seg_info_multigroup(groups, self.device)[0]}
        else:
            layout = {"packed_seq_lengths": self.tensor([len(row.inputs) for row in rows]).int()}
        layout["position_ids"] = self.tensor(positions)[None]
        return self.hidden_states(self.tensor(tokens)[None], **layout)[0], starts

    def _in_order(self, rows: Iterable[Row]) -> list[Row]:
        return sorted(rows, key=lambda row: row.prompt) if self.shares_prompts else super()._in_order(rows)

    def _how_many_fit(self, rows: Sequence[Row]) -> int:
        if not self.packs_rows:
            return min(super()._how_many_fit(rows), self._plan.tokens // len(rows[0].inputs))
        added = []  # by how much each row makes the line longer
        for stem, (first, *others) in groupby(rows, lambda row: _stem(row, self.shares_prompts)):
            added += [len(first.inputs)] + [len(row.inputs) - len(stem) for row in others]
        return sum(total <= self._plan.tokens for total in accumulate(added))

    def _can_pack(self, context: int) -> bool:
        """Check that a packed row gives what it gives alone. Only Unsloth's own attention is trusted with this."""
        if self._calls_decoder or os.environ.get("UNSLOTH_USE_NEW_MODEL") == "1":
            return False
        rope = (getattr(self.shape, "rope_parameters", None) or {}).get("rope_type")
        if rope in ("dynamic", "longrope"):  # these take their frequencies from the length of the whole line
            return False
        return attends_to_everything(self.shape, context) and self._packs_correctly(share_prompts=False)

    def _can_share_prompts(self) -> bool:
        """Check that Unsloth's FlexAttention kernel suits the card and the model. It applies no cap to the scores."""
        is_capped = getattr(self.shape, "attn_logit_softcapping", None)
        if self.packs_rows and not is_capped and torch.cuda.get_device_capability() >= (8, 0):
            try:
                if self._packs_correctly(share_prompts=True):
                    return True
            except Exception as error:  # whatever torch's compiler raises
                raise RunError(f"Unsloth could not share prompts: {error}\nUnset model.share_prompts.") from error
        log.warning("model.share_prompts has no effect with this model or GPU; see docs/hardware.md.")
        return False

    def _packs_correctly(self, share_prompts: bool) -> bool:
        """Compare the last row of a small line with the same row alone. It is short, so that any leak shows."""
        pairs = [((1, 2, 3), (4, 5, 6, 7, 8)), ((9, 10), (11, 12, 13, 14)), ((9, 10), (15, 16))]
        rows = [Row(prompt + rest, (False,) * len(prompt) + (True,) * len(rest)) for prompt, rest in pairs]
        sources = self.tensor(rows[-1].sources)
        with torch.no_grad(), self.autocast():
            packed, starts = self._forward_packed(rows, share_prompts)
            alone = self.hidden_states(self.tensor(rows[-1].inputs)[None])[0]
        return agree(packed[starts[-1] + sources], alone[sources])

    def _set_training(self, training: bool) -> None:
        if training:
            self.model.for_training(use_gradient_checkpointing=self._checkpointing)
        else:
            self.model.for_inference()

    def _check_head(self, settings: ModelConfig) -> None:
        probe = self.tensor(range(1, 9))[None]
        with torch.no_grad(), self.autocast():
            try:
                with switches.environment(UNSLOTH_RETURN_HIDDEN_STATES="0", UNSLOTH_RETURN_LOGITS="1"):
                    logits = self.model(input_ids=probe, use_cache=False).logits
            except RuntimeError as error:  # as when it cannot find a layer's weights among vLLM's
                remedy = WITHOUT_VLLM if settings.vllm else "Try model.backend=portable."
                raise RunError(f"Unsloth loaded {settings.name}, but cannot run it: {error}\n{remedy}") from error
            # Unsloth's forward is not in place if this process built the architecture before, as a dry run does.
            self._calls_decoder = self.hidden_states(probe).shape == logits.shape
            self.head.check(self.hidden_states(probe), logits)


def _stem(row: Row, share_prompts: bool) -> Tokens:
    """Return what a row may share. It keeps its prompt's last token, which predicts its first target."""
    return row.prompt[:-1] if share_prompts else ()
