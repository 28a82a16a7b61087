"""Sampling through transformers' `generate`: slow, but it works for every architecture."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo.backends import draws
from fastgrpo.backends.base import Backend
from fastgrpo.backends.sampler import Sampler, Stream, WholeRows
from fastgrpo.core.records import Request, Sampling

_BATCH_ROWS = 32


class GenerateSampler(Sampler):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.context = backend.context

    @contextmanager
    def stream(self, sampling: Sampling) -> Iterator[Stream]:
        backend = self._backend
        # Padding would land between a prompt-tuning adapter's virtual tokens and the prompt.
        slots = sampling.samples if backend.learns_prompt else _BATCH_ROWS
        plain_settings = patch.object(backend.causal_lm, "generation_config", backend.plain_generation)
        with plain_settings, backend.inference(sampling.trained):
            yield WholeRows(slots, partial(self._generate, sampling))

    def _generate(self, sampling: Sampling, requests: Sequence[Request]) -> None:
        """Run greedy `generate`, but draw each token ourselves and leave it no other choice."""
        backend = self._backend
        width = max(len(request.ids) for request in requests)
        rows = [(0,) * (width - len(request.ids)) + request.ids for request in requests]
        masks = [torch.ones(len(request.ids), dtype=torch.long) for request in requests]
        unused = [torch.tensor(draws.uniforms(each, sampling)[len(each.tokens) :]) for each in requests]
        columns = iter(pad_sequence(unused, batch_first=True).float().split(1, dim=1))

        def pick(input_ids: Tensor, scores: Tensor) -> Tensor:
            penalised = draws.penalised_tokens(requests, sampling, scores.device)
            quantiles = next(columns).to(scores.device)
            tokens, logprobs = draws.draw(backend.head.bar(scores), quantiles, sampling, penalised)
            for request, own, own_logprobs in zip(requests, tokens.tolist(), logprobs.tolist(), strict=True):
                draws.extend(request, own, own_logprobs, backend.tokenizer, sampling)
            return torch.full_like(scores, float("-inf")).scatter(1, tokens, 0.0)

        def have_finished(input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            return torch.tensor([request.is_finished for request in requests], device=input_ids.device)

        with backend.vision.showing(rows) as inputs:
            backend.model.generate(
                **inputs,
                **backend.vision.layout(rows),
                attention_mask=pad_sequence(masks, batch_first=True, padding_side="left").to(backend.device),
                max_new_tokens=max(request.remaining for request in requests),
                do_sample=False,
                use_cache=True,
                logits_processor=[pick],
                stopping_criteria=[have_finished],
            )
