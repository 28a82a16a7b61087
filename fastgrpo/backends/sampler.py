"""What the rest of fastgrpo asks of a sampler. The implementations are in `samplers/`."""

from collections.abc import Sequence
from typing import Protocol

from fastgrpo.core.records import Completion, Sampling, Tokens


class Sampler(Protocol):
    context: int  # the most tokens in a prompt and its completion together

    def sample(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[Completion]]:
        """Sample `sampling.samples` completions of each prompt."""

    def close(self) -> None:
        """Release whatever the sampler holds besides the model. Most hold nothing."""
        return
