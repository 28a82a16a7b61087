"""Sampling from the vLLM engine that Unsloth started in this process, on the model's own weights."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fastgrpo.backends import merging, switches
from fastgrpo.backends.base import Backend
from fastgrpo.backends.sampler import Sampler
from fastgrpo.backends.vllm_engine import Engine, sampling_params
from fastgrpo.core import RunError
from fastgrpo.core.records import Completion, Sampling, Tokens

log = logging.getLogger(__name__)


class EngineSampler(Sampler):
    def __init__(self, backend: Backend, engine: Engine) -> None:
        self._backend = backend
        self._engine = engine
        self._scratch = TemporaryDirectory(prefix="fastgrpo-")  # Unsloth writes the adapter's config there
        self._has_explained = False
        self.context = engine.context

    def sample(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[Completion]]:
        """Make one call for all prompts and one request for each, so that a prompt's samples share its cache."""
        from vllm import SamplingParams

        with self._lora_request(sampling) as request:
            self._engine.wake()
            with self._whole_vocabulary_logprobs(sampling):
                results = self._engine.llm.generate(
                    [{"prompt_token_ids": list(prompt)} for prompt in prompts],
                    sampling_params=[SamplingParams(**sampling_params(sampling, at)) for at in range(len(prompts))],
                    lora_request=request,
                    use_tqdm=False,
                )
        groups = [list(map(_completion, result.outputs)) for result in results]
        return [group * (sampling.samples // len(group)) for group in groups]  # a greedy completion is sampled once

    def close(self) -> None:
        vars(self._backend.model).pop("_unsloth_merged_rollout_state", None)  # it holds the shared weights
        self._scratch.cleanup()

    @contextmanager
    def _lora_request(self, sampling: Sampling) -> Iterator[Any]:
        """Yield the adapter for one call. Nothing that was cached under older weights is reused."""
        if not (self._backend.has_adapter and sampling.trained):
            yield None
            return
        model = self._backend.model
        layers = self._layers_to_merge() if sampling.is_corrected else []
        if not layers:
            with switches.environment(**{switches.MERGE: "0"}):
                request = model.load_lora(self._scratch.name, load_tensors=True)
            yield request
            return
        before = merging.fingerprint(layers)
        yield model.load_lora(self._scratch.name, load_tensors=True)
        if not torch.equal(merging.fingerprint(layers), before):
            raise RunError(
                "Unsloth did not restore the model's weights after sampling with the adapter merged. "
                f"Run the same command with {switches.MERGE}=0."
            )

    def _layers_to_merge(self) -> list[Any]:
        """Return all of the adapter's layers or none. The weights alone decide, so a resumed run decides alike."""
        layers = merging.mergeable_layers(self._backend.model) if switches.allows_merging() else []
        lost = merging.share_lost(layers) if layers else 0
        if lost > merging.MOST_LOST and not self._has_explained:
            log.info("Merging would round away %.0f%% of the adapter, so it stays apart until it grows.", 100 * lost)
            self._has_explained = True
        return layers if lost <= merging.MOST_LOST else []

    @contextmanager
    def _whole_vocabulary_logprobs(self, sampling: Sampling) -> Iterator[None]:
        """Keep vLLM from renormalising over the tokens that top_p, top_k and min_p keep, as the trainer does not.

        The sampler correction would take that difference for an error, and shrink the gradient by it.
        """
        if sampling.top_p == 1 and not sampling.top_k and not sampling.min_p:
            yield
            return
        from unsloth_zoo.vllm_utils import set_vllm_untruncated_logprobs

        is_set = set_vllm_untruncated_logprobs(True, self._engine.llm)
        if not is_set and sampling.is_corrected:
            raise RunError(
                "This vLLM engine gives log-probs only over the tokens that top_p, top_k and min_p keep. "
                "Unset those, or set vllm_importance_sampling_correction=False."
            )
        try:
            yield
        finally:
            set_vllm_untruncated_logprobs(False)


def _completion(output: Any) -> Completion:
    logprobs = tuple(step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True))
    return Completion(tuple(output.token_ids), logprobs, truncated=output.finish_reason == "length")
