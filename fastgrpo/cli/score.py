"""`fastgrpo score`: judge saved completions."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fastgrpo.errors import UserError
from fastgrpo.gym import Gym, Item, Source, Verdict
from fastgrpo.rewards.reading import read_answer, read_format
from fastgrpo.textfiles import read_text

Row = dict[str, Any]

_FIELDS = {
    "task": (str, "a task name"),
    "params": (dict, "an object"),
    "seed": (int, "a whole number, 0 or more"),
    "index": (int, "a whole number, 0 or more"),
    "completion": (str, "text"),
}
_STYLES = ("think", "answer", "none")


def score(
    file: Annotated[Path, typer.Argument(help="JSON lines of {task, params?, seed, index, completion}.")],
) -> None:
    """Judge saved completions: print each line with correct, format, gym_score and error added."""
    rows = _read_rows(file)
    with Gym() as gym:
        items = _generate(gym, rows)
        answers = {place: read_answer(row["completion"], row.get("style", "think")) for place, row in rows.items()}
        pairs = {place: (item, answers[place]) for place, item in items.items() if item}
        verdicts = dict(zip(pairs, gym.judge([*pairs.values()]), strict=True))
    for place, row in rows.items():
        verdict = verdicts.get(place, Verdict(False, error="the problem could not be generated"))
        layout = read_format(row["completion"], row.get("style", "think"))
        added = {"correct": verdict.correct, "format": layout, "gym_score": verdict.gym_score}
        print(json.dumps(row | added | {"error": verdict.error}))


def _read_rows(file: Path) -> dict[str, Row]:
    """The rows, each under the place that a message about it would name."""
    # Not splitlines(): a JSON string may hold a raw U+2028.
    lines = read_text(file).split("\n")
    places = {f"{file}, line {number}": line for number, line in enumerate(lines, 1) if line.strip()}
    if not places:
        raise UserError(f"{file} has no lines to score.")
    return {place: _parse_row(line, place) for place, line in places.items()}


def _parse_row(line: str, place: str) -> Row:
    try:
        row = json.loads(line.lstrip("\ufeff"))  # files joined end to end keep their byte order marks
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{place}: not valid JSON ({reason}). Write one object on each line.") from None
    if not isinstance(row, dict):
        raise UserError(f"{place}: expected one object with task, seed, index and completion.")
    for name, (kind, description) in _FIELDS.items():
        if name == "params" and row.get(name) is None:
            continue
        if name not in row:
            raise UserError(f"{place}: '{name}' is missing.")
        if type(row[name]) is not kind or (kind is int and row[name] < 0):
            raise UserError(f"{place}: '{name}' should be {description}, not {json.dumps(row[name])[:40]}.")
    if row.get("style", "think") not in _STYLES:
        raise UserError(f"{place}: 'style' should be one of {', '.join(_STYLES)}.")
    return row


def _generate(gym: Gym, rows: dict[str, Row]) -> dict[str, Item | None]:
    """Each row's problem. Rows that share a problem generate it once."""
    groups = defaultdict(list)
    for place, row in rows.items():
        groups[row["task"], json.dumps(row.get("params") or {}), row["seed"]].append(place)
    for (task, params), place in {key[:2]: places[0] for key, places in reversed(groups.items())}.items():
        try:
            gym.check(task, json.loads(params))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
    items: dict[str, Item | None] = {}
    for (task, params, seed), places in groups.items():
        indices = sorted({rows[place]["index"] for place in places})
        by_index = dict(zip(indices, gym.generate(Source(task, json.loads(params), seed), indices), strict=True))
        items |= {place: by_index[rows[place]["index"]] for place in places}
    return items
