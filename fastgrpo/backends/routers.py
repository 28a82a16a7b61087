"""Records which experts a mixture-of-experts model sends each token to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastgrpo.core import UserError


class Routers:
    def __init__(self, decoder: Any, shape: Any) -> None:
        self._decoder = decoder
        self._shape = shape
        # The config cannot tell: a dense model's architecture may allow experts.
        self.exist = any("expert" in name or "moe" in name for name, _ in decoder.named_parameters())

    @contextmanager
    def recording(self, is_wanted: bool) -> Iterator[list[Tensor]]:
        """Yield a list, to which each pass of the decoder adds its routing, on [tokens, 2, experts].

        That holds each expert's probability and whether it was chosen, both as means over the layers.
        """
        passes: list[Tensor] = []
        if not is_wanted:
            yield passes
            return
        with (
            self._decoder.register_forward_pre_hook(_asking_for_logits, with_kwargs=True),
            self._decoder.register_forward_hook(lambda _, __, output: passes.append(self._routing(output))),
        ):
            yield passes

    def _routing(self, output: Any) -> Tensor:
        layers = getattr(output, "router_logits", None)
        per_token = getattr(self._shape, "num_experts_per_tok", None)
        if not (layers and per_token):
            raise UserError("This model does not report how it routes tokens. Set router_aux_loss_coef=0.0.")
        probabilities = torch.stack(layers).flatten(1, -2).float().softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(per_token).indices, 1)
        return torch.stack([probabilities.mean(0), chosen.mean(0)], 1)


def _asking_for_logits(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, options | {"output_router_logits": True}
