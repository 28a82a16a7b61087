"""Shows pictures to the model. Each is encoded once, and its features serve every later pass over its tokens."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, groupby
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fastgrpo.backends import targets
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.core.hardware import GIB
from fastgrpo.core.pictures import Picture, PictureToken, pictures_of

_KEPT_BYTES = GIB  # of features, in the host's memory


class Vision:
    """The vision tower of a model. With a text model, or rows of text alone, its methods change nothing."""

    def __init__(self, model: Any, decoder: Any, tokenizer: Tokenizer, device: torch.device) -> None:
        self._decoder = decoder  # it holds the tower and the text layers
        self._tokenizer = tokenizer
        self._device = device
        self._kept: OrderedDict[Picture, Tensor] = OrderedDict()  # the last one is the most recently used
        self._kept_bytes = 0
        self.tower = targets.tower(model) if tokenizer.image_ids else []
        weights = chain.from_iterable(module.named_parameters() for module in self.tower)
        self.is_fixed = not any(weight.requires_grad or "lora_" in name for name, weight in weights)
        """Whether a picture's features are the same under every policy, so that they can be kept."""
        self.sees_both_ways = model.config.model_type == "gemma3"
        """Whether a picture's tokens see those of it that follow them, too."""
        self.speeding_up: Callable[[], AbstractContextManager[Any]] = nullcontext  # a backend's way, for a fixed tower

    @contextmanager
    def showing(self, rows: Sequence[Sequence[int]]) -> Iterator[dict[str, Any]]:
        """Yield the model's arguments for rows of one length. Meanwhile, it takes our features for its encoder's.

        So the model itself puts them in place, wherever its family wants them.
        """
        tokens = [token for token in chain.from_iterable(rows) if isinstance(token, PictureToken)]
        inputs = {"input_ids": self._input_ids(rows) if tokens else torch.tensor(rows, device=self._device)}
        if not tokens:
            yield inputs
            return
        embeddings, *deeper = self._features_of(tokens)
        # Qwen's models join a list of pictures, and the others scatter one tensor, whatever its shape.
        output = SimpleNamespace(pooler_output=embeddings[None], deepstack_features=deeper)
        if self._has_grids:
            output.pooler_output = [embeddings]
        with patch.object(self._decoder, "get_image_features", lambda *_, **__: output):
            yield inputs | {"pixel_values": embeddings.new_zeros(1)}

    def layout(self, rows: Sequence[Sequence[int]]) -> dict[str, Any]:
        """Return the arguments from which the model works out positions and masks, for whole rows of one length."""
        pictures = pictures_of(chain.from_iterable(rows))
        if not (pictures and (self._has_grids or self.sees_both_ways)):
            return {}
        types = torch.tensor([[token < 0 for token in row] for row in rows], device=self._device).long()
        if self.sees_both_ways:
            return {"token_type_ids": types}
        grids = [self._tokenizer.processor.layout(picture.size).grid for picture in pictures]
        return {"mm_token_type_ids": types, "image_grid_thw": torch.cat(grids).to(self._device)}

    def positions(self, ids: Sequence[int]) -> Tensor | None:
        """Return the tokens' positions on [3, tokens], or None if they simply count up.

        Qwen numbers a picture's tokens by frame, row and column, and the text goes on from the largest number.
        """
        layout = self.layout([ids]) if self._has_grids else {}
        return self._decoder.get_rope_index(self._input_ids([ids]), **layout)[0][:, 0] if layout else None

    def shift(self, ids: Sequence[int]) -> int:
        """Return by how much the position of a text token after `ids` differs from its index."""
        positions = self.positions(ids)
        return 0 if positions is None else int(positions.max()) + 1 - len(ids)

    @property
    def _has_grids(self) -> bool:
        return hasattr(self._decoder, "get_rope_index")

    def _input_ids(self, rows: Sequence[Sequence[int]]) -> Tensor:
        placeholder = self._tokenizer.processor.placeholder
        return torch.tensor([[placeholder if token < 0 else token for token in row] for row in rows]).to(self._device)

    def _features_of(self, tokens: Sequence[PictureToken]) -> Tensor:
        """Return the tokens' features on [levels, tokens, hidden]. Only Qwen3-VL has more than one level."""
        features = {picture: self._features(picture) for picture in dict.fromkeys(each.picture for each in tokens)}
        parts = []
        for picture, own in groupby(tokens, lambda token: token.picture):
            indices = torch.tensor([token.index for token in own], device=self._device)
            parts.append(features[picture].index_select(1, indices))
        return torch.cat(parts, 1)

    def _features(self, picture: Picture) -> Tensor:
        if not self.is_fixed:
            return self._encode(picture)
        if picture not in self._kept:
            with torch.inference_mode(False), torch.no_grad(), self.speeding_up():
                self._kept[picture] = self._encode(picture).cpu()
            self._kept_bytes += self._kept[picture].nbytes
        self._kept.move_to_end(picture)
        while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        return self._kept[picture].to(self._device)

    def _encode(self, picture: Picture) -> Tensor:
        """Encode one picture alone, so that its features never depend on a batch, and a resumed run gets the same."""
        pixels = self._tokenizer.processor.pixels(picture)
        inputs = {name: tensor.to(self._device) for name, tensor in pixels.items()}
        output = self._decoder.get_image_features(**inputs, return_dict=True)
        embeddings = torch.cat(list(output.pooler_output))  # of its tiles
        return torch.stack([embeddings, *(getattr(output, "deepstack_features", None) or ())])
