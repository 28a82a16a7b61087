"""`teacher.model`: on-policy distillation. The gradient is that of each token's reverse KL to the teacher."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastgrpo.backends.base import Backend
from fastgrpo.core import ranks
from fastgrpo.training.batches import Batch, RolloutBatches


@dataclass(kw_only=True)
class DistilledBatches(RolloutBatches):
    """Adds to each token's advantage how much likelier the teacher finds it than the student did."""

    teacher: Backend

    def next(self, step: int, trainer_state: Any = None) -> Batch:
        batch = super().next(step, trainer_state)
        started = time.perf_counter()
        kl = self._teach(batch)
        batch.metrics["teacher_kl"] = sum(ranks.gather(kl)) / max(batch.tokens, 1)
        batch.metrics["scoring_seconds"] += time.perf_counter() - started
        return batch

    @torch.no_grad()
    def _teach(self, batch: Batch) -> float:
        """Change the advantages of the batch's rows, and return the sum of their tokens' KL estimates."""
        rows = list(batch.rows)  # a copy, because the teacher reads it while the batch's are replaced
        kl = 0.0
        for indices, logprobs in self.teacher.logprobs(rows, self.config.rollout.temperature):
            for index, line in zip(indices, logprobs.tolist(), strict=True):
                row = rows[index]
                advantages = list(row.advantages)
                for source, logprob in zip(row.sources, line, strict=False):  # the line is padded
                    gap = logprob - row.sampled_logprobs[source + 1]
                    advantages[source + 1] += self.config.teacher.weight * gap
                    kl -= gap
                batch.rows[index] = replace(row, advantages=tuple(advantages))
        return kl
