"""A script's dataset as problems, in TRL's order."""

import math
from collections.abc import Iterator, Mapping, Sized
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from PIL.Image import DecompressionBombError
from trl.data_utils import prepare_multimodal_messages

from fastgrpo.core import UserError
from fastgrpo.core.console import progress
from fastgrpo.core.records import Problem
from fastgrpo.problems.pictures import read_picture

TASK = "script"


def to_problem(row: Mapping[str, Any], has_environment: bool) -> Problem:
    """Read a row's prompt. Its columns stay as they are, whatever they hold."""
    if "prompt" not in row and not has_environment:
        raise UserError(f"The dataset has no 'prompt' column, only: {', '.join(row):.200}.")
    prompt = row.get("prompt", [{"role": "user", "content": ""}])
    images = row.get("images") or ([] if row.get("image") is None else [row["image"]])
    if not isinstance(prompt, str | list | tuple):
        raise UserError(f"A prompt of the dataset should be text or a list of messages, not {prompt!r:.60}.")
    if not isinstance(images, list | tuple):
        raise UserError("The dataset's 'images' should hold lists. Name a column of single pictures 'image'.")
    if isinstance(prompt, str):
        if images:
            raise UserError("The dataset has pictures, so as in TRL its prompts must be messages, and not text.")
        return Problem(TASK, prompt, None, columns=row)
    texts, pictures = [], []
    try:
        if images or any(part["type"] != "text" for message in prompt for part in _parts(message)):
            prompt = prepare_multimodal_messages(list(map(_without_nulls, prompt)), images)
        for message in prompt:
            pieces = []
            for part in _parts(message):
                if part["type"] == "image":
                    pictures.append(read_picture(part["image"], Path()))
                elif part["type"] != "text":
                    raise ValueError(f"it has a part of the type {part['type']}, and not only text and images")
                pieces.append(part["text"] if part["type"] == "text" else str(pictures[-1]))
            if message["role"] != "system":
                texts.append("\n".join(pieces))
    except ValueError as error:
        raise UserError(f"A prompt of the dataset cannot be used: {str(error).rstrip('.')}.") from error
    return Problem(TASK, "\n\n".join(texts), None, messages=tuple(prompt), columns=row, pictures=tuple(pictures))


def _without_nulls(message: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys that Arrow gives each part because another has them. A template would take them for pictures."""
    if not isinstance(message.get("content"), list):
        return dict(message)
    parts = [{key: value for key, value in part.items() if value is not None} for part in message["content"]]
    return {**message, "content": parts}


def _parts(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_pictures(dataset: Any) -> None:
    """Read every row of a dataset with pictures, so that a bad one is named before training starts."""
    if not isinstance(dataset, Dataset | list):
        return
    # Not a Dataset's first row, whose own picture may be the bad one.
    columns = dataset.column_names if isinstance(dataset, Dataset) else chain.from_iterable(dataset)
    if {"image", "images"}.isdisjoint(columns):
        return
    for number in progress(range(len(dataset)), "Reading pictures", len(dataset)):
        try:
            to_problem(dataset[number], has_environment=True)
        except (UserError, OSError, DecompressionBombError) as error:  # `datasets` decodes a row as it is read
            raise UserError(f"train_dataset[{number}]: {error}") from error


def each_row(dataset: Any) -> Iterator[Mapping[str, Any]]:
    """Iterate by the dataset's length where it has one: a script's own may make a row for any index."""
    return map(dataset.__getitem__, range(len(dataset))) if hasattr(dataset, "__len__") else iter(dataset)


def first_problems(trainer: Any, has_environment: bool) -> list[Problem]:
    if trainer.train_dataset is None and not (has_environment and trainer.args.max_steps > 0):
        raise UserError("Give a train_dataset, or an environment_factory and max_steps.")
    if isinstance(trainer.train_dataset, Mapping):
        raise UserError(f"train_dataset has several splits. Choose one: {', '.join(trainer.train_dataset):.200}.")
    problems = [to_problem(row, has_environment) for row in islice(each_row(_rows(trainer)), 8)]
    if not problems:
        raise UserError("train_dataset is empty.")
    return problems


def count_steps(trainer: Any) -> tuple[int, int]:
    """Return the steps of an epoch, and of the whole run."""
    args, rows = trainer.args, _rows(trainer)
    if not isinstance(rows, Sized):
        if args.max_steps <= 0:
            raise UserError("A dataset without a length needs max_steps.")
        return args.max_steps, args.max_steps
    calls = max(1, len(rows) // _prompts_per_call(args))
    epoch = calls * args.num_iterations * args.steps_per_generation // args.gradient_accumulation_steps
    return epoch, args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch)


def _rows(trainer: Any) -> Any:
    """Return the dataset, or one batch of empty rows if the environment makes the prompts."""
    return [{}] * _prompts_per_call(trainer.args) if trainer.train_dataset is None else trainer.train_dataset


def _prompts_per_call(args: Any) -> int:
    return args.generation_batch_size // args.num_generations


class RowStream:
    """Whole batches of rows, pass after pass. A pass leaves out a last batch that is not full."""

    def __init__(self, trainer: Any) -> None:
        args, dataset = trainer.args, _rows(trainer)
        self._dataset = dataset
        self._size = _prompts_per_call(args)
        self._seed = args.seed if args.shuffle_dataset else None
        if isinstance(dataset, Sized) and len(dataset) < self._size:
            raise UserError(f"train_dataset has {len(dataset)} rows, and one batch takes {self._size} prompts.")
        self.restore({"taken": 0})

    def next_rows(self) -> list[Mapping[str, Any]]:
        self._taken += 1
        batch = next(self._batches)
        return [self._dataset[index] for index in batch] if hasattr(self._dataset, "__len__") else batch

    def state(self) -> dict[str, Any]:
        return {"taken": self._taken}

    def restore(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
        self._batches = islice(self._every_batch(), self._taken, None)

    def _every_batch(self) -> Iterator[list[Any]]:
        """Yield batches of indices, or of the rows themselves where the dataset is a stream."""
        generator = torch.Generator().manual_seed(self._seed or 0)
        for epoch in count():
            items = iter(self._one_pass(epoch, generator))
            has_any = False
            while len(batch := list(islice(items, self._size))) == self._size:
                has_any = True
                yield batch
            if not has_any:
                raise UserError(f"train_dataset has fewer rows than the {self._size} prompts of one batch.")

    def _one_pass(self, epoch: int, generator: torch.Generator) -> Any:
        dataset = self._dataset
        if isinstance(dataset, Sized):
            if self._seed is None:
                return range(len(dataset))
            return torch.randperm(len(dataset), generator=generator).tolist()
        if isinstance(dataset, IterableDataset) and self._seed is not None:
            dataset = dataset.shuffle(seed=self._seed)
            dataset.set_epoch(epoch)
        return dataset
