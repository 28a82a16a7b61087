"""Our own verdict on each task's answers. It runs in the worker processes only.

A rule takes an answer and its Problem and says whether the answer is right. It may raise ValueError for
text that is no answer of that kind at all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Problem:
    """An entry of the library, with the dataset that can score it."""

    dataset: Any
    entry: dict[str, Any]
    reference: str  # the true answer, which is not always the entry's; empty where the task has none

    @property
    def metadata(self) -> dict[str, Any]:
        return self.entry["metadata"]

    def library_score(self, answer: str) -> float:
        return float(self.dataset.score_answer(answer, self.entry))


Rule = Callable[[str, Problem], bool]
