"""What the harness is to evaluate, checked before any data or weights are loaded."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo.core import UserError, hardware
from fastgrpo.evaluation.plan import Plan as Evaluation
from fastgrpo.evaluation.plan import plan_evaluation

_KEYS = ("model.name", "model.dtype", "model.load_in_4bit", "model.trust_remote_code")


@dataclass(frozen=True)
class Plan:
    evaluation: Evaluation  # the base model and the weights, as `fastgrpo eval` finds them
    tasks: list[str]
    limit: int | None
    shots: int | None
    chat_template: bool
    dtype: str | None  # if the user chose one
    names_base: bool


def plan_benchmarks(
    tasks: str | Sequence[str | Path],
    adapter: str | Path | None,
    model: str | Path | None,
    size: int | None,
    shots: int | None,
    chat_template: bool,
    settings: Mapping[str, Any],
    trust_remote_code: bool,
) -> Plan:
    names = [str(name).strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks)]
    if not names or not all(names):
        raise UserError("--lm-eval takes the harness's tasks with commas between them, such as gsm8k,arc_easy.")
    if adapter is not None and model is not None:
        raise UserError("Give --adapter or --model, not both: an adapter names its own base model.")
    if size is not None and size < 1:
        raise UserError("--size should be at least 1.")
    if shots is not None and shots < 0:
        raise UserError("--shots should be at least 0.")
    for key in settings:
        if key not in _KEYS:
            raise UserError(f"The harness decides its own prompts and sampling, so {key} does not apply to --lm-eval.")
    if settings.get("model.load_in_4bit"):
        raise UserError("--lm-eval does not round a model to 4 bits. Name a checkpoint that is, or unset the key.")
    if not hardware.is_installed("lm_eval"):
        raise UserError("lm-evaluation-harness is not installed. Install the lm-eval extra.")
    if "unsloth" in sys.modules:
        raise UserError("Unsloth has changed this process's models. Run `fastgrpo eval --lm-eval` as a command.")

    given = dict(settings) | ({"model.name": str(model)} if model else {})
    folder = None if adapter is None else Path(adapter).expanduser()
    evaluation = plan_evaluation(folder, None, None, given, needs_task=False, trust_remote_code=trust_remote_code)
    chosen = evaluation.config.model.dtype
    dtype = chosen if "model.dtype" in settings and chosen != "auto" else None
    return Plan(evaluation, list(dict.fromkeys(names)), size, shots, chat_template, dtype, "model.name" in given)
