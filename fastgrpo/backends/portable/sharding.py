"""`train.shard`: the model's weights split over the ranks by FSDP2. An adapter stays whole on every rank.

Each layer is gathered for its turn in a pass, so all ranks must make the same passes in the same order. Their real
work is uneven, so a rank that has no pass to make, or another kind, makes an empty one. See `ranks.need`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from fastgrpo.backends import targets
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.backends.portable.update import SharedUpdate
from fastgrpo.backends.predictions import MicroBatch, Wanted
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config
from fastgrpo.core import RunError, UserError, ranks
from fastgrpo.core.records import Row
from fastgrpo.core.shards import local, split_like, whole_on_writer

_TRAINED = "trained"  # it sorts after "base" and "reference", so a rank with those swapped in helps only with them


class _Work(IntEnum):
    """In the order of their turns. A rank that computes no gradient thus never has to help with one."""

    OUTER = 1  # gather what is outside the text layers
    FORWARD = 2
    BACKWARD = 3  # a forward pass, and then its backward pass
    SAVE = 4
    LOAD = 5


class _Need(NamedTuple):
    weights: str
    work: _Work
    folder: str = ""


class _Outer(torch.nn.Module):
    """FSDP's root, which owns all but the text layers. Our callers reach the decoder and the head past any root."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> None:
        """FSDP sets itself up in its root's first pass."""


def split(model: Any, device: torch.device) -> Any:
    """Move this rank's share of a model from the host to the device, a layer at a time, and return FSDP's root."""
    has_adapter = hasattr(model, "peft_config")
    causal_lm = model.get_base_model() if has_adapter else model
    decoder = causal_lm.get_submodule(targets.decoder_name(causal_lm))
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError("train.shard finds no layers to split in this model. Unset it.")
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (ranks.count(),)),
        "ignored_params": {each for each in model.parameters() if has_adapter and each.requires_grad},
    }
    root: Any = _Outer(model)
    for unit in (*layers, root):
        fully_shard(unit.to(device), **options)
        # The rows' weights make the loss a mean already, and an empty pass leaves some weights without a gradient.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    # transformers' trainer would move it again. That copies the outer weights, and the root would keep the old ones.
    model.to = lambda *_, **__: model
    with torch.no_grad():
        root()
    root.reset_iter_state()
    return root


class ShardedBackend(PortableBackend):
    packs_weights = False  # a packed copy would be the whole model again

    def __init__(self, config: Config, tokenizer: Tokenizer, root: Any, dtype: torch.dtype) -> None:
        self._root = root
        self._weights = _TRAINED  # those that are swapped in
        self._is_helping = False
        super().__init__(config, tokenizer, root.model, dtype, is_mixed=False)
        self.trains_shards = not self.has_adapter
        self.decoder.register_forward_pre_hook(self._before_decoder)
        for module in self.vision.tower:  # a picture is encoded ahead of the decoder's pass
            module.register_forward_pre_hook(lambda *_: self._begin(_Work.OUTER))
        for module in (self.decoder, *self.vision.tower):
            module.register_forward_hook(self._after_forward)
        ranks.help_with_needs(self._help)

    def predict(self, rows: Sequence[Row], wanted: Wanted) -> Iterator[MicroBatch]:
        if self.shares_prefixes:  # without stems, whose backward passes would come out of turn
            yield from SharedUpdate(self, rows, wanted).separate_micro_batches()
        else:
            yield from super().predict(rows, wanted)
        self._root.reset_iter_state()

    @contextmanager
    def inference(self, trained: bool) -> Iterator[None]:
        with super().inference(trained):
            yield
        self._root.reset_iter_state()

    def autocast(self) -> AbstractContextManager[Any]:
        # The cache would keep a 16-bit copy of each layer that has been gathered.
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def use_less_memory(self, longest_row: int) -> bool:
        raise RunError(  # the other ranks are in the middle of the pass
            f"Out of memory at {self.micro_batch_tokens} tokens a pass. "
            "Run the same command with a lower train.micro_batch_tokens, or on more ranks."
        )

    def state_to_save(self) -> dict[str, Tensor] | None:
        if self.has_adapter:
            return None
        ranks.need(_Need(_TRAINED, _Work.SAVE))
        state = self._gather()
        ranks.end_need()
        return state

    def load(self, folder: Path) -> None:
        if self.has_adapter:
            super().load(folder)
        else:
            ranks.need(_Need(_TRAINED, _Work.LOAD, str(folder)))
            ranks.end_need()  # each reads for itself
            self._load_shards(folder)

    def reference_policy(self) -> AbstractContextManager[None]:
        return super().reference_policy() if self.has_adapter else self._with_shards("reference")

    def policy(self, trained: bool) -> AbstractContextManager[Any]:
        return super().policy(trained) if self.has_adapter or trained else self._with_shards("base")

    def unload(self) -> None:
        ranks.help_with_needs(None)
        super().unload()
        del self._root

    @contextmanager
    def _checking(self) -> Iterator[None]:
        self._root.unshard()  # every rank makes the same checks, so none need be announced
        with super()._checking():
            yield
        self._root.reset_iter_state()

    def _before_decoder(self, *_: Any) -> None:
        self._begin(_Work.BACKWARD if torch.is_grad_enabled() else _Work.FORWARD)

    def _after_forward(self, *_: Any) -> None:
        if not self._is_helping:
            ranks.end_need()

    def _begin(self, work: _Work) -> None:
        """Wait for the other ranks, and gather the outer weights. They stay for the head, which follows the pass."""
        if not self._is_helping:
            ranks.need(_Need(self._weights, work))
        self._root.reset_iter_state()  # all ranks then start from the same state, whatever each did last
        with torch.inference_mode(False):  # FSDP keeps the tensors, for passes with a gradient too
            self._root.unshard()

    def _help(self, need: _Need) -> None:
        self._is_helping = True
        with nullcontext() if need.weights == self._weights else self._with_shards(need.weights):
            if need.work is _Work.OUTER:
                self._begin(need.work)
            elif need.work is _Work.SAVE:
                self._gather()
            elif need.work is _Work.LOAD:
                self._load_shards(Path(need.folder))
            else:
                self._empty_pass(has_gradient=need.work is _Work.BACKWARD)
        self._root.reset_iter_state()
        self._is_helping = False

    def _empty_pass(self, has_gradient: bool) -> None:
        with torch.set_grad_enabled(has_gradient), self.autocast():
            hidden = self.hidden_states(self.tensor([1, 2])[None])
        if has_gradient:
            hidden.backward(torch.zeros_like(hidden))

    @contextmanager
    def _with_shards(self, name: str) -> Iterator[None]:
        """Swap this rank's share of other weights in. They are copied, since FSDP holds on to its own tensors."""
        trained = [local(each).to("cpu", copy=True) for each in self.trainable_parameters]
        self._fill(self._base_weights if name == "base" else self.reference_weights)
        self._weights = name
        try:
            yield
        finally:
            self._weights = _TRAINED
            self._fill(trained)

    def _fill(self, shards: Sequence[Tensor]) -> None:
        for parameter, shard in zip(self.trainable_parameters, shards, strict=True):
            local(parameter).copy_(shard)

    def _gather(self) -> dict[str, Tensor]:
        self._root.reset_iter_state()
        state = self.model.state_dict(keep_vars=True)
        whole = {id(tensor): whole_on_writer(tensor) for tensor in dict.fromkeys(state.values())}  # tied ones once
        return {name: whole[id(tensor)] for name, tensor in state.items()}

    def _load_shards(self, folder: Path) -> None:
        self._root.reset_iter_state()
        saved = self.read_whole(folder)
        for name, tensor in self.model.state_dict().items():
            local(tensor).copy_(local(split_like(tensor, saved[name])))
