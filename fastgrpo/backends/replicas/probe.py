"""Tells whether a replica runs the trainer's base model. Names prove nothing: folders move, and their files change."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from torch import Tensor

from fastgrpo.backends.base import Backend

MOST_GAP = 0.25  # nats. docs/scale.md has the gaps that rounding and other weights give
TEMPERATURE = 0.5

# Prose, sums and code, which models that were tuned apart from one base go on with differently.
_TEXT = "Q: 17 geese each lay 3 eggs a week. How many?\nSure! <think>17 * 3 = 51</think>\ndef f(x): return x ** 2"
_PROMPTS = 12
_STRIDE = 3
_LIKELIEST = 5


@dataclass(frozen=True)
class Probe:
    """Some beginnings of a text, and the base model's logits for what follows each."""

    prompts: list[list[int]]
    logits: Tensor

    @classmethod
    def of(cls, backend: Backend, context: int) -> Self:
        ids = backend.tokenizer.pretrained.encode(_TEXT)[: min(_PROMPTS * _STRIDE, context - 1)]
        lengths = range(len(ids), 0, -_STRIDE)
        with backend.inference(trained=False):
            hidden = backend.hidden_states(backend.tensor(ids)[None])[0]
            logits = backend.head.logits(hidden[[length - 1 for length in lengths]])
        return cls([ids[:length] for length in lengths], logits.cpu())

    def request(self) -> dict[str, Any]:
        # Not `prompt_logprobs` of one text: beside an adapter's requests, that can crash vLLM's engine.
        sampling = {"max_tokens": 1, "temperature": TEMPERATURE, "top_p": 1, "top_k": 0, "min_p": 0}
        sampling["repetition_penalty"] = 1
        return sampling | {"prompt": self.prompts, "logprobs": _LIKELIEST, "return_tokens_as_token_ids": True}

    def gap(self, answer: dict[str, Any], temperature: float) -> float:
        """Return how far the likeliest tokens are from ours at that temperature, in nats at a temperature of 1."""
        gaps = []
        for choice, expected in zip(answer["choices"], (self.logits / temperature).log_softmax(-1), strict=True):
            for name, logprob in choice["logprobs"]["top_logprobs"][0].items():
                token = int(name.removeprefix("token_id:"))
                gaps.append(abs(logprob - float(expected[token])) if token < len(expected) else -logprob)
        return temperature * fmean(gaps)
