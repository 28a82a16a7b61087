"""Finds a task's rows in a file, a folder, a Hub dataset or an object from Python, and says what it read."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fastgrpo.config import TaskConfig, objects
from fastgrpo.core import UserError, suggest
from fastgrpo.core.console import progress
from fastgrpo.problems.tables.files import File, from_columns, prompt_columns_of, read_file
from fastgrpo.problems.tables.folders import contents_of, split_named, splits_of_sheets
from fastgrpo.problems.tables.table import Table, check_rows, class_names_of, from_records, joined

log = logging.getLogger(__name__)

_NAMES_SHOWN = 10
_SPLIT_NAME = re.compile(r"(?:^|\+)\s*([^\[+]*[^\[+\s])")  # each of those in train[:10%]+test
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def read_table(task: TaskConfig) -> Table:
    return _Source(task, "data", task.data or "", task.data_config, "split", task.split, ["train"]).read()


def read_test_table(task: TaskConfig) -> Table:
    """Read the rows that `task.eval_data` and `task.eval_split` name."""
    key = "eval_data" if task.eval_data else "data"
    name = getattr(task, key)
    data_config = task.data_config if name == task.data else None
    return _Source(task, key, name, data_config, "eval_split", task.eval_split, ["test", "train"]).read()


@dataclass(frozen=True)
class _Source:
    """Where rows come from, with the config keys to name in messages."""

    task: TaskConfig
    key: str
    name: str
    data_config: str | None
    split_key: str
    split: str | None
    usual_splits: list[str]  # those to look for, in order, if `split` is not set

    def read(self) -> Table:
        path = Path(self.name)
        if objects.is_object(self.name):
            table = self._from_object(objects.recall(self.name, self.key))
        elif path.is_dir() or (path.is_file() and path.suffix.lower() == ".zip"):
            table = self._from_folder(path)
        elif path.is_file():
            table = self._from_file(path)
        elif self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1:
            raise UserError(f"task.{self.key}: there is no file or folder {self.name}.")
        else:
            table = self._from_library()
        if not len(table):
            raise UserError(f"{table.origin} has no rows.")
        shards = [f"{shard.origin.removeprefix(f'{path}/')} ({len(shard):,})" for shard in table.shards]
        count = "1 row" if len(table) == 1 else f"{len(table):,} rows"
        log.info("Read %s from %s%s.", count, table.origin, f": {_listed(shards)}" if shards else "")
        return table

    def _from_object(self, data: Any) -> Table:
        origin = f"task.{self.key}"
        prompt_columns = prompt_columns_of(self.task)
        is_mapping = isinstance(data, Mapping)
        table = from_columns(origin, data, prompt_columns) if is_mapping else self._from_dataset(data, origin)
        if table is None:  # the mapping holds splits, and not columns
            return self._choose(data, origin, self._from_dataset)
        if self.split and (self.split_key, self.split) != ("split", "train"):
            raise UserError(f"task.{self.split_key}: {origin} has no splits. Unset it.")
        return table

    def _from_dataset(self, data: Any, origin: str) -> Table:
        if isinstance(data, list | tuple):
            return replace(from_records(origin, data), is_typed=True)  # a data frame arrives as a list too
        check_rows(len(data), origin)
        data = objects.undecoded(data) if self.task.reads_pictures else data
        folder = Path(self.name) if Path(self.name).is_dir() else None
        return Table(origin, dict(data[:]), is_typed=True, folder=folder, class_names=class_names_of(data.features))

    def _from_file(self, path: Path) -> Table:
        content = read_file(path, self.task)
        if self.data_config or (self.split and isinstance(content, Table)):
            remedy = "Unset them" if self.split_key == "split" else "Give the test file as task.eval_data alone"
            raise UserError(f"{path} is one file, which has no task.{self.split_key} or task.data_config. {remedy}.")
        return content if isinstance(content, Table) else self._choose_part(content, str(path))

    def _from_folder(self, folder: Path) -> Table:
        if (folder / "config.yaml").is_file() and (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} is a run's folder, not data. For its task, give {folder / 'config.yaml'}.")
        card = folder / "README.md"
        card_assigns_files = card.is_file() and b"data_files" in card.read_bytes()
        if folder.is_dir() and (self.data_config or card_assigns_files or _was_saved_to_disk(folder)):
            return self._from_library()
        splits, others = contents_of(folder, self.task)
        if splits:
            table = self._choose(splits, str(folder), self._from_shards)
            self._log_unread(f"Not read from {folder}", others)
            wants_numbers = self.task.has_old_reader and self.task.rewards
            is_delimited = all(shard.separator for shard in table.shards or [table])
            return _with_numbers(table, self.task) if wants_numbers and is_delimited else table
        if any(folder.glob("**/*.arrow")):
            return self._from_library()
        raise UserError(f"task.{self.key}: {folder} holds no data files, such as .csv, .jsonl or .parquet.")

    def _from_shards(self, files: Mapping[str, File], origin: str) -> Table:
        tables = []
        whole = replace(self, split=None)  # the split chose the files, and does not choose their sheets
        for file in progress(files.values(), f"Reading {origin}", len(files), "files"):
            content = read_file(file, self.task)
            tables.append(content if isinstance(content, Table) else whole._choose_part(content, str(file)))
            check_rows(sum(map(len, tables)), origin)
        return self._join(origin, tables)

    def _join(self, origin: str, tables: Sequence[Table]) -> Table:
        """Concatenate those of the tables that have prompts."""
        task = self.task
        prompt_columns = prompt_columns_of(task)
        shards = [table for table in tables if len(table) and table.find(prompt_columns)]
        others = [table for table in tables if not (len(table) and table.find(prompt_columns))]
        if not shards:
            return joined(origin, tables)
        column = shards[0].find(prompt_columns) or ""
        for table in others:
            if len(table) and table.find([task.answer_column or "answer"]) and not task.has_old_reader:
                raise UserError(
                    f"{table.origin} has answers, but no column '{column}' as {shards[0].origin} has. "
                    f"Rename one of its columns ({', '.join(table.columns):.200}), or move it away."
                )
        if others:
            log.warning("Left out, for having no prompts: %s.", _listed([table.origin for table in others]))
        if not (task.has_old_reader or task.prompt_template or task.transform):
            shards = [_renamed(shard, shard.find([column, *prompt_columns]), column) for shard in shards]
        return joined(origin, shards)

    def _from_library(self) -> Table:
        import datasets

        load = partial(datasets.load_dataset, self.name, self.data_config, split=self.split)
        try:
            if _was_saved_to_disk(Path(self.name)):
                data = datasets.load_from_disk(self.name)
            else:
                data = load()
                first = data if self.split else next(iter(data.values()))
                if first.info.builder_name == "csv" and not self.task.has_old_reader:
                    # The library guesses a CSV file's types, by which 007 is 7 and NA is missing.
                    texts = datasets.Features(dict.fromkeys(first.column_names, datasets.Value("string")))
                    data = load(features=texts, na_filter=False)
                data = {self.split: data} if self.split else data
        except Exception as error:  # each of the library's loaders raises its own kinds
            reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
            where = "" if Path(self.name).exists() else ", which is no file or folder here, from the Hub"
            raise UserError(
                f"Cannot load the dataset {self.name}{where}: {reason:.400}. "
                f"Check task.{self.key}, task.data_config and task.{self.split_key}."
            ) from error
        return self._choose(data if isinstance(data, Mapping) else {"train": data}, self.name, self._from_dataset)

    def _choose_part(self, parts: Mapping[str, Table], origin: str) -> Table:
        """Return the sheet or split that is asked for or has a usual name, or else all that are not held out."""
        if not parts:
            raise UserError(f"{origin} has no rows.")
        prompt_columns = prompt_columns_of(self.task)
        with_prompts = [name for name, table in parts.items() if table.find(prompt_columns)] or list(parts)
        preferred = [name for split in self.usual_splits for name in parts if name.lower() == split]
        if not (self.split or self.task.has_old_reader):
            for split in self.usual_splits:
                preferred += [name for name in with_prompts if split_named(name) == split]
            split_of = splits_of_sheets(with_prompts)
            topics = [name for name in with_prompts if split_of[name] == self.usual_splits[0]]
            topics = topics or [name for name in with_prompts if split_of[name] is None]
            if not preferred and len(topics) > 1:
                self._log_unread(f"Other splits of {origin}", [name for name in parts if name not in topics])
                return replace(self._join(origin, [parts[name] for name in topics]), splits=list(parts))
            preferred += topics
        preferred += [name for name in with_prompts if name.lower() != "test"] + with_prompts
        return replace(self, usual_splits=preferred)._choose(parts, origin, lambda table, _: table)

    def _choose(self, splits: Mapping[str, Any], origin: str, read: Callable[[Any, str], Table]) -> Table:
        """Return the table that `read` makes of the split that is asked for, or else of the usual one."""
        split = self.split or next((name for name in self.usual_splits if name in splits), self.usual_splits[0])
        names = [split] if split in splits else (_SPLIT_NAME.findall(split) or [split])
        for name in names:
            if name not in splits:
                raise UserError(f"task.{self.split_key}: {origin} has no split '{name}'. {suggest(name, splits)}")
        tables = {name: read(splits[name], origin if name == "train" else f"{origin} ({name})") for name in names}
        table = tables[split] if split in splits else self._sliced(tables, split, f"{origin} ({split})")
        others = [_label(name, content) for name, content in splits.items() if name not in names]
        self._log_unread(f"Other splits of {origin}", others)
        return replace(table, splits=list(splits))

    def _log_unread(self, title: str, names: Sequence[str]) -> None:
        is_second_reading = self.key == "data" and self.split_key == "eval_split"  # for the data's test split
        if names and not is_second_reading:
            log.info("%s: %s.", title, _listed(names))

    def _sliced(self, tables: Mapping[str, Table], split: str, origin: str) -> Table:
        """Return the rows that a split such as `train[:10%]+test` takes, by the datasets library's rules."""
        from datasets import ReadInstruction

        try:
            spans = ReadInstruction.from_spec(split).to_absolute({name: len(table) for name, table in tables.items()})
        except ValueError as error:
            raise UserError(f"task.{self.split_key}: {error}. Write it as in train[:5000].") from error
        return joined(origin, [tables[span.splitname].sliced(span.from_, span.to) for span in spans])


def _renamed(table: Table, old: str | None, new: str) -> Table:
    return replace(table, columns={new if name == old else name: cells for name, cells in table.columns.items()})


def _with_numbers(table: Table, task: TaskConfig) -> Table:
    """Make numbers of the columns that hold nothing else, as the first reader did for a folder's CSV files."""
    columns = dict(table.columns)
    for name, cells in table.columns.items():
        if all(_INTEGER.fullmatch(cell or "") for cell in cells):
            columns[name] = list(map(int, cells))
        elif name != task.answer_column and all(_DECIMAL.fullmatch(cell or "") for cell in cells):
            columns[name] = list(map(float, cells))  # but an answer's point may be a thousands mark
    return replace(table, columns=columns)


def _was_saved_to_disk(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json"))


def _label(split: str, content: Any) -> str:
    """Name a split in the log. A folder's split, which is a dict of files, is shown with their paths."""
    return f"{split} ({_listed([str(path) for path in content])})" if isinstance(content, dict) else str(split)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
