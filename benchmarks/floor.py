"""The least time that a step's necessary work could take on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import workloads
from benchmarks.measure import Step
from benchmarks.peer import fastest_dtype


@dataclass(frozen=True)
class Floor:
    flops_per_second: float
    bytes_per_second: float
    body: int
    """Weights in the projections."""
    adapter: int
    head: int

    @classmethod
    def measure(cls, model_name: str) -> "Floor":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name))
        layers = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
        on_gpu = torch.cuda.is_available()
        options: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu", "dtype": getattr(torch, fastest_dtype())}
        square, large = torch.randn(2048, 2048, **options), torch.ones(2**27, device=options["device"])
        return cls(
            flops_per_second=2 * 2048**3 / _best_seconds(lambda: (square @ square)[0, 0].item()),
            bytes_per_second=large.nbytes / _best_seconds(lambda: large.sum().item()),
            body=sum(layer.weight.numel() for layer in layers),
            adapter=sum(workloads.RANK * sum(layer.weight.shape) for layer in layers),
            head=model.get_output_embeddings().weight.numel(),
        )

    def seconds(self, step: Step) -> float:
        """For the distinct tokens that fastgrpo ran, in matrix products alone: attention would add to it.

        A rollout pass must multiply by the weights and read them, at 2 bytes each, and takes the longer of
        the two. The update multiplies by frozen weights twice and by the adapter three times.
        """
        weights = self.body + self.adapter
        passes = step.rollout_passes
        head_share = min(1.0, step.generated / max(1, sum(passes)))
        rollout = sum(
            max(
                2 * tokens * (weights + head_share * self.head) / self.flops_per_second,
                2 * (weights + self.head) / self.bytes_per_second,
            )
            for tokens in passes
        )
        update = sum(step.update_passes) * (4 * self.body + 6 * self.adapter)
        update += step.updated_completion_tokens * 4 * self.head
        return rollout + update / self.flops_per_second


def _best_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(10))
