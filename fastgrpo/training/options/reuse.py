"""`train.updates_per_batch`: several optimiser steps on each batch."""

from dataclasses import dataclass
from typing import Any

from fastgrpo.core import ranks
from fastgrpo.training.batches import Batch, BatchSource
from fastgrpo.training.checkpointing import restore_batch


@dataclass
class ReusedBatches(BatchSource):
    source: BatchSource
    updates: int
    _unfinished: Batch | None = None  # the batch that has updates left

    def next(self, step: int, trainer_state: Any = None) -> Batch:
        batch = self._unfinished.reused() if self._unfinished else self.source.next(step, trainer_state)
        self._unfinished = batch if step % self.updates else None
        return batch

    def state(self) -> Any:
        shares = ranks.gather(self._unfinished.reused()) if self._unfinished else []
        return {"source": self.source.state(), "shares": shares}

    def restore(self, state: Any) -> None:
        self.source.restore(state["source"])
        if len(state["shares"]) == ranks.count():  # with another number of ranks, a new batch takes its place
            self._unfinished = restore_batch(state["shares"][ranks.index()])
