"""How a script asks to sample: in its config, in `generation_kwargs`, or in Unsloth's `vllm_sampling_params`."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from transformers import StopStringCriteria

from fastgrpo.core import UserError

FILTERS = ("top_p", "top_k", "min_p", "repetition_penalty")
GENERATION_KEYS = {"stop", "stop_strings", "include_stop_str_in_output", *FILTERS}
_UNSUPPORTED = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0}
LIMITED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "generation_kwargs": (
        lambda args: (args.generation_kwargs or {}).keys() <= GENERATION_KEYS,
        f"It may hold: {', '.join(sorted(GENERATION_KEYS))}.",
    ),
    "vllm_sampling_params": (
        lambda args: all(_unsloths(args).get(key, usual) == usual for key, usual in _UNSUPPORTED.items()),
        f"Its {', '.join(FILTERS)} and stop are taken. Leave these unset: {', '.join(_UNSUPPORTED)}.",
    ),
}


def settings(args: Any) -> dict[str, Any]:
    """Return the filters and the stop texts. `generation_kwargs` overrides the config, and Unsloth's overrides both."""
    unsloths = {name: value for name, value in _unsloths(args).items() if name in GENERATION_KEYS}
    return {name: getattr(args, name) for name in FILTERS} | (args.generation_kwargs or {}) | unsloths


def filters(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `FILTERS` as `Sampling` takes them."""
    penalty = 1.0 if given["repetition_penalty"] is None else given["repetition_penalty"]
    if not 0 < penalty < math.inf:
        raise UserError(f"repetition_penalty should be above 0, not {penalty}. With 1.0 there is none.")
    return {
        "top_p": given["top_p"] or 1.0,
        "top_k": max(given["top_k"] or 0, 0),
        "min_p": given["min_p"] or 0.0,
        "repetition_penalty": penalty,
    }


def has_penalty(args: Any) -> bool:
    return filters(settings(args))["repetition_penalty"] != 1


def _unsloths(args: Any) -> dict[str, Any]:
    """Return what a script has set in `vllm_sampling_params`, as Unsloth reads it."""
    params = getattr(args, "vllm_sampling_params", None)
    if params is None:
        return {}
    if hasattr(params, "_set_kwargs"):  # made by Unsloth's `vLLMSamplingParams`
        return params._set_kwargs
    usual = type(params)()
    given = {name: getattr(params, name) for name in (*GENERATION_KEYS, *_UNSUPPORTED) if hasattr(params, name)}
    return {name: value for name, value in given.items() if value != getattr(usual, name)}


def listed_stops(given: Mapping[str, Any]) -> list[str]:
    stops = given.get("stop") or given.get("stop_strings") or []
    return [stops] if isinstance(stops, str) else list(stops)


def stop_texts(args: Any, model: Any) -> list[str]:
    stops = listed_stops(settings(args))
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
