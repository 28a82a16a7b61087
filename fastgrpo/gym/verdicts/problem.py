"""What a rule may consult."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Problem:
    dataset: Any
    entry: dict[str, Any]

    @property
    def reference(self) -> str:
        return str(self.entry["answer"] or "")

    @property
    def metadata(self) -> dict[str, Any]:
        return self.entry["metadata"]

    def library_score(self, answer: str) -> float:
        return float(self.dataset.score_answer(answer, self.entry))
