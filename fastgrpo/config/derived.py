"""The values that follow from other values. None replaces a value that the user chose.

`--dry-run` shows a function's name beside each value that it set.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastgrpo.config.layers import GPU_RECIPES, Layer
from fastgrpo.config.merging import Merged
from fastgrpo.config.references import absolute_path, is_same_data
from fastgrpo.config.schema import Config
from fastgrpo.config.sources import Kind, Source
from fastgrpo.config.task import BEFORE_PICTURES, READER_VERSION, TaskConfig
from fastgrpo.core import UserError, hardware

_ROOMY_TOKENS = 256  # a tool call, or a short function
# The shipped rates were found with an adapter, and the CPU's on short answers. docs/hardware.md has the trials.
_GENTLE_RATE = 2e-5
_GENTLE_GPU_RATE = 5e-6
_GENTLE_WARM_RATE = 1e-4
_CHOSEN = (Kind.RECIPE, Kind.PRESET, Kind.USER)  # all that was written with a task in mind

Changes = dict[str, Any]  # new values, by dotted key


def without_unsloth() -> Layer:
    """Return a layer that turns off the GPU defaults that need bitsandbytes, which comes with Unsloth."""
    values = {}
    if hardware.has_nvidia_gpu() and not hardware.is_installed("unsloth"):
        values = {"model": {"load_in_4bit": False}, "train": {"optimizer": "adamw"}}
    return Layer(_source(without_unsloth), values)


def environment_as_task(merged: Merged) -> None:
    """Let an environment factory make the problems, in place of the default task."""
    has_chosen_task = merged.is_set_by("task.name", *_CHOSEN) or merged.is_set_by("task.mix", *_CHOSEN)
    if has_chosen_task or not merged.section("task").get("environment_factory"):
        return
    for name, blank in {"name": "", "params": {}}.items():
        if not merged.is_set_by(f"task.{name}", *_CHOSEN):
            merged.values["task"][name] = blank
            merged.record(f"task.{name}", Layer(_source(environment_as_task)))


def tags_for_another_task(config: Config, merged: Merged) -> Changes:
    """Ask for a tagged answer where a shipped recipe's prompt and extraction were made for a different task."""
    if not merged.is_set_by("task.extract", Kind.RECIPE):
        return {}
    if config.task.name == merged.layers["task.extract"].values["task"].get("name"):
        return {}
    tagged = {"task.extract": None, "prompt.style": "answer", "prompt.system": None}
    return {key: value for key, value in tagged.items() if merged.is_set_by(key, Kind.RECIPE)}


def free_form_style(config: Config, merged: Merged) -> Changes:
    """Ask for no tags where the task's own rewards or extraction read the completion."""
    if merged.is_set_by("prompt.style", *_CHOSEN):
        return {}
    is_free_form = all(_has_own_layout(part, config) for part in config.task.parts)
    return {"prompt.style": "none"} if is_free_form else {}


def _has_own_layout(task: TaskConfig, config: Config) -> bool:
    if task.extract and (task.extract != "tags" or config.prompt.system):
        return True
    if task.is_seeded or task.tests_column:
        return True
    has_own_judge = bool(task.rewards or task.environment_factory)
    return bool(task.data) and has_own_judge and not task.answer_column


def room_for_tools(config: Config, merged: Merged) -> Changes:
    """Make a completion long enough for a tool call or for code."""
    needs_room = any(part.has_episodes or part.tests_column for part in config.task.parts)
    if not needs_room or merged.is_set_by("rollout.max_tokens", *_CHOSEN):
        return {}
    roomy = min(_ROOMY_TOKENS, config.model.max_seq_length // 2)
    return {"rollout.max_tokens": max(roomy, config.rollout.max_tokens)}


def reader_for_new_data(config: Config, merged: Merged) -> Changes:
    """Read data by today's rules, unless it is that of the run whose config gave `task.reader_version`."""
    layer = merged.layers.get("task.reader_version")
    if layer is None or layer.values["task"].keys() != TaskConfig.model_fields.keys():  # only a run's has every key
        return {}
    stored_data = layer.values["task"]["data"]
    is_same = True
    if config.task.mix:
        is_same = merged.layers["task.mix"] is layer
    elif config.task.data:
        is_same = isinstance(stored_data, str) and is_same_data(stored_data, config.task.data)
    if is_same:
        return {}
    changes: Changes = {"task.reader_version": READER_VERSION}
    if config.task.image_column == BEFORE_PICTURES:
        changes["task.image_column"] = None
    if config.task.has_old_reader and merged.layers["task.labels"] is layer:  # that reader knew no labels
        changes["task.labels"] = None
    return changes


def base_of_adapter(config: Config, merged: Merged) -> Changes:
    """Take the model that a starting adapter was trained on."""
    if not config.model.adapter or merged.is_set_by("model.name", Kind.USER):
        return {}
    file = Path(config.model.adapter, "adapter_config.json")
    with suppress(OSError, ValueError, KeyError, TypeError):
        name = json.loads(file.read_bytes())["base_model_name_or_path"]
        if name:
            return {"model.name": absolute_path(name, Path())}
    if file.exists():
        raise UserError(f"{file} names no base model. Set model.name.")
    return {}  # a folder that holds no adapter is refused later


def rate_for_long_answers(config: Config, merged: Merged) -> Changes:
    """Lower the default rate for long single turns."""
    is_long = config.rollout.max_tokens >= _ROOMY_TOKENS and not config.has_episodes
    if not is_long or merged.is_set_by("train.learning_rate", *_CHOSEN):
        return {}
    return {"train.learning_rate": min(_GENTLE_RATE, config.train.learning_rate)}


def full_fine_tuning(config: Config, merged: Merged) -> Changes:
    """Lower the rates when every weight is trained, and sample on-policy where a GPU recipe would not."""
    if not config.model.full_finetuning:
        return {}
    gpu_keys = [key for key, source in merged.sources.items() if source.name.removesuffix(".yaml") in GPU_RECIPES]
    highest_rate = _GENTLE_GPU_RATE if "train.learning_rate" in gpu_keys else _GENTLE_RATE
    changes = {
        "train.learning_rate": min(highest_rate, config.train.learning_rate),
        "warm_start.learning_rate": min(_GENTLE_WARM_RATE, config.warm_start.learning_rate),
    }
    if "rollout.max_lag" in gpu_keys:
        changes["rollout.max_lag"] = 0
    return {key: value for key, value in changes.items() if not merged.is_set_by(key, Kind.USER)}


def several_cards(config: Config, merged: Merged) -> Changes:
    """Turn off what is meant for a single card: Unsloth, and the 4 and 8 bits that replicas or shards do not share."""
    if not (config.rollout.servers or config.train.shard):
        return {}
    changes: Changes = {}
    if config.model.backend == "auto":
        changes["model.backend"] = "portable"
    if config.rollout.servers and not merged.is_set_by("model.load_in_4bit", Kind.USER):
        changes["model.load_in_4bit"] = False
    if config.train.shard and config.model.full_finetuning and not merged.is_set_by("train.optimizer", Kind.USER):
        changes["train.optimizer"] = "adamw"
    return changes


def sampling_ahead(config: Config, merged: Merged) -> Changes:
    """Let the user's way of sampling ahead replace the recipe's, and take whole batches where no row can be carried."""
    rollout = config.rollout
    off = {"rollout.max_lag": 0, "rollout.steps_ahead": 1}
    unchosen = {key: value for key, value in off.items() if not merged.is_set_by(key, Kind.USER)}
    if unchosen != off:
        return unchosen
    if config.samples_while_learning:  # one batch ahead keeps both sides busy, and more would only be staler
        return {"rollout.max_lag": 1}
    if rollout.max_lag and config.has_episodes:
        return {"rollout.max_lag": 0, "rollout.steps_ahead": rollout.prompts_in_flight // rollout.prompts_drawn}
    return {}


# Each rule sees what those before it have set.
_RULES = (
    tags_for_another_task,
    free_form_style,
    room_for_tools,
    reader_for_new_data,
    base_of_adapter,
    rate_for_long_answers,
    full_fine_tuning,
    several_cards,
    sampling_ahead,
)


def apply_rules(config: Config, merged: Merged) -> Config:
    """Return the config with its derived values, and note their sources in `merged`."""
    for rule in _RULES:
        for key, value in rule(config, merged).items():
            section, name = key.split(".")
            if value != getattr(getattr(config, section), name):
                config = config.updated(section, **{name: value})
                merged.record(key, Layer(_source(rule)))
    return config


def _source(rule: Callable[..., Any]) -> Source:
    return Source(f"derived: {rule.__name__}", Kind.DERIVED)
