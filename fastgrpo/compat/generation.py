"""How a script asks to sample: in its config, in `generation_kwargs`, or in Unsloth's `vllm_sampling_params`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from transformers import StopStringCriteria

from fastgrpo.core import UserError

_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0}
_GENERATION_KEYS = {"stop", "stop_strings", "include_stop_str_in_output", "top_p", "top_k", "min_p"}
LIMITED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "generation_kwargs": (
        lambda args: (args.generation_kwargs or {}).keys() <= _GENERATION_KEYS,
        f"It may hold: {', '.join(sorted(_GENERATION_KEYS))}.",
    ),
    "vllm_sampling_params": (
        lambda args: all(getattr(args.vllm_sampling_params, key, usual) == usual for key, usual in _PENALTIES.items()),
        "Its top_p, top_k, min_p and stop are taken, and it may have no penalty.",
    ),
}


def filters(args: Any) -> dict[str, Any]:
    """Return `Sampling`'s top_p, top_k and min_p."""
    given = {name: _generation_setting(args, name, getattr(args, name)) for name in ("top_p", "top_k", "min_p")}
    return {"top_p": given["top_p"] or 1.0, "top_k": max(given["top_k"] or 0, 0), "min_p": given["min_p"] or 0.0}


def _generation_setting(args: Any, name: str, default: Any = None) -> Any:
    default = getattr(getattr(args, "vllm_sampling_params", None), name, default)  # Unsloth's
    return (args.generation_kwargs or {}).get(name, default)


def stop_texts(args: Any, model: Any) -> list[str]:
    stops = _generation_setting(args, "stop") or _generation_setting(args, "stop_strings") or []
    stops = [stops] if isinstance(stops, str) else list(stops)
    # Without vLLM, a script can stop TRL at a text only by wrapping `generate`, which we do not call.
    wrapped = vars(model).get("generate")
    if isinstance(wrapped, partial):
        options: Mapping[str, Any] = wrapped.keywords
        criteria = options.get("stopping_criteria", ())
        if options.keys() - {"stopping_criteria"} or not all(isinstance(each, StopStringCriteria) for each in criteria):
            raise UserError("model.generate is wrapped, and fastgrpo samples without it. Only stop strings carry over.")
        for criterion in criteria:
            stops += criterion.stop_strings
    return stops
