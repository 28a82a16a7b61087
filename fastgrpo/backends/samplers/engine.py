"""Sampling from the vLLM engine that Unsloth started in this process, on the model's own weights."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fastgrpo.backends import merging, switches
from fastgrpo.backends.base import Backend
from fastgrpo.backends.sampler import Sampler, Stream
from fastgrpo.backends.samplers.engine_prompts import EnginePrompts
from fastgrpo.backends.vllm_engine import Engine, sampling_params
from fastgrpo.core import RunError
from fastgrpo.core.records import Request, Sampling

log = logging.getLogger(__name__)

_NAMES = count()


class EngineSampler(Sampler):
    def __init__(self, backend: Backend, engine: Engine) -> None:
        self._backend = backend
        self._engine = engine
        self._scratch = TemporaryDirectory(prefix="fastgrpo-")  # Unsloth writes the adapter's config there
        self._has_explained = False
        self.context = engine.context

    @contextmanager
    def stream(self, sampling: Sampling) -> Iterator[Stream]:
        with self._lora_request(sampling) as request, self._whole_vocabulary_logprobs(sampling):
            slots = min(self._engine.slots, sampling.engine_slots or self._engine.slots)
            with closing(_Stepping(self._engine.llm, self._backend, sampling, request, slots)) as stream:
                yield stream

    def close(self) -> None:
        vars(self._backend.model).pop("_unsloth_merged_rollout_state", None)  # it holds the shared weights
        self._scratch.cleanup()

    @contextmanager
    def _lora_request(self, sampling: Sampling) -> Iterator[Any]:
        """Wake the engine, and yield the adapter for one stream. Nothing cached under older weights is reused."""
        from unsloth_zoo.vllm_utils import _wrap_merged_rollout_call, vllm_rollout_scope

        self._engine.wake()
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
        # Unsloth merges around `generate`, which we do not call. In its scope, a merge lasts beyond the call.
        merge = _wrap_merged_rollout_call(lambda lora_request: lora_request, self._engine.llm)
        with vllm_rollout_scope(self._engine.llm):
            yield merge(lora_request=model.load_lora(self._scratch.name, load_tensors=True))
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


class _Stepping(Stream):
    """Steps the engine. Each row is a request of its own, and the prefix cache computes a group's prompt once."""

    def __init__(self, llm: Any, backend: Backend, sampling: Sampling, lora_request: Any, slots: int) -> None:
        super().__init__(slots)
        self._engine = llm.llm_engine
        self._tokenizer = backend.tokenizer
        self._barred = backend.head.barred
        self._prompts = EnginePrompts(self._engine, backend.tokenizer)
        self._sampling = sampling
        self._lora_request = lora_request
        self._by_name: dict[str, tuple[Request, int]] = {}  # each with how many tokens it had when it started
        self._longest_stop = max((len(text.encode()) for text in sampling.stop_texts), default=0)

    def close(self) -> None:
        self._engine.abort_request(list(self._by_name))
        # A pass may be under way still. Until it is collected, it reads the weights and holds the cache.
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()

    def _advance(self, starting: Sequence[Request]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        for request in starting:
            name = f"fastgrpo-{next(_NAMES)}"
            self._by_name[name] = (request, len(request.tokens))
            settings = sampling_params(request, self._sampling, self._barred)
            params = SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)
            self._engine.add_request(name, self._prompts.of(request.ids), params, lora_request=self._lora_request)
        for result in self._engine.step():
            request, seam = self._by_name[result.request_id]
            [output] = result.outputs
            logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
            request.add(output.token_ids, logprobs, self._sampling.version)
            if result.finished:
                request.end(has_stopped=output.finish_reason == "stop")
            # To vLLM, a carried row's tokens are prompt, so it misses a stop text that began among them.
            is_near_the_seam = seam and len(request.tokens) - seam < self._longest_stop
            if is_near_the_seam and self._tokenizer.has_stopped(request.tokens, self._sampling):
                request.end(has_stopped=True)
                self._engine.abort_request([result.request_id])
            if request.is_finished:
                del self._by_name[result.request_id]
