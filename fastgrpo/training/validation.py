"""Evaluates during training, on problems apart from the final ones, and keeps the best weights."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from fastgrpo.evaluation.harness import Examiner
from fastgrpo.evaluation.results import mean_metrics
from fastgrpo.records import Prompt
from fastgrpo.runs import RunFolder, replacing_folder
from fastgrpo.textfiles import append_records, read_records


class Validation(TrainerCallback):
    def __init__(
        self, examiner: Examiner, prompts: Mapping[str, Sequence[Prompt]], folder: RunFolder
    ) -> None:
        self._examiner = examiner
        self._prompts = prompts
        self._folder = folder

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "seconds" not in logs or state.global_step % self._examiner.config.eval.every:
            return
        tasks = {
            name: mean_metrics(self._examiner.examine(prompts)) for name, prompts in self._prompts.items()
        }
        # Reward stands in for accuracy where a task has no right answers.
        score = fmean(metrics.get("accuracy", metrics.get("reward", 0.0)) for metrics in tasks.values())
        is_best = all(score > earlier["score"] for earlier in read_records(self._folder.validation))
        if is_best:
            with replacing_folder(self._folder.best) as folder:
                self._examiner.backend.save(folder)
        record = {"step": state.global_step, "score": score, "best": is_best, "tasks": tasks}
        append_records(self._folder.validation, [record])
