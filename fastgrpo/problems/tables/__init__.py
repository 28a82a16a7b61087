"""Reads a task's data: a file, a dataset's folder, a Hub dataset, or rows from Python."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastgrpo.config import TaskConfig, objects
from fastgrpo.config.references import TABLE_SUFFIXES
from fastgrpo.errors import UserError, suggest
from fastgrpo.problems.tables.delimited import read_delimited
from fastgrpo.problems.tables.json_rows import read_json
from fastgrpo.problems.tables.table import PROMPT_COLUMNS, Table, check_rows, from_records
from fastgrpo.textfiles import check_size, read_text

__all__ = ["PROMPT_COLUMNS", "Table", "read_table"]


def read_table(task: TaskConfig) -> Table:
    table = _read(task.data or "", task)
    if not len(table):
        raise UserError(f"{table.origin} has no rows.")
    return table


def _read(source: str, task: TaskConfig) -> Table:
    if objects.is_object(source):
        return _from_dataset(objects.recall(source, "data"), "task.data", task.split)
    path = Path(source)
    if path.is_file():
        if task.split or task.data_config:
            raise UserError(f"{path} is one file, which has no task.split or task.data_config. Unset them.")
        return _from_file(path, task)
    if not path.is_dir() and (source.startswith(("/", ".", "~")) or source.count("/") > 1):
        raise UserError(f"task.data: there is no file or folder {source}.")
    return _from_dataset(_load_dataset(source, task), source, task.split)


def _from_file(path: Path, task: TaskConfig) -> Table:
    origin, suffix = str(path), path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise UserError(f"Cannot tell what {path} holds. Save it as one of: {', '.join(TABLE_SUFFIXES)}.")
    if suffix == ".parquet":
        return _from_parquet(path)
    text = _tidy(read_text(path))
    prompt_columns = [task.prompt_column] if task.prompt_column else PROMPT_COLUMNS
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(text, origin, prompt_columns)
    # Excel saves a table as "Unicode Text" with tabs, under the name .txt.
    if suffix != ".txt" or task.answer_column or "\t" in text.lstrip().partition("\n")[0].strip():
        return read_delimited(text, origin, prompt_columns)
    prompts = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    check_rows(len(prompts), origin)
    return Table(origin, {prompt_columns[0]: list(prompts.values())}, list(prompts))


def _tidy(text: str) -> str:
    """Undo what the file picked up on its way: a DOS end mark, a Markdown fence, macOS's loose accents."""
    text = text.removesuffix("\x1a")
    if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1]
    return unicodedata.normalize("NFC", text)


def _from_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    check_size(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_rows(file.metadata.num_rows, str(path))
            return Table(str(path), file.read().to_pydict())
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error


def _load_dataset(source: str, task: TaskConfig) -> Any:
    import datasets

    try:
        if any(Path(source, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(source)
        split = task.split or "train"
        return {split: datasets.load_dataset(source, task.data_config, split=split)}
    except Exception as error:  # each of the library's loaders raises its own kinds
        reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise UserError(
            f"Cannot load the dataset {source}: {reason:.400}. Check task.data, task.data_config and task.split."
        ) from error


def _from_dataset(data: Any, origin: str, split: str | None) -> Table:
    if isinstance(data, Mapping):
        if (split := split or "train") not in data:
            raise UserError(f"task.split: {origin} has no split '{split}'. {suggest(split, data)}")
        data = data[split]
    elif split not in (None, "train"):
        raise UserError(f"task.split: {origin} has no splits. Unset it.")
    if isinstance(data, list | tuple):
        return from_records(origin, data)
    check_rows(len(data), origin)
    return Table(origin, dict(data[:]))
