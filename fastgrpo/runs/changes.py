"""Refuses to resume a run whose settings, data or starting weights have changed."""

import filecmp
import json
import os
import re
from typing import Any

from fastgrpo.config import Config, yaml_files
from fastgrpo.config.task import PROBLEM_KEYS
from fastgrpo.core import UserError, hardware
from fastgrpo.runs.checkpoints import Checkpoints
from fastgrpo.runs.digests import Digests
from fastgrpo.runs.folder import RunFolder, has_weights

# These say how a run is carried out and watched, not what it learns.
_FREE_SECTIONS = ("eval", "tracking", "hub")
_SAMPLER_KEYS = ("backend", "gpu_memory_utilization", "standby", "vllm")
_FREE_KEYS = {
    "model": (*_SAMPLER_KEYS, "gradient_checkpointing", "share_prompts", "trust_remote_code"),
    "task": ("max_concurrent", "tool_seconds", "tool_workers"),
    "rollout": ("server_timeout", "servers"),
    "train": ("keep_checkpoints", "kl_every", "micro_batch_tokens", "save_every", "save_minutes", "shard"),
}
_LENGTH_KEYS = ("train.steps", "train.epochs", "train.minutes")  # `find_start` checks these: a run may be extended
_JUDGE = "fastgrpo.rewards.judge:Judge"
_FREE_JUDGE_ARGS = ("api_key_env", "seconds", "retries", "concurrency")
_TASK_PATH_KEYS = (*PROBLEM_KEYS, "eval_data", "rewards", "transform", "extract", "match", "solution_writer", "tools")
_PATH_KEYS = ("warm_start.episodes", *(f"task.{key}" for key in _TASK_PATH_KEYS))


def refusal(problem_and_remedy: str) -> UserError:
    """Return the error for a run that cannot go on as asked. It also says how to start a new one."""
    anew = "add --restart (restart=True in Python) to set that run aside, or choose another --output."
    return UserError(f"{problem_and_remedy}, {anew}")


def has_begun(folder: RunFolder) -> bool:
    """Return whether the run has taken a step. One that has not has nothing to lose, so any config may replace it."""
    has_saved = has_weights(folder.path) or bool(Checkpoints(folder).newest_first())
    return folder.was_started and (folder.has_steps or has_saved)


def dtype_to_store(folder: RunFolder, config: Config, *, restart: bool = False) -> str:
    """Return `model.dtype`. Where `auto` means bfloat16 on a CPU, the run says so, and keeps it on any processor."""
    if restart or not has_begun(folder):
        is_mixed = config.model.cpu_dtype == "bfloat16-mixed" and not hardware.has_nvidia_gpu()
    else:
        is_mixed = folder.stored()["model"].get("dtype") == "bfloat16-mixed"
    return "bfloat16-mixed" if config.model.dtype == "auto" and is_mixed else config.model.dtype


def check_unchanged(folder: RunFolder, config: Config) -> None:
    """Refuse a config that would make the run in `folder` a different one."""
    if not has_begun(folder):
        return
    saved = _fixed_values(folder.stored())
    config = config.updated("model", dtype=dtype_to_store(folder, config))
    as_stored = yaml_files.dump(config.resolved())  # so that both have been through YAML
    has_digests = folder.digests() is not None
    lines = ""
    for key, value in _fixed_values(yaml_files.parse(as_stored, "")).items():
        if key in saved and key not in _LENGTH_KEYS and _differs(key, saved[key], value, has_digests):
            lines += f"\n  {key}: {json.dumps(saved[key], default=str)} there, {json.dumps(value, default=str)} now"
    if lines:
        raise refusal(f"{folder.path} holds a run with other settings:{lines}\nUse its settings to go on with it")


def check_digests(folder: RunFolder, config: Config, digests: Digests) -> None:
    """Refuse changed data or starting weights, and changed rewards once the run has finished."""
    recorded = folder.digests() if has_begun(folder) else None
    if recorded is None:
        return
    since = f"since the run in {folder.path}"
    tasks = recorded.changed_data(digests)
    if tasks:
        before = _data_of(folder.load_config(), tasks[0])
        now = _data_of(config, tasks[0])
        places = f" It read {before}, and this is {now}." if before != now else ""
        raise refusal(f"The data of {', '.join(tasks)} has changed {since} began.{places} Restore the data")
    model = config.model.name
    if (recorded.start, recorded.teacher) != (digests.start, digests.teacher):
        name = config.teacher.model if recorded.start == digests.start else (config.model.adapter or model)
        raise refusal(f"The weights in {name} have changed {since} started from them. Restore them")
    if recorded.base and digests.base and recorded.base != digests.base:
        raise refusal(f"The config, tokenizer or weights in {model} have changed {since} began on them. Restore them")
    is_finished = has_weights(folder.path) and (folder.evaluation.exists() or not folder.stored()["eval"]["size"])
    functions = recorded.changed_rewards(digests) if is_finished else []
    if functions:
        change = f"The code of {', '.join(functions)} has changed {since} finished"
        raise refusal(f"{change}, so its results are those of the old code. Undo the change")


def is_free(key: str) -> bool:
    """Return whether a run may go on with another value of this dotted key."""
    section, _, name = key.partition(".")
    return section in _FREE_SECTIONS or name in _FREE_KEYS.get(section, ())


def _data_of(config: Config, title: str) -> str | None:
    return next(part.data for part in config.task.parts if part.title == title)


def _fixed_values(config: dict[str, Any]) -> dict[str, Any]:
    """Return the values that shape what a run learns, by dotted key."""
    values: dict[str, Any] = {}
    for name, section in config.items():
        if isinstance(section, dict) and name not in _FREE_SECTIONS:
            values |= {f"{name}.{key}": section[key] for key in section if key not in _FREE_KEYS.get(name, ())}
    return values


def _differs(key: str, saved: Any, wanted: Any, has_digests: bool) -> bool:
    """Compare two values of a key. A task's files may lie elsewhere, as long as they hold the same."""
    if key not in _PATH_KEYS:
        return saved != wanted
    are_files = os.path.isfile(str(saved)) and os.path.isfile(str(wanted))  # noqa: PTH113
    if are_files and not has_digests and not filecmp.cmp(saved, wanted, shallow=False):
        return True
    return _comparable(saved, has_digests) != _comparable(wanted, has_digests)


def _comparable(value: Any, has_digests: bool) -> str:
    """Return the value as text, without the folders of its paths or a judge's free arguments."""
    # Parsing it again calls the hook on each dict, at any depth.
    text = json.dumps(json.loads(json.dumps(value, default=str), object_hook=_without_free_args))
    if has_digests:  # they tell whether an object from Python has changed, better than the hash in its name does
        text = re.sub(r'(<python>:[^"#]*)#[^"]*', r"\1", text)
    return re.sub(r'"/[^"]*/', '"', text)


def _without_free_args(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("function") == _JUDGE:
        args = entry.get("args") or {}
        entry["args"] = {name: args[name] for name in args if name not in _FREE_JUDGE_ARGS}
    return entry
