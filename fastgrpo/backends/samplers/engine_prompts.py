"""Prompts for vLLM's engine. It reads the very ids that the update does, and only the pixels are its own work."""

from functools import lru_cache
from typing import Any

import torch

from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.core import RunError
from fastgrpo.core.pictures import Picture, PictureToken
from fastgrpo.core.records import Tokens

_OPEN_PICTURES = 16  # a group's rows start one after the other, so few need to stay decoded


class EnginePrompts:
    def __init__(self, engine: Any, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._open = lru_cache(_OPEN_PICTURES)(Picture.open)

    def of(self, ids: Tokens) -> dict[str, Any]:
        """Return the engine's input. Add it at once: vLLM sends a picture's pixels only with its first request."""
        if min(ids) >= 0:
            return {"type": "token", "prompt_token_ids": list(ids)}
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        placeholder = self._tokenizer.processor.placeholder
        items, hashes, ranges = [], [], []
        for picture, places in _places_of_pictures(ids):
            alone = self._process(picture, len(places))
            items += alone["mm_kwargs"]["image"]
            hashes += alone["mm_hashes"]["image"]
            is_own = torch.tensor([token < 0 for token in ids[places[0] : places[-1] + 1]])  # text parts its tiles
            ranges.append(PlaceholderRange(places[0], len(is_own), None if is_own.all() else is_own))
        tokens = [placeholder if token < 0 else token for token in ids]
        return mm_input(tokens, MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": ranges})

    def _process(self, picture: Picture, tokens: int) -> Any:
        """Have vLLM process one picture. Given the whole prompt, it would take only one, and write other newlines."""
        processor = self._tokenizer.processor
        prompt = {
            "prompt_token_ids": [self._tokenizer.pretrained.convert_tokens_to_ids(processor.slot)],
            "multi_modal_data": {"image": [self._open(picture)]},
            "multi_modal_uuids": {"image": [picture.digest]},  # which keys its caches, of features and of prefixes
            "mm_processor_kwargs": processor.settings,
        }
        [processed] = self._engine.renderer.render_cmpl([prompt])
        count = processed["prompt_token_ids"].count(processor.placeholder)
        if count != tokens:
            raise RunError(
                f"vLLM makes {count} tokens of a picture, and the model's processor {tokens}. Set model.vllm=false."
            )
        return processed


def _places_of_pictures(ids: Tokens) -> list[tuple[Picture, list[int]]]:
    """Return each picture with the places of its tokens. One that is shown twice comes twice."""
    found: list[tuple[Picture, list[int]]] = []
    for place, token in enumerate(ids):
        if isinstance(token, PictureToken):
            if token.index == 0:
                found.append((token.picture, []))
            found[-1][1].append(place)
    return found
