"""A script's `rollout_func`: what it is given, and its result as trajectories."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import compress
from numbers import Real
from typing import Any

from fastgrpo.compat.token_ids import as_list, read_ids, read_prompt
from fastgrpo.core import UserError
from fastgrpo.core.records import Group, Problem, Row, Trajectory

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_OWN = (*_REQUIRED, "env_mask")


def call_rollout_func(trainer: Any, problems: Sequence[Problem]) -> list[Group]:
    """Return a group of one trajectory for each problem, whose columns gain the function's extra fields."""
    prompts = [deepcopy(list(each.messages)) if each.messages else each.question for each in problems]
    result = trainer.rollout_func(prompts, trainer)
    if not (isinstance(result, Mapping) and result.keys() >= set(_REQUIRED)):
        found = list(result) if isinstance(result, Mapping) else type(result).__name__
        raise UserError(f"rollout_func should return a dict with {', '.join(_REQUIRED)}, and returned {found}.")

    columns = {name: _column(result.get(name), name, len(problems)) for name in _OWN}
    groups = []
    for number, problem in enumerate(problems):
        trajectory = _trajectory(trainer, problem, number, **{name: columns[name][number] for name in _OWN})
        extended = replace(problem, columns={**problem.columns, **_extra_fields(result, number)})
        groups.append(Group(extended, (trajectory,)))
    return _with_every_logprob(trainer, groups)


def _column(values: Any, name: str, count: int) -> list[Any]:
    if values is None and name in ("logprobs", "env_mask"):
        return [None] * count
    rows = as_list(values)
    if not isinstance(rows, list) or len(rows) != count:
        found = len(rows) if isinstance(rows, list) else type(rows).__name__
        raise UserError(
            f"rollout_func's {name} should have an entry for each of its {count} prompts, not {found}. "
            "The prompts are already repeated num_generations times."
        )
    return rows


def _extra_fields(result: Mapping[str, Any], number: int) -> dict[str, Any]:
    """Return one completion's values. As in TRL, only a list has a value for each, and anything else goes to all."""
    fields = {}
    for name, values in result.items():
        if name in _OWN:
            continue
        if not isinstance(values, list):
            fields[name] = values
        elif number < len(values):
            fields[name] = values[number]
    return fields


def _trajectory(
    trainer: Any, problem: Problem, number: int, prompt_ids: Any, completion_ids: Any, logprobs: Any, env_mask: Any
) -> Trajectory:
    backend, tokenizer = trainer.backend, trainer._tokenizer
    prompt = read_prompt(prompt_ids, problem.pictures, f"rollout_func's prompt_ids[{number}]", backend)
    completion = read_ids(completion_ids, f"rollout_func's completion_ids[{number}]", backend)
    length = len(prompt) + len(completion)
    if length > backend.context:
        raise UserError(f"rollout_func's row {number} has {length} tokens, and the context is {backend.context}.")
    mask = [1] * len(completion) if env_mask is None else as_list(env_mask)
    if not (isinstance(mask, list) and len(mask) == len(completion) and all(each in (0, 1) for each in mask)):
        raise UserError(f"rollout_func's env_mask[{number}] should have a 0 or 1 for each of {len(completion)} tokens.")
    given = _read_logprobs(trainer, as_list(logprobs), len(completion), number)
    endings = (*trainer.eos_token_ids, tokenizer.pad_token_id)
    return Trajectory(
        ids=prompt + completion,
        mask=(False,) * len(prompt) + tuple(map(bool, mask)),
        logprobs=(0.0,) * len(prompt) + tuple(value if own else 0.0 for value, own in zip(given, mask, strict=True)),
        text=tokenizer.decode(list(completion), skip_special_tokens=True),
        truncated=not completion or completion[-1] not in endings,
        prompt_length=len(prompt),
    )


def _read_logprobs(trainer: Any, values: Any, count: int, number: int) -> list[float]:
    """Return a log-prob for each token, and NaN where there is none."""
    missing = [math.nan] * count
    if values is None:
        return missing
    is_whole = isinstance(values, list) and len(values) == count
    is_whole = is_whole and all(each is None or isinstance(each, Real) for each in values)
    algorithm = trainer.algorithm
    is_in_loss = algorithm.sampler_correction or algorithm.max_drift is not None
    if not (is_in_loss or (is_whole and any(values))):  # TRL would not read them, so scripts return zeros or []
        return missing
    if not is_whole:
        raise UserError(f"rollout_func's logprobs[{number}] should have a number for each of {count} tokens.")
    return [math.nan if each is None else float(each) for each in values]


def _with_every_logprob(trainer: Any, groups: Sequence[Group]) -> list[Group]:
    """Put the trainer's own log-prob in place of each missing one. Its token then gets no importance correction."""
    trajectories = [group.trajectories[0] for group in groups]
    lacking = [number for number, each in enumerate(trajectories) if any(map(math.isnan, each.logprobs))]
    filled = list(groups)
    if not lacking:
        return filled
    rows = [Row(trajectories[number].ids, trajectories[number].mask) for number in lacking]
    trainer.model.eval()  # without dropout, as in sampling
    for number, own in zip(lacking, trainer.learner.logprobs(rows).tolist(), strict=True):
        logprobs = list(trajectories[number].logprobs)
        targets = compress(range(len(logprobs)), trajectories[number].mask)
        for position, value in zip(targets, own, strict=False):  # `own` ends in padding
            if math.isnan(logprobs[position]):
                logprobs[position] = value
        filled[number] = groups[number].with_values("logprobs", [tuple(logprobs)])
    return filled
