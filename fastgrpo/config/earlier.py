"""What earlier releases did before a key existed, so that their stored runs go on as they began."""

from collections.abc import Mapping
from typing import Any

from fastgrpo.config.task import BEFORE_PICTURES

BEFORE_THE_KEY: dict[str, dict[str, Any]] = {
    "model": {"trust_remote_code": False, "share_prompts": False, "image_size": None},
    "task": {
        **dict.fromkeys(("eval_data", "eval_split", "encoding", "transform", "prompt_template", "extract")),
        **dict.fromkeys(("solution_column", "solution_writer", "tests_column")),
        **dict.fromkeys(("environment", "environment_factory", "max_concurrent")),
        "reader_version": 1,
        "image_column": BEFORE_PICTURES,
        "skip_bad_rows": False,
        "labels": False,
        "tools": [],
        "success_reward": 1.0,
        "tool_seconds": 30,
        "tool_workers": 16,
        "max_tool_output": 4000,
        "retry_malformed": True,
    },
    "prompt": {"template_args": {}, "shots": 0},
    "rollout": {
        "max_turns": 10,
        "episode_tokens": None,
        "max_lag": 0,
        "servers": [],
        "server_timeout": 60,
        "steps_ahead": 1,
        "oversample": 1.0,
        "skip_no_signal": False,
        "overlap": 1,
        "stop": [],
        "hints": False,
    },
    "train": {
        "sampler_correction": False,
        "mask_void": False,
        "format_when_wrong": True,
        "shard": False,
        "minutes": None,
    },
    "warm_start": {"steps": 0},
    "teacher": {"model": None},
}


def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sections with `model.vllm_server`, which every earlier config has, as `rollout.servers`."""
    content = dict(values)
    model, rollout = content.get("model"), content.get("rollout") or {}
    if isinstance(model, Mapping) and "vllm_server" in model and isinstance(rollout, Mapping):
        content["model"] = {key: value for key, value in model.items() if key != "vllm_server"}
        content["rollout"] = {"servers": model["vllm_server"], **rollout}
    return content


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored config, with the keys that its release lacked set to what that release did."""
    content = renamed(stored)
    for name, earlier in BEFORE_THE_KEY.items():
        section = content.get(name) or {}
        if isinstance(section, Mapping):  # validation refuses anything else
            content[name] = {**earlier, **section}
    return content
