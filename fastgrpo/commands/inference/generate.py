"""`fastgrpo generate`: completions for a file of new prompts."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from fastgrpo.commands.inference.model import Posing, load_tokenizer, open_policies
from fastgrpo.config import TaskConfig
from fastgrpo.config.references import anchored
from fastgrpo.core.errors import UserError
from fastgrpo.core.records import Problem, Trajectory
from fastgrpo.evaluation.plan import Plan
from fastgrpo.problems.tables import read_table
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.problems.tables.table import Table
from fastgrpo.rollouts.prompts import Renderer

log = logging.getLogger(__name__)

_BATCH = 256
_NOT_FOR_NEW_ROWS = (
    "data_config",
    "split",
    "eval_data",
    "eval_split",
    "answer_column",
    "solution_column",
    "tests_column",
)


def generate_rows(plan: Plan, prompts: Any, *, with_base: bool = False) -> Iterator[dict[str, Any]]:
    """Each row with its completion, in the data's order, a batch at a time."""
    if isinstance(prompts, str) and " " in prompts and not os.path.exists(prompts):  # noqa: PTH110
        raise UserError(f"There is no file {prompts!r:.80}. For one prompt, give a list that holds it.")
    tokenizer, posing = load_tokenizer(plan), Posing(plan.config, plan.weights)
    if isinstance(prompts, list | tuple):
        prompts = [each if isinstance(each, Mapping) else {"prompt": each} for each in prompts]
    source = anchored({"task": {"data": prompts}}, Path())["task"]
    task = posing.task.model_copy(update={**dict.fromkeys(_NOT_FOR_NEW_ROWS), **source})
    table = read_table(task)
    # Where the new rows have the run's answers too, those must not be taken for context.
    for key in ("answer_column", "solution_column"):
        if table.find([getattr(posing.task, key) or ""]):
            task = task.model_copy(update={key: getattr(posing.task, key)})
    rows = _read_rows(table, task, posing)
    numbers = list(rows.questions)
    if len(table.columns) == 1 and " " in (header := next(iter(table.columns))).strip():
        log.warning("%r is taken for the column's name, not for a prompt. A .txt file has no header.", header)

    renderer = Renderer(plan.config, tokenizer)
    rendered = [renderer.render(posing.pose(_worded(rows, row, posing))) for row in numbers]
    needed = max(len(prompt.ids) for prompt in rendered) + plan.config.rollout.max_tokens
    config = plan.config.updated("model", max_seq_length=max(needed, plan.config.model.max_seq_length))
    renderer = Renderer(config, tokenizer)
    if too_long := [row for row, prompt in zip(numbers, rendered, strict=True) if not renderer.fits(prompt)]:
        raise UserError(f"{table.place(too_long[0])}: the prompt and its completion are too long for this model.")

    with open_policies(plan.weights, renderer, tokenizer, posing, with_base=with_base) as policies:
        for start in range(0, len(rendered), _BATCH):
            batch = rendered[start : start + _BATCH]
            log.info("Generating for rows %d to %d of %d.", start + 1, start + len(batch), len(rendered))
            answers = {name: policy.answer(batch, start) for name, policy in policies.items()}
            for at in range(len(batch)):
                line = {name: _or_none(cells[numbers[start + at]]) for name, cells in table.columns.items()}
                for name, own in answers.items():
                    line = _extended(line, _fields(own[at], "base_" if name == "base" else ""))
                yield line


def _worded(rows: Rows, row: int, posing: Posing) -> Problem:
    problem = rows.problem(row)
    has_own_context = problem.messages or rows.around_question != ("", "")
    return problem if has_own_context else replace(problem, question=posing.worded(problem.question))


def _read_rows(table: Table, task: TaskConfig, posing: Posing) -> Rows:
    """As the run read its own rows. New ones may lack its columns, and hold finished prompts instead."""
    has_options = posing.frame.has_options
    try:
        return Rows(table, task, needs_answers=False, has_options=has_options)
    except UserError as error:
        plain = task.model_copy(update=dict.fromkeys(["prompt_column", "prompt_template", "transform"]))
        try:
            rows = Rows(table, plain, needs_answers=False, has_options=has_options)
        except UserError:
            raise error from None
        if task.transform or (task.prompt_template and not posing.around_question):
            log.warning("The prompts are taken as they stand, because the run's way to make them fails here. %s", error)
        return rows


def _or_none(cell: Any) -> Any:
    """JSON has no NaN or infinity, at any depth."""
    if isinstance(cell, Mapping):
        return {key if isinstance(key, str | int) else str(key): _or_none(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple):
        return [*map(_or_none, cell)]
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


def _fields(trajectory: Trajectory, prefix: str) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "completion": trajectory.text,
        "extracted": trajectory.score.answer,
        "truncated": trajectory.truncated,
    }
    if trajectory.outcome:
        fields |= {"turns": _or_none(trajectory.messages), "ending": trajectory.outcome.ending}
    return {prefix + name: value for name, value in fields.items()}


def _extended(line: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """A column of the data with one of our names is kept, as input_NAME, or if that is taken as input_NAME_2."""

    def free(name: str) -> str:
        names = chain([f"input_{name}"], (f"input_{name}_{number}" for number in count(2)))
        return next(each for each in names if each not in line)

    return {free(name) if name in fields else name: value for name, value in line.items()} | fields
