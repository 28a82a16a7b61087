"""Token ids that a script has made, as ours."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from fastgrpo.backends.base import Backend
from fastgrpo.core import UserError
from fastgrpo.core.pictures import Picture
from fastgrpo.core.records import Tokens


def as_list(values: Any) -> Any:
    """Return a tensor, an array or a tuple as a list, and anything else as it is."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return list(values) if isinstance(values, tuple) else values


def read_ids(values: Any, name: str, backend: Backend) -> Tokens:
    ids = as_list(values)
    size = len(backend.model.get_input_embeddings().weight)
    if not (isinstance(ids, list) and all(isinstance(token, Integral) and 0 <= int(token) < size for token in ids)):
        raise UserError(f"{name} should be a list of token ids below {size}, not {ids!r:.80}.")
    return tuple(map(int, ids))


def read_prompt(values: Any, pictures: Sequence[Picture], name: str, backend: Backend) -> Tokens:
    """Also put the pictures' own tokens in place of the processor's placeholders."""
    ids = read_ids(values, name, backend)
    if not ids:
        raise UserError(f"{name} is empty, so nothing predicts the completion's first token.")
    if not pictures:
        return ids
    processor = backend.tokenizer.processor
    own: list[int] = []
    for picture in pictures:
        own += picture.tokens(processor.layout(picture.size).tokens)
    found = ids.count(processor.placeholder)
    if found != len(own):
        raise UserError(
            f"{name} has {found} image tokens, and the prompt's pictures take {len(own)}. "
            "Encode the prompt with the processor, as trainer._tokenize_prompts does."
        )
    unused = iter(own)
    return tuple(next(unused) if token == processor.placeholder else token for token in ids)
