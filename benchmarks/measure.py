"""What every contestant reports, and how it is counted."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    """One contestant's orders. Each runs in a process of its own, so that peak memory is its own."""

    workload: str
    """A key of WORKLOADS, or "evaluation"."""
    model: str
    steps: int
    prompts_per_step: int
    peer_micro_batch: int
    prompts: list[str]
    """Rendered, in the order in which fastgrpo meets them."""
    answers: list[str]
    folder: str
    steps_ahead: int = 1
    """How many steps are sampled in one call, on this side."""
    warm_up: int = 1
    """How many of the first steps are not timed."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Changes to fastgrpo's config."""
    peer_dtype: str | None = None
    """Unset: the fastest that the device has units for."""

    @classmethod
    def from_command_line(cls) -> "Job":
        return cls(**json.loads(Path(sys.argv[1]).read_text()))

    def report(self, steps: list["Step"]) -> None:
        import psutil
        import torch

        # Forked workers share most of their pages, which the proportional size counts once.
        helpers = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
        # Not getrusage, whose peak starts at the parent's.
        status = Path("/proc/self/status").read_text()
        peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
        memory = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else peak + helpers
        result = {"steps": [asdict(step) for step in steps], "peak_bytes": memory}
        Path(self.folder, "result.json").write_text(json.dumps(result))


@dataclass
class Step:
    rollout: float = 0.0
    scoring: float = 0.0
    update: float = 0.0
    generated: int = 0
    signal: float = 0.0
    turns: float = 1.0
    rollout_passes: list[int] = field(default_factory=list)
    """Tokens in each forward pass, padding included. vLLM's passes are not seen."""
    update_passes: list[int] = field(default_factory=list)
    updated_completion_tokens: int = 0
    """Positions that reached the LM head in the update; fastgrpo only."""


def count_passes(model: Any, steps: list[Step]) -> None:
    """Record each forward pass of the model in the last of `steps`."""
    import torch

    def record(_: Any, inputs: Any) -> None:
        passes = steps[-1].update_passes if torch.is_grad_enabled() else steps[-1].rollout_passes
        passes.append(inputs[0].numel())

    model.get_input_embeddings().register_forward_pre_hook(record)
