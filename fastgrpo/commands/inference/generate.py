"""`fastgrpo generate`: completions for a file of new prompts."""

import base64
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from fastgrpo.commands.inference.model import Prompter, open_policies
from fastgrpo.config import TaskConfig
from fastgrpo.config.references import anchored
from fastgrpo.config.task import BEFORE_PICTURES
from fastgrpo.core import UserError
from fastgrpo.core.pictures import MARK
from fastgrpo.core.records import Problem, Trajectory
from fastgrpo.evaluation.plan import Plan
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.problems.tables.sources import read_table
from fastgrpo.problems.tables.table import Table
from fastgrpo.rollouts import Renderer

log = logging.getLogger(__name__)

_BATCH = 256
_SOURCE_KEYS = ("data_config", "split", "eval_data", "eval_split")
_REFERENCE_KEYS = ("answer_column", "solution_column")


def generate_rows(plan: Plan, prompts: Any, *, with_base: bool = False) -> Iterator[dict[str, Any]]:
    """Yield each row with its completion, in the data's order, a batch at a time."""
    if isinstance(prompts, str) and " " in prompts and not os.path.exists(prompts):  # noqa: PTH110
        raise UserError(f"There is no file {prompts!r:.80}. For one prompt, give a list that holds it.")
    prompter = Prompter(plan)
    table, task = _read_prompts(prompts, prompter.task)
    rows = _read_rows(table, task, prompter)
    numbers = list(rows.questions)
    headers = list(table.columns)
    if len(headers) == 1 and " " in headers[0].strip():
        log.warning("%r is taken for the column's name, not for a prompt. A .txt file has no header.", headers[0])

    renderer = Renderer(prompter.config, prompter.tokenizer)
    rendered = [renderer.render(prompter.prepare(_problem(rows, row, prompter))) for row in numbers]
    needed = max(len(prompt.ids) for prompt in rendered) + prompter.config.rollout.max_tokens
    config = prompter.config.updated("model", max_seq_length=max(needed, prompter.config.model.max_seq_length))
    renderer = Renderer(config, prompter.tokenizer)
    for row, prompt in zip(numbers, rendered, strict=True):
        if not renderer.fits(prompt):
            raise UserError(f"{table.place(row)}: the prompt and its completion are too long for this model.")

    with open_policies(prompter, renderer, with_base) as policies:
        for start in range(0, len(rendered), _BATCH):
            batch = rendered[start : start + _BATCH]
            log.info("Generating for rows %d to %d of %d.", start + 1, start + len(batch), len(rendered))
            answers = {name: policy.answer(batch, start) for name, policy in policies.items()}
            for at in range(len(batch)):
                line = {name: _json_safe(cells[numbers[start + at]]) for name, cells in table.columns.items()}
                for name, own in answers.items():
                    line = _with_reply(line, own[at], "base_" if name == "base" else "")
                yield line


def _read_prompts(prompts: Any, run_task: TaskConfig) -> tuple[Table, TaskConfig]:
    """Return the prompts as a table, and the run's task with them in place of its own data."""
    if isinstance(prompts, list | tuple):
        prompts = [each if isinstance(each, Mapping) else {"prompt": each} for each in prompts]
    source = anchored({"task": {"data": prompts}}, Path())["task"]
    cleared = dict.fromkeys([*_SOURCE_KEYS, *_REFERENCE_KEYS, "tests_column"])
    task = run_task.model_copy(update=cleared | source)
    table = read_table(task)
    lacks_column = run_task.image_column and table.cells(run_task.image_column) is None and not run_task.transform
    if lacks_column or run_task.image_column == BEFORE_PICTURES:
        task = task.model_copy(update={"image_column": None})
    # Where the new rows have the run's answers too, those must not be taken for context.
    for key in _REFERENCE_KEYS:
        if table.find([getattr(run_task, key) or ""]):
            task = task.model_copy(update={key: getattr(run_task, key)})
    return table, task


def _problem(rows: Rows, row: int, prompter: Prompter) -> Problem:
    """Return the row's problem. A bare question is wrapped as the run wrapped its own."""
    problem = rows.problem(row)
    has_own_context = problem.messages or rows.around_question != ("", "")
    if has_own_context:
        return problem
    leading = re.match(f"(?:{MARK.pattern})*", problem.question)  # as in training, pictures stay in front
    start = leading.end() if leading else 0
    return replace(problem, question=problem.question[:start] + prompter.wrap_question(problem.question[start:]))


def _read_rows(table: Table, task: TaskConfig, prompter: Prompter) -> Rows:
    """Read the rows as the run read its own or, if they lack its columns, as finished prompts."""
    has_options = prompter.frame.has_options
    try:
        return Rows(table, task, needs_answers=False, has_options=has_options, text_column=prompter.frame.text_column)
    except UserError as error:
        plain = task.model_copy(update=dict.fromkeys(["prompt_column", "prompt_template", "transform"]))
        try:
            rows = Rows(table, plain, needs_answers=False, has_options=has_options)
        except UserError:
            raise error from None
        if task.transform or (task.prompt_template and not prompter.around_question):
            log.warning("The prompts are taken as they stand, because the run's way to make them fails here. %s", error)
        return rows


def _json_safe(cell: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by None at any depth, and bytes by their base64."""
    if isinstance(cell, Mapping):
        return {key if isinstance(key, str | int) else str(key): _json_safe(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple):
        return [_json_safe(each) for each in cell]
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


def _with_reply(line: dict[str, Any], reply: Trajectory, prefix: str) -> dict[str, Any]:
    """Add the reply's fields. A column of the same name is kept as input_NAME or, if that is taken, input_NAME_2."""

    def free_name(name: str) -> str:
        names = chain([f"input_{name}"], (f"input_{name}_{number}" for number in count(2)))
        return next(each for each in names if each not in line)

    fields = {"completion": reply.text, "extracted": reply.score.answer, "truncated": reply.truncated}
    if reply.outcome:
        fields |= {"turns": _json_safe(reply.messages), "ending": reply.outcome.ending}
    fields = {prefix + name: value for name, value in fields.items()}
    return {free_name(name) if name in fields else name: value for name, value in line.items()} | fields
