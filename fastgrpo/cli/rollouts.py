"""What `fastgrpo rollouts` prints: some of a run's groups, chosen from rollouts.jsonl."""

import heapq
import math
import re
import textwrap
from collections import Counter
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from fastgrpo.core import UserError, suggest
from fastgrpo.evaluation.examples import turns_of
from fastgrpo.evaluation.lines import RolloutLine, read_lines
from fastgrpo.evaluation.report import find_runs

Lines = list[dict[str, Any]]  # the lines of one group
Order = Literal["latest", "best", "worst"]


def choose_groups(
    folder: Path, order: Order, *, no_signal: bool, steps: str | None, task: str | None, count: int
) -> list[Lines]:
    """Return the first `count` groups in that order, and the latest among equals. Best and worst go by mean reward."""
    first, last = _step_range(steps)
    runs = [run for run in find_runs(folder.expanduser()) if run.rollouts.is_file()]
    if not runs:
        raise UserError(f"{folder} has no rollouts.jsonl.")
    newest = max((run.rollouts for run in runs), key=lambda file: file.stat().st_mtime)
    tasks: set[str] = set()

    def is_wanted(lines: Lines) -> bool:
        tasks.add(lines[0]["task"])
        rewards = _rewards(lines)
        if no_signal and len(set(rewards)) > 1:
            return False
        if order != "latest" and not rewards:
            return False
        return first <= lines[0]["step"] <= last and task in (None, lines[0]["task"])

    def rank(lines: Lines) -> tuple[float, int]:
        reward = 0 if order == "latest" else fmean(_rewards(lines))
        return -reward if order == "worst" else reward, lines[0]["step"]

    grouped = groupby(read_lines(newest, RolloutLine), lambda line: (line["step"], line["group"]))
    groups = (list(lines) for _, lines in grouped)
    chosen = heapq.nlargest(count, filter(is_wanted, groups), rank)
    if task is not None and task not in tasks:
        raise UserError(f"The run has no task '{task}'. {suggest(task, tasks) if tasks else ''}")
    return chosen


def describe_group(lines: Lines) -> str:
    """Return a group as text, from its best completion down. Equal ones are shown once, with their number."""
    first = lines[0]
    rewards = _rewards(lines)
    facts = [f"step {first['step']}", f"group {first['group']}", first["task"]]
    facts.append(f"mean reward {fmean(rewards):.2f}" if rewards else "no reward")
    if len(set(rewards)) < 2:
        facts.append("no signal")
    parts = [f"=== {', '.join(facts)}", _indented(first["prompt"])]
    parts += [f"{key}:\n{_indented(first[key])}" for key in ("answer", "hint") if first.get(key) is not None]
    ranked = sorted(lines, key=lambda line: math.inf if line["reward"] is None else -line["reward"])
    for (heading, text), copies in Counter((_heading(line), _text(line)) for line in ranked).items():
        parts.append(f"--- {heading}, {copies} times" if copies > 1 else f"--- {heading}")
        parts.append(_indented(text))
    return "\n".join(parts)


def _rewards(lines: Lines) -> list[float]:
    return [line["reward"] for line in lines if line["reward"] is not None]


def _heading(line: dict[str, Any]) -> str:
    facts = ["no reward" if line["reward"] is None else f"reward {line['reward']:.2f}"]
    if line["correct"] is not None:
        facts.append("right" if line["correct"] else "wrong")
    if line.get("ending") not in (None, "finished", "cut_off"):
        facts.append(f"ended by {line['ending']}")
    if line["truncated"]:
        facts.append("cut off")
    return ", ".join(facts)


def _text(line: dict[str, Any]) -> str:
    turns = turns_of(line.get("messages", []), line["prompt"])
    return "\n".join(f"{role}: {text}" for role, text in turns) or line["completion"]


def _indented(text: str) -> str:
    """Indent the text, so that nothing in it can pass for one of our headings."""
    return textwrap.indent(text.strip() or "(empty)", "    ")


def _step_range(steps: str | None) -> tuple[float, float]:
    if steps is None:
        return 0, math.inf
    found = re.fullmatch(r"([0-9]*)\s*(?:([-:])\s*([0-9]*))?", steps.strip())
    if not found or not any(found.groups()):
        raise UserError(f"--step takes a step or a range, such as 40, 10-20 or 50-, not '{steps}'.")
    start, dash, end = found.groups()
    if not dash:
        return int(start), int(start)
    return int(start or 0), int(end) if end else math.inf
