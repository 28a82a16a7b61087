"""Scores saved completions as a run would score them, without a model."""

import json
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastgrpo.config import Config, TaskConfig
from fastgrpo.config.schema import PromptConfig
from fastgrpo.core import UserError, suggest
from fastgrpo.core.records import Group, Problem, Trajectory
from fastgrpo.core.textfiles import read_text
from fastgrpo.gym import Gym, Item, Source, Verdict
from fastgrpo.gym.workers import Failure
from fastgrpo.problems import GymTask, Task, preflight
from fastgrpo.problems.table_task import TableTask
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.problems.tables.sources import read_table
from fastgrpo.problems.tables.table import Table, from_records
from fastgrpo.rewards.reading import read_answer, read_format
from fastgrpo.rollouts.prompts import cut_at_stop
from fastgrpo.rollouts.scorer import TaskScorer

log = logging.getLogger(__name__)

Line = dict[str, Any]
Lines = dict[int, Line]  # by line number

_FIELDS = {
    "task": (str, "a task name"),
    "params": (dict, "an object"),
    "seed": (int, "a whole number, 0 or more"),
    "index": (int, "a whole number, 0 or more"),
    "completion": (str, "text"),
}
_STYLES = ("think", "answer", "none")
_NO_PROBLEM = "the problem could not be generated"


def score_gym_lines(file: Path, gym: Gym) -> list[Line]:
    """Score lines that each name their own reasoning-gym problem and style."""
    lines = _read_lines(file)
    styles = {number: line.get("style", "think") for number, line in lines.items()}
    for number, line in lines.items():
        _require(file, number, line, *_FIELDS)
        if styles[number] not in _STYLES:
            raise UserError(f"{file}, line {number}: 'style' should be one of {', '.join(_STYLES)}.")
    verdicts, pairs = {}, {}
    for number, item in _generate(gym, file, lines).items():
        if isinstance(item, Failure):
            verdicts[number] = Verdict(False, error=f"{_NO_PROBLEM}: {item.reason}")
        else:
            pairs[number] = item, read_answer(lines[number]["completion"], styles[number])
    verdicts.update(zip(pairs, gym.judge(list(pairs.values())), strict=True))
    for number, line in lines.items():
        verdict = verdicts[number]
        layout = read_format(line["completion"], styles[number])
        line.update(correct=verdict.correct, format=layout, gym_score=verdict.gym_score, error=verdict.error)
    return list(lines.values())


def score_task_lines(file: Path, config: Config, gym: Gym) -> list[Line]:
    """Score lines by the config's task. Each problem is read from its line, not from `task.data`."""
    lines = _read_lines(file)
    parts = {part.title: part for part in config.task.parts}
    required = ("task", "completion") if len(parts) > 1 else ("completion",)
    by_task: dict[str, Lines] = defaultdict(dict)
    for number, line in lines.items():
        _require(file, number, line, *required)
        name = line["task"] if len(parts) > 1 else next(iter(parts))
        if name not in parts:
            raise UserError(f"{file}, line {number}: the mix has no task '{name}'. {suggest(name, parts)}")
        by_task[name][number] = line
    for name, own in by_task.items():
        if parts[name].data:
            task, problems = _table_problems(file, own, parts[name], gym, config)
        else:
            task, problems = _gym_problems(file, own, parts[name], gym)
        unscored = []
        for problem, line in zip(problems, own.values(), strict=True):
            ids = tuple(line["completion"].encode(errors="surrogatepass"))  # without a tokenizer, bytes are the tokens
            trajectory = Trajectory(ids, (True,) * len(ids), text=cut_at_stop(line["completion"], config))
            unscored.append(Group(problem, (trajectory,)))
        for line, group in zip(own.values(), TaskScorer({name: task}, config).score(unscored), strict=True):
            score = group.trajectories[0].score
            line.setdefault("reference", group.problem.answer)
            line["extracted"] = score.answer
            line.update({key: getattr(score, key) for key in ("correct", "lenient", "rewards", "reward", "error")})
    return list(lines.values())


def _table_problems(file: Path, lines: Lines, part: TaskConfig, gym: Gym, config: Config) -> tuple[Task, list[Problem]]:
    """Read each line, less its completion, as a row of the task's data."""
    records = [dict(line) for line in lines.values()]
    for record in records:
        del record["completion"]
    table = replace(from_records(str(file), records, list(lines)), folder=file.parent)
    if not table.columns:
        raise UserError(f"{file} holds completions alone. Add the columns of each one's row in the data.")
    strict = part.model_copy(update={"skip_bad_rows": False})
    prompt = PromptConfig(style=config.prompt.style)
    is_its_own_data = Path(part.data or "").resolve() == file.resolve()
    task = None if is_its_own_data else _labelled_task(part, table, gym, prompt)
    if task:
        table = replace(table, class_names=task.rows.table.class_names)
        rows = Rows(table, strict, like=task.rows, needs_prompts=False)
        return task, [task.problem(rows, row) for row in range(len(table))]
    rows = Rows(table, strict, needs_prompts=False)
    task = TableTask(part, gym, 0, rows, None, prompt)
    for doubt in preflight.reference_doubts(task):
        log.warning("%s", doubt)
    return task, [task.problem(rows, row) for row in range(len(table))]


def _labelled_task(part: TaskConfig, lines: Table, gym: Gym, prompt: PromptConfig) -> TableTask | None:
    """Return the task on its own rows, if those are labelled. A few lines do not show their classes, or the column."""
    has_answers = part.answer_column or part.tests_column or lines.find(["answer"])
    is_worth_reading = Path(part.data or "").exists() or not has_answers  # the Hub's data is not fetched otherwise
    if part.may_have_labels and is_worth_reading:
        with suppress(UserError):  # the lines may be all that there is
            task = TableTask(part, gym, 0, Rows(read_table(part), part), None, prompt)
            column = task.rows.label_column or part.answer_column or "answer"
            return task if task.labels.names and lines.cells(column) else None
    return None


def _gym_problems(file: Path, lines: Lines, part: TaskConfig, gym: Gym) -> tuple[Task, list[Problem]]:
    """Generate each line's problem of the task, from the line's seed and index."""
    named = {}
    for number, line in lines.items():
        _require(file, number, line, "params", "seed", "index")
        named[number] = line | {"task": part.name, "params": line.get("params") or part.params}
    task = GymTask(part, gym, run_seed=0)
    problems = []
    for number, item in sorted(_generate(gym, file, named).items()):
        if isinstance(item, Failure):
            raise UserError(f"{file}, line {number}: {_NO_PROBLEM}: {item.reason}.")
        problems.append(task.problem(item))
    return task, problems


def _read_lines(file: Path) -> Lines:
    lines = {}
    for number, text in enumerate(read_text(file).split("\n"), 1):  # not splitlines(): JSON may hold a raw U+2028
        if not text.strip():
            continue
        place = f"{file}, line {number}"
        try:
            lines[number] = json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(f"{place}: not valid JSON ({reason}). Write one object on each line.") from None
        if not isinstance(lines[number], dict):
            raise UserError(f"{place}: expected one object, with a problem and its completion.")
    if not lines:
        raise UserError(f"{file} has no lines to score.")
    return lines


def _require(file: Path, number: int, line: Line, *names: str) -> None:
    """Refuse a line in which one of these fields is missing or of the wrong type. Only `params` may be left out."""
    for name in names:
        kind, description = _FIELDS[name]
        if name == "params" and line.get(name) is None:
            continue
        if name not in line:
            hint = "" if name == "completion" else " For your own data, give --task with its task file."
            raise UserError(f"{file}, line {number}: '{name}' is missing.{hint}")
        if type(line[name]) is not kind or (kind is int and line[name] < 0):
            given = json.dumps(line[name])[:40]
            raise UserError(f"{file}, line {number}: '{name}' should be {description}, not {given}.")


def _generate(gym: Gym, file: Path, lines: Lines) -> dict[int, Item | Failure]:
    """Generate each line's problem. Lines that share a problem generate it once."""
    by_source = defaultdict(list)
    for number, line in lines.items():
        by_source[line["task"], json.dumps(line.get("params") or {}, default=str), line["seed"]].append(number)
    items: dict[int, Item | Failure] = {}
    for (task, params, seed), numbers in by_source.items():
        try:
            gym.check(task, json.loads(params))
        except UserError as error:
            raise UserError(f"{file}, line {numbers[0]}: {error}") from None
        indices = sorted({lines[number]["index"] for number in numbers})
        by_index = dict(zip(indices, gym.attempt(Source(task, json.loads(params), seed), indices), strict=True))
        items |= {number: by_index[lines[number]["index"]] for number in numbers}
    return items
