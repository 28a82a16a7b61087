"""What the library says about its tasks: descriptions, default params and curriculum levels."""

import json
import re
from typing import Any

from pydantic_core import to_jsonable_python
from reasoning_gym.factory import CURRICULA

from fastgrpo.gym.library.params import TASKS, find_mistake, plain_params
from fastgrpo.gym.records import TaskInfo

# For the tasks whose docstring is missing or is no summary.
_SUMMARIES = {
    "ab": "Rewrite a program of A::B tokens until no rule applies",
    "acre": "Infer from experiments which objects switch a detector on",
    "arc_agi": "Infer a grid transformation from ARC-AGI examples",
    "bf": "Predict the output of a Brainf*ck program",
    "boxnet": "Plan how agents move boxes to their targets",
    "calendar_arithmetic": "Weekdays, day counts and leap years",
    "codeio": "Predict the input or the output of a Python function",
    "emoji_mystery": "Decode a sentence hidden in an emoji",
    "gsm_symbolic": "Grade-school word problems from templates",
    "jugs": "Measure an amount of water with jugs",
    "list_functions": "Infer a function on lists from examples",
    "puzzle24": "Make 24 from four numbers",
    "rearc": "Infer a grid transformation from generated ARC examples",
    "survo": "Fill a grid to match its row and column sums",
}


def catalog() -> list[TaskInfo]:
    return [
        TaskInfo(name, dataset.__module__.split(".")[1], _summary(name, dataset), plain_params(config()))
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
        params = json.loads(params_json) | {
            name: to_jsonable_python(getattr(config, name)) for name in controlled
        }
        if params not in found and not find_mistake(task, json.dumps(params)):
            found.append(params)
    return found


def _summary(name: str, dataset: type) -> str:
    line = _SUMMARIES.get(name) or (dataset.__doc__ or "").strip().split("\n")[0]
    line = re.sub(r"^(A )?(dataset )?(that )?generat(es|ing) ", "", line, flags=re.IGNORECASE).rstrip(".")
    return line[:1].upper() + line[1:]
