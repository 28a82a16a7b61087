"""Sampling through transformers' `generate`: slow, but it works for every architecture."""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo.backends import draws
from fastgrpo.backends.base import Backend
from fastgrpo.backends.sampler import Sampler
from fastgrpo.core.records import Completion, Sampling, Tokens

_BATCH_ROWS = 32


class GenerateSampler(Sampler):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.context = backend.context

    def sample(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[Completion]]:
        backend = self._backend
        # Padding would land between a prompt-tuning adapter's virtual tokens and the prompt.
        batch_size = 1 if backend.learns_prompt else max(1, _BATCH_ROWS // sampling.samples)
        completions = []
        plain_settings = patch.object(backend.causal_lm, "generation_config", backend.plain_generation)
        with plain_settings, backend.inference(sampling.trained):
            for start in range(0, len(prompts), batch_size):
                completions += self._generate(prompts[start : start + batch_size], start, sampling)
        return [completions[at : at + sampling.samples] for at in range(0, len(completions), sampling.samples)]

    def _generate(self, prompts: Sequence[Tokens], first_number: int, sampling: Sampling) -> list[Completion]:
        """Run greedy `generate`, but draw each token ourselves and leave it no other choice."""
        rows, quantiles, budgets = [], [], []
        for number, prompt in enumerate(prompts, first_number):
            rows += [torch.tensor(prompt)] * sampling.samples
            quantiles += draws.uniforms(number, sampling)
            budgets += [sampling.budget(number)] * sampling.samples
        masks = [torch.ones_like(row) for row in rows]
        columns = iter(torch.tensor(quantiles).split(1, dim=1))
        completions = [Completion((), (), truncated=True)] * len(rows)  # each counts as truncated until it stops

        def pick(input_ids: Tensor, scores: Tensor) -> Tensor:
            tokens, logprobs = draws.draw(scores, next(columns).to(scores.device), sampling)
            for row, (token, logprob) in enumerate(zip(tokens[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True)):
                so_far = completions[row]
                if so_far.truncated and len(so_far.ids) < budgets[row]:
                    ids = (*so_far.ids, token)
                    if sampling.on_tokens:
                        sampling.on_tokens(ids)
                    stopped = self._backend.tokenizer.has_stopped(ids, sampling)
                    completions[row] = Completion(ids, (*so_far.logprobs, logprob), truncated=not stopped)
            return torch.full_like(scores, float("-inf")).scatter(1, tokens, 0.0)

        def have_stopped(input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            return torch.tensor([not each.truncated for each in completions], device=input_ids.device)

        model = self._backend.model
        model.generate(
            input_ids=pad_sequence(rows, batch_first=True, padding_side="left").to(model.device),
            attention_mask=pad_sequence(masks, batch_first=True, padding_side="left").to(model.device),
            max_new_tokens=max(budgets),
            do_sample=False,
            use_cache=True,
            logits_processor=[pick],
            stopping_criteria=[have_stopped],
        )
        return completions
