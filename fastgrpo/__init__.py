"""Teach a language model to reason with GRPO. docs/python.md lists the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastgrpo.core import RunError, UserError

if TYPE_CHECKING:
    from fastgrpo.api import BenchmarkResult, Chat, EvalResult, TrainResult, chat, evaluate, generate, lm_eval, train
    from fastgrpo.compat import GRPOConfig, GRPOTrainer

__all__ = ["Chat", "EvalResult", "RunError", "TrainResult", "UserError", "chat", "evaluate", "generate", "train"]
__all__ += ["BenchmarkResult", "lm_eval"]
__all__ += ["GRPOConfig", "GRPOTrainer"]  # for TRL scripts


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and the worker processes start quickly.
    if name in __all__:
        module = "fastgrpo.compat" if name.startswith("GRPO") else "fastgrpo.api"
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'fastgrpo' has no attribute '{name}'")
