"""Hands the adapter to vLLM: merged into 16-bit weights, which is faster, unless rounding would lose it.

The sampler's gap cannot tell. A small adapter moves a log-prob by less than two 16-bit passes differ anyway, so the
gap looks the same with all of it lost. The loss is measured on the weights instead.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from fastgrpo.backends import switches
from fastgrpo.core.errors import RunError

log = logging.getLogger(__name__)

MOST_LOST = 0.1
_ROWS = 32  # of each weight, which stand for all of it
_ADAPTER = "default"


class AdapterRequests:
    """Each choice follows from the weights alone, so a resumed run makes the same ones."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._scratch = TemporaryDirectory(prefix="fastgrpo-")  # Unsloth writes the adapter's config there
        self._has_explained = False

    @contextmanager
    def current(self, may_merge: bool) -> Iterator[Any]:
        """The `lora_request` for one sampling call. Nothing that was cached under older weights is reused."""
        layers = mergeable_layers(self._model) if may_merge and switches.allows_merging() else []
        if layers and self._survives_merging(layers):
            before = _fingerprint(layers)
            yield self._model.load_lora(self._scratch.name, load_tensors=True)
            if not torch.equal(_fingerprint(layers), before):
                raise RunError(
                    "Unsloth did not restore the model's weights after sampling with the adapter merged. "
                    f"Run the same command with {switches.MERGE}=0."
                )
        else:
            with switches.environment(**{switches.MERGE: "0"}):
                request = self._model.load_lora(self._scratch.name, load_tensors=True)
            yield request

    def close(self) -> None:
        vars(self._model).pop("_unsloth_merged_rollout_state", None)  # it holds the shared weights
        self._scratch.cleanup()

    def _survives_merging(self, layers: Sequence[Any]) -> bool:
        lost = share_lost(layers)
        if lost > MOST_LOST and not self._has_explained:
            log.info("Merging would round away %.0f%% of the adapter, so it stays apart until it grows.", 100 * lost)
            self._has_explained = True
        return lost <= MOST_LOST


def mergeable_layers(model: Any) -> list[Any]:
    """The adapter's layers, or none unless every one of them stands on a plain 16-bit weight."""
    layers = [module for module in model.modules() if _ADAPTER in getattr(module, "lora_A", ())]
    return layers if all(_is_plain(layer.base_layer) for layer in layers) else []


@torch.no_grad()
def share_lost(layers: Sequence[Any]) -> float:
    """How much of the adapter's change D is missing from the change R that merging makes: 1 - <R, D> / <D, D>.

    A change of less than half a weight's last place rounds to nothing, which pulls every rollout towards the base
    model. The rest of the error is noise of at most that size, and the sampler correction deals with it.
    """
    products = []
    for layer in layers:
        weight = _some_rows(layer.base_layer.weight)
        up, down = _some_rows(layer.lora_B[_ADAPTER].weight), layer.lora_A[_ADAPTER].weight
        wanted = layer.scaling[_ADAPTER] * up.float() @ down.float()
        made = (weight.float() + wanted).to(weight.dtype).float() - weight.float()
        products.append(torch.stack([(made * wanted).sum(), wanted.square().sum()]))
    kept, whole = torch.stack(products).sum(0).tolist()
    return 1 - kept / whole if whole else 0.0


def _is_plain(base: Any) -> bool:
    return type(base) is torch.nn.Linear and base.weight.dtype in (torch.bfloat16, torch.float16)


def _some_rows(matrix: Tensor) -> Tensor:
    return matrix[:: max(1, len(matrix) // _ROWS)]


def _fingerprint(layers: Sequence[Any]) -> Tensor:
    """A copy of the bits in some rows of every base weight."""
    return torch.cat([_some_rows(layer.base_layer.weight).flatten().view(torch.int16) for layer in layers])
