"""Turns logits into tokens. A row's randomness is fixed ahead, so batching never changes what it samples."""

import numpy as np
import torch
from torch import Tensor

from fastgrpo.core import DivergedError
from fastgrpo.core.records import Sampling


def uniforms(prompt_number: int, sampling: Sampling) -> list[list[float]]:
    """Return [samples, max_tokens] numbers in [0, 1): one for each token that the prompt's rows may draw."""
    generator = np.random.default_rng([sampling.seed, prompt_number])
    return generator.random((sampling.samples, sampling.max_tokens)).tolist()


def draw(logits: Tensor, quantiles: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Draw tokens and their log-probs, on [rows, draws], from logits on [rows, vocabulary].

    Each quantile is looked up in the cumulative distribution, which needs no sorting.
    """
    scaled = logits if sampling.temperature in (0, 1) else logits / sampling.temperature
    probabilities = scaled.softmax(-1)
    if probabilities[:, 0].isnan().any():
        raise DivergedError("The model's output is not a number. Lower train.learning_rate, or change model.dtype.")
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True).expand_as(quantiles)
    else:
        cumulative = _filtered(probabilities, sampling).cumsum(-1)
        # Staying below the total keeps a quantile that rounds up to 1 off tokens with no probability.
        targets = quantiles.to(cumulative.dtype).clamp(max=1 - 2**-23) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets, right=True)
    return tokens, probabilities.gather(1, tokens).log()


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
