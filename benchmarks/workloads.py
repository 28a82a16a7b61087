"""The work that is timed, and its rewards. The peers' environments import this too, so it needs no library."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fastgrpo.rewards.extraction import extract_answer
from fastgrpo.rewards.format import format_score

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}
RANK = 16
GENERATIONS = 8
# So low that the policy stays the base model, and every step is the same kind of work for every trainer.
LEARNING_RATE = 1e-7
# On a CPU, TRL pads every batch to the same size, so its steps hardly differ, and each takes a minute or more.
CPU_PEER_STEPS = 2
EVALUATION_PROBLEMS = 200
CPU_EVALUATION_BATCH = 50  # rows in a call of `generate`


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def last_integer(completions: Sequence[Any], answer: Sequence[str], **_: Any) -> list[float]:
    found = [re.findall(r"-?\d+", _text(completion))[-1:] for completion in completions]
    return [float(last == [right]) for last, right in zip(found, answer, strict=True)]


def tagged_answer(completions: Sequence[Any], answer: Sequence[str], **_: Any) -> list[float]:
    """fastgrpo's built-in reward, for a prompt that ends in an open answer tag."""
    texts = ["<answer>" + "".join(_text(c).removeprefix("<answer>").partition("</answer>")[:2]) for c in completions]
    return [
        (extract_answer(text) == right) + 0.2 * format_score(text, think=False)
        for text, right in zip(texts, answer, strict=True)
    ]


def all_different(completions: Sequence[Any], **_: Any) -> list[float]:
    """Gives every row an advantage, so that none can be skipped."""
    return [random.Random(_text(completion)).random() for completion in completions]


@dataclass(frozen=True)
class Workload:
    prompts: int
    max_tokens: int
    style: Literal["think", "answer", "none"]
    reward: Callable[..., list[float]]
    steps: int
    """Timed steps. Those that are sampled with the first one run before them, to warm up."""
    peer_micro_batch: int
    """Rows per pass for TRL on a CPU: where it was fastest."""
    endless: bool = False
    """No row stops before max_tokens."""
    lag: int = 0
    """fastgrpo's `rollout.max_lag` on a CPU."""
    peer_prompts: int | None = None
    """For TRL on a CPU, a larger step at which it was faster for each token. It takes minutes, so one is timed,
    and neither side warms up."""


WORKLOADS = {
    "think": Workload(4, 64, "think", last_integer, steps=8, peer_micro_batch=2),
    "short": Workload(8, 16, "answer", tagged_answer, steps=6, peer_micro_batch=8),
    "long": Workload(1, 256, "think", all_different, steps=8, peer_micro_batch=2, endless=True, lag=7, peer_prompts=4),
    "gsm8k": Workload(4, 256, "none", all_different, steps=8, peer_micro_batch=2, lag=3, peer_prompts=4),
}
