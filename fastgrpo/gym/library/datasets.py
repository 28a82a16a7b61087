"""The library's tasks: their items, descriptions and curriculum levels, and their configs from plain YAML values."""

import dataclasses
import decimal
import inspect
import json
import pickle
import random
import sys
import traceback
import typing
from collections.abc import Mapping, Sequence
from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from PIL.Image import Image
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from fastgrpo.core import UserError, suggest
from fastgrpo.core.digest import code_digest
from fastgrpo.core.imagefiles import as_shown
from fastgrpo.core.pictures import Picture, with_pictures
from fastgrpo.gym import Item, TaskInfo
from fastgrpo.gym.library import custom
from fastgrpo.gym.library.references import true_answer
from fastgrpo.gym.verdicts.table import TASKS
from fastgrpo.gym.workers import Failure

# Where the library's annotation contradicts its own default.
_TRUE_TYPES: dict[tuple[str, str], Any] = {
    ("intermediate_integration", "symbols"): str | tuple[str, ...],
    ("polynomial_multiplication", "variables"): tuple[str, ...],
    ("rearc", "diff_lb"): float,
    ("rearc", "diff_ub"): float,
}
# These end at their `size`, so each further block of that many items is a dataset with a later seed.
_FINITE = {"acre", "gsm_symbolic", "list_functions", "word_ladder"}


@lru_cache(maxsize=256)
def load_dataset(task: str, params_json: str, seed: int) -> Any:
    with custom.working_folder(task):
        config = _make_config(task, json.loads(params_json), seed)
        _reset_global_state(seed)
        return _classes(task).dataset(config=config)


def generate(task: str, params_json: str, seed: int, index: int) -> Item:
    """Make one item. It depends only on these arguments, never on what was made before it."""
    dataset = load_dataset(task, params_json, seed)
    if task in _FINITE or custom.is_custom(task):
        size = dataset.config.size if task in _FINITE else len(dataset)
        seed += index - index % size
        index %= size
        dataset = load_dataset(task, params_json, seed)
        dataset.size = size  # word_ladder shrinks when an item fails
    _reset_global_state(seed + index)
    with custom.working_folder(task):
        entry = dataset[index]
    if not (isinstance(entry, Mapping) and isinstance(entry.get("question"), str) and "answer" in entry):
        raise TypeError(f"an item should be a dict with a text `question` and an `answer`, not {entry!r:.80}")
    if task == "codeio" and entry["metadata"]["input_data"] == entry["metadata"]["output_data"] == {}:
        raise ValueError("the snippet failed, and the library made a problem of its empty result")
    entry = dict(entry)
    images = entry.pop("images", None) or entry.pop("image", None) or []
    pictures = tuple(map(_picture, images if isinstance(images, list | tuple) else [images]))
    [question] = with_pictures([entry["question"]], pictures) if pictures else [entry["question"]]
    return Item(question, true_answer(task, dataset, entry), task, params_json, pickle.dumps(entry), pictures)


def _picture(image: Any) -> Picture:
    """Make a picture of a generator's Pillow image. As a PNG it is small enough to pass between processes."""
    if not isinstance(image, Image):
        raise TypeError(f"an item's `image` should be a Pillow image, not {image!r:.80}")
    file = BytesIO()
    as_shown(image).save(file, "PNG")
    return Picture.of(file.getvalue())


def _classes(task: str) -> custom.Classes:
    if custom.is_custom(task):
        with custom.working_folder(task):
            return custom.find(task)
    if task == "composite":
        raise UserError("The task 'composite' is not supported. List the tasks under task.mix instead.")
    if task not in TASKS:
        raise UserError(f"Unknown task '{task}'. {suggest(task, TASKS)} A dataset of your own is file.py:Class.")
    return custom.registered(task)


def _reset_global_state(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    decimal.setcontext(decimal.Context())


def catalog() -> list[TaskInfo]:
    return [describe(task) for task in TASKS]


def describe(task: str) -> TaskInfo:
    dataset, config, _ = _classes(task)
    required = {name: None for name, each in inspect.signature(config).parameters.items() if each.default is each.empty}
    params = to_jsonable_python(config(**required), exclude={"seed", "size"}, fallback=repr)
    if not custom.is_custom(task):
        return TaskInfo(task, dataset.__module__.split(".")[1], TASKS[task][1], params)
    return TaskInfo(_title(task), "your own", (dataset.__doc__ or dataset.__name__).strip().split("\n")[0], params)


def digest(task: str) -> str:
    """Hash the file that defines a user's dataset or, for one of a notebook or script, its class."""
    dataset = _classes(task).dataset
    module = sys.modules.get(dataset.__module__)
    has_file = dataset.__module__ != "__main__" and hasattr(module, "__file__")
    return code_digest(module if has_file else dataset)


def levels(task: str, params_json: str) -> list[dict[str, Any]]:
    """Return the params at each level of the task's curriculum, without the levels that the task itself refuses."""
    kind = _classes(task).curriculum
    if not kind:
        return []
    curriculum = kind()
    attributes = curriculum.attributes.values()
    roles = ("field_name", "lower_field_name", "upper_field_name")
    controlled = []
    for attribute in attributes:
        controlled += [getattr(attribute, role) for role in roles if hasattr(attribute, role)]
    found: list[dict[str, Any]] = []
    for level in range(max(len(attribute.levels) for attribute in attributes)):
        curriculum.set_global_level(level)
        config = curriculum.generate_configuration()
        params = json.loads(params_json) | {name: to_jsonable_python(getattr(config, name)) for name in controlled}
        if params not in found and not find_mistake(task, json.dumps(params)):
            found.append(params)
    return found


def _make_config(task: str, params: Mapping[str, Any], seed: int) -> Any:
    """Make and validate the task's config."""
    config_class = _classes(task).config
    title = _title(task)
    hints = typing.get_type_hints(config_class)
    names = [field.name for field in dataclasses.fields(config_class)]
    types = {name: _TRUE_TYPES.get((task, name), hints[name]) for name in names}
    if "seed" not in types:
        raise UserError(f"{config_class.__name__} needs a field `seed`, from which {title} makes its problems.")
    values = {}
    for name, value in params.items():
        if name == "seed":
            raise UserError(f"The seed is a setting of its own. Remove it from the params of {title}.")
        if name not in types:
            valid = types.keys() - {"seed", "size"}
            advice = suggest(name, valid) if valid else "It takes none."
            raise UserError(f"Unknown param '{name}' for {title}. {advice}")
        values[name] = _convert(value, types[name], f"Param '{name}' of {title}")
    config = config_class(**values, seed=seed)
    if hasattr(config, "validate"):
        config.validate()
    return config


def find_mistake(task: str, params_json: str) -> str | None:
    """Return why the task cannot be loaded with these params, or None if it can."""
    classes = None
    try:
        classes = _classes(task)
        load_dataset(task, params_json, 0)  # some datasets check more than their config does
    except UserError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        if classes and isinstance(error, AssertionError | ValueError):
            # Some of the library's assertions have no message. Their source says what is wanted.
            reason = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
            return f"Invalid params for {_title(task)}: {reason}"
        return f"Cannot load {_title(task)}: {Failure.of(error).reason}"
    return None


def _title(task: str) -> str:
    return task.rpartition(":")[2]


def _convert(value: Any, annotation: Any, subject: str) -> Any:
    if isinstance(value, bool) and annotation in (int, float):
        raise UserError(f"{subject} should be a number, not {json.dumps(value)}.")
    if annotation is float and isinstance(value, int):
        return value  # as the library would get it
    if annotation == list[str] and isinstance(value, Sequence) and not isinstance(value, str):
        value = [str(each) if type(each) is int else each for each in value]  # rotations: [90, 180]
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("tuple", "list")
        raise UserError(f"{subject} cannot be {json.dumps(value)}. {reason}.") from None
