"""Turns logits into tokens. A row's randomness is fixed ahead, so batching never changes what it samples."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.core import DivergedError
from fastgrpo.core.records import Request, Sampling

_BLOCK = 256  # tokens of the vocabulary
# Staying below the total keeps a quantile that rounds up to 1 off tokens with no probability.
_HIGHEST_QUANTILE = 1 - 2**-23


def uniforms(request: Request, sampling: Sampling) -> np.ndarray:
    """Return `max_tokens` numbers in [0, 1): one for each token that the row may draw."""
    bits = np.random.PCG64([request.seed, request.number]).advance(request.sample * sampling.max_tokens)
    return np.random.Generator(bits).random(sampling.max_tokens)


def penalised_tokens(requests: Sequence[Request], sampling: Sampling, device: torch.device) -> Tensor | None:
    """Return on [rows, tokens] what each row holds so far, or None if there is no repetition penalty."""
    if sampling.repetition_penalty == 1:
        return None
    rows = []
    for request in requests:
        rows.append([token for token in set(request.ids) if token >= 0])  # a picture's tokens have no logits
    width = max(map(len, rows))
    return torch.tensor([row + row[:1] * (width - len(row)) for row in rows], device=device)


def draw(
    logits: Tensor, quantiles: Tensor, sampling: Sampling, penalised: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Draw tokens and their log-probs, on [rows, draws], from logits on [rows, vocabulary].

    Each quantile is looked up in the cumulative distribution, which needs no sorting. Nothing here waits for a GPU.
    The log-probs are those that an update computes: the penalty and the filters change only which token is drawn.
    """
    probabilities = weights = _softmax(logits, sampling)
    if penalised is not None:
        logits = _with_penalty(logits, penalised, sampling.repetition_penalty)
        weights = _softmax(logits, sampling)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True).expand_as(quantiles)
    else:
        tokens = _look_up(_filtered(weights, sampling), quantiles.to(weights.dtype))
    return tokens, probabilities.gather(1, tokens).log()


def extend(
    request: Request, tokens: Sequence[int], logprobs: Sequence[float], tokenizer: Tokenizer, sampling: Sampling
) -> None:
    """Give the request the tokens that were drawn for it, as far as the first that ends it."""
    for token, logprob in zip(tokens, logprobs, strict=True):
        if request.is_finished:
            return
        if math.isnan(logprob):
            raise DivergedError("The model's output is not a number. Lower train.learning_rate, or change model.dtype.")
        request.add([token], [logprob], sampling.version)
        request.has_stopped = tokenizer.has_stopped(request.tokens, sampling)
        if sampling.on_tokens:
            sampling.on_tokens(tuple(request.tokens))


def _softmax(logits: Tensor, sampling: Sampling) -> Tensor:
    scaled = logits if sampling.temperature in (0, 1) else logits / sampling.temperature
    return scaled.softmax(-1)


def _with_penalty(logits: Tensor, tokens: Tensor, penalty: float) -> Tensor:
    """Divide the tokens' positive logits by the penalty and multiply their negative ones, however often they occur."""
    own = logits.gather(1, tokens)
    return logits.scatter(1, tokens, torch.where(own > 0, own / penalty, own * penalty))


def _look_up(weights: Tensor, quantiles: Tensor) -> Tensor:
    """Find each quantile's block of the vocabulary, and then its token. One long cumulative sum would be far slower."""
    rows, vocabulary = weights.shape
    if vocabulary % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, -vocabulary % _BLOCK))
    blocks = weights.view(rows, -1, _BLOCK)
    numbers, quantiles = _bins(blocks.sum(-1), quantiles)
    inside = blocks.gather(1, numbers[..., None].expand(-1, -1, _BLOCK))
    places, _ = _bins(inside, quantiles[..., None])
    return (numbers * _BLOCK + places[..., 0]).clamp(max=vocabulary - 1)


def _bins(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin in which each quantile falls, and its quantile within that bin."""
    ends = weights.cumsum(-1)
    targets = quantiles.clamp(0, _HIGHEST_QUANTILE) * ends[..., -1:]
    bins = torch.searchsorted(ends, targets, right=True).clamp(max=weights.shape[-1] - 1)  # NaN falls in none
    return bins, 1 - (ends.gather(-1, bins) - targets) / weights.gather(-1, bins)


def _filtered(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Zero the tokens that top_k, top_p and min_p rule out, in transformers' order."""
    if 0 < sampling.top_k < probabilities.shape[1]:
        probabilities = probabilities * (probabilities >= probabilities.topk(sampling.top_k).values[:, -1:])
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
    if sampling.top_p < 1:
        ordered, tokens = probabilities.sort(descending=True)
        kept = ordered * (ordered.cumsum(-1) - ordered < sampling.top_p)
        probabilities = torch.zeros_like(ordered).scatter(1, tokens, kept)
    if sampling.min_p:
        probabilities = probabilities * (probabilities >= sampling.min_p * probabilities.amax(-1, keepdim=True))
    return probabilities
