"""Functions and datasets passed from Python. A config is plain text, so it holds a name for each.

The name is the same in every process, which lets a script resume its run. The object stays in this process,
which lets a notebook evaluate the run afterwards.
"""

import inspect
import json
import re
import sys
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from fastgrpo.core import UserError

_PREFIX = "<python>:"
SCRIPT_DATA = f"{_PREFIX}train_dataset"  # the `task.data` of a TRL script's run
_objects: dict[str, Any] = {}


class Names:
    """Names the objects of one config, so that no two of them share a name."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}

    def of_function(self, function: Any) -> str:
        inner = function.func if isinstance(function, partial) else function
        name = getattr(inner, "__name__", type(inner).__name__)
        module = getattr(function, "__module__", "__main__")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
            return f"{module}:{name}"
        # A function may keep count of its calls, which must not make it another one.
        known = next((key for key, other in _objects.items() if other is function), None)
        return self._keep(known or f"{_PREFIX}{name.strip('<>')}#{_checksum(_settings(function))}", function)

    def of_data(self, data: Any, key: str) -> str:
        data = {name: _rows(split) for name, split in data.items()} if isinstance(data, Mapping) else _rows(data)
        splits = data.values() if isinstance(data, Mapping) else [data]
        if not all(map(is_dataset, splits)):
            raise UserError(
                f"task.{key} should be a path, a Hub dataset, a datasets.Dataset, a DataFrame or a list of rows, "
                f"not {type(data).__name__}."
            )
        # A sample tells datasets apart without a pass over all of their rows.
        samples = ([len(split), undecoded(split)[:: len(split) // 1000 + 1]] for split in splits)
        return self._keep(f"{_PREFIX}dataset#{_checksum(samples)}", data)

    def _keep(self, name: str, target: Any) -> str:
        while self._given.setdefault(name, target) is not target:
            name += "+"
        _objects[name] = target
        return name


def is_dataset(data: Any) -> bool:
    """Return whether the data is a list of rows, a datasets.Dataset, or a table of pandas, Polars or Arrow."""
    return isinstance(data, list | tuple) or hasattr(data, "num_rows") or hasattr(data, "__arrow_c_stream__")


def undecoded(data: Any) -> Any:
    """Return a dataset whose images stay paths and bytes. `datasets` would decode them all at once, and fetch URLs."""
    if "Image(" not in repr(getattr(data, "features", None)) or data.format["type"] == "custom":  # a user's transform
        return data
    import datasets

    def plain(feature: Any) -> Any:
        return {**feature, "decode": False} if feature.get("_type") == "Image" else feature

    features = json.loads(json.dumps(data.features.to_dict()), object_hook=plain)
    data = copy(data)  # `cast` would write every picture to the library's cache
    data._info = replace(data.info, features=datasets.Features.from_dict(features))
    return data


def _rows(data: Any) -> Any:
    """Turn a data frame into rows, with Python's own types and None for a missing value. Other data stays as it is."""
    if hasattr(data, "iloc") and data.ndim == 2:
        has_named_index = any(data.index.names) and not data.columns.isin(data.index.names).any()
        frame = data.reset_index() if has_named_index else data
        if frame.columns.has_duplicates:
            raise UserError(f"The DataFrame has two columns named '{frame.columns[frame.columns.duplicated()][0]}'.")
        columns = [_unboxed(cells.astype(object).where(cells.notna(), None)) for _, cells in frame.items()]
        return [dict(zip(frame.columns, row, strict=True)) for row in zip(*columns, strict=True)]
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow

        return pyarrow.chunked_array(data).to_pylist()
    return data


def _unboxed(cell: Any) -> Any:
    """Turn numpy's arrays into lists at any depth, since pandas holds the lists of a Parquet file as arrays."""
    if isinstance(cell, dict):
        return {key: _unboxed(each) for key, each in cell.items()}
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return [_unboxed(each) for each in cell] if isinstance(cell, list) else cell


def is_object(reference: str) -> bool:
    return reference.startswith(_PREFIX)


def is_missing(reference: str) -> bool:
    """Return whether the reference names an object of another process."""
    return is_object(reference) and reference not in _objects


def names_function(reference: str) -> bool:
    """Return whether the text is file.py:name, module:name or the name of a function passed from Python."""
    return is_object(reference) or bool(re.fullmatch(r"(?:.+\.py|[\w.]+):[\w.]+", reference))


def plain_name(reference: str) -> str:
    return reference.removeprefix(_PREFIX).partition("#")[0] if is_object(reference) else reference


def recall(reference: str, key: str) -> Any:
    if reference not in _objects:
        raise UserError(
            f"task.{key}: '{plain_name(reference)}' was passed from Python, so the run's folder has no copy. "
            f"Pass it again, as in task={{'{key}': ...}}, or name a file with --set task.{key}=..."
        )
    return _objects[reference]


def _settings(function: Any) -> list[Any]:
    """Return what tells apart functions of one name. The body does not: a mended function may resume its run."""
    if isinstance(function, partial):
        return [*_settings(function.func), function.args, function.keywords]
    if not inspect.isfunction(function):
        return [getattr(getattr(function, "__self__", function), "__dict__", None)]
    settings: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            settings.append(cell.cell_contents)
    if function.__name__ == "<lambda>":  # all lambdas share their name
        settings.append(function.__code__)
    return settings


def _checksum(values: Iterable[Any]) -> str:
    """Return the end of an object's name. Stored configs hold it, so unlike `code_digest` it can never change."""
    checksum = 0
    for value in values:
        with suppress(TypeError, ValueError, RecursionError):  # odd keys, or a value that holds itself
            checksum = zlib.crc32(json.dumps(value, default=_outline).encode(), checksum)
    return f"{checksum:08x}"


def _outline(value: Any) -> Any:
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, value.co_consts]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(item, default=_outline) for item in value)
    return value.pattern if isinstance(value, re.Pattern) else type(value).__name__
