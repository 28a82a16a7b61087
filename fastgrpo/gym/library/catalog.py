"""What the library says about its tasks: descriptions, default params and curriculum levels."""

import json
from typing import Any

from pydantic_core import to_jsonable_python
from reasoning_gym.factory import CURRICULA

from fastgrpo.gym.library.params import TASKS, find_mistake, plain_params
from fastgrpo.gym.library.summaries import SUMMARIES
from fastgrpo.gym.records import TaskInfo


def catalog() -> list[TaskInfo]:
    return [
        TaskInfo(name, dataset.__module__.split(".")[1], SUMMARIES[name], plain_params(config()))
        for name, (dataset, config) in TASKS.items()
    ]


def levels(task: str, params_json: str) -> list[dict[str, Any]]:
    if task not in CURRICULA:
        return []
    curriculum = CURRICULA[task]()
    attributes = curriculum.attributes.values()
    controlled = [
        getattr(attribute, role)
        for attribute in attributes
        for role in ("field_name", "lower_field_name", "upper_field_name")
        if hasattr(attribute, role)
    ]
    found: list[dict[str, Any]] = []
    for level in range(max(len(attribute.levels) for attribute in attributes)):
        curriculum.set_global_level(level)
        config = curriculum.generate_configuration()
        params = json.loads(params_json) | {name: to_jsonable_python(getattr(config, name)) for name in controlled}
        if params not in found and not find_mistake(task, json.dumps(params)):
            found.append(params)
    return found
