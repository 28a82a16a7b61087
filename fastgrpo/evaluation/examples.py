"""Chooses the answers, before and after training, that a report or a notebook shows."""

import json
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, islice, zip_longest
from typing import Any

from fastgrpo.core.pictures import MARK
from fastgrpo.core.public import public_rollouts
from fastgrpo.core.records import Message
from fastgrpo.evaluation.lines import ProblemLine, RolloutLine, read_lines, read_lines_backwards
from fastgrpo.runs import RunFolder

_EXAMPLES_SHOWN = 8
_ROLLOUTS_READ = 64  # at each end of a file that may be large

Row = tuple[dict[str, Any], ...]  # the answers that stand side by side


@dataclass(frozen=True)
class Examples:
    caption: str
    counts: dict[str, int]  # how many of all the problems changed in each way
    rows: list[Row]


def choose_examples(run: RunFolder) -> Examples:
    """Return answers before and after training: from the evaluation, or without one from the rollouts."""
    return _from_evaluation(run) if run.evaluation.is_file() else _from_rollouts(run)


def _from_evaluation(run: RunFolder) -> Examples:
    """Take the first few problems of each kind of change, so that losses show beside gains."""
    answers: dict[str, list[dict[str, Any]]] = defaultdict(list)
    records = read_lines(run.eval_problems, ProblemLine)
    first_samples = (record | record["samples"][0] | {"samples": None} for record in records)
    for record in public_rollouts(first_samples):
        answers[record["policy"]].append(_answer(record["policy"], record["question"], record))
    rows: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))  # by kind, then by task
    for row in zip(*answers.values(), strict=False):
        rows[_kind_of_change(row)][row[0]["task"]].append(row)
    by_kind = {kind: _interleave(rows[kind].values()) for kind in sorted(rows)}
    counts = {kind: len(by_kind[kind]) for kind in by_kind}
    caption = "Evaluation problems: the first few of each kind, by their first sample."
    return Examples(caption, counts, _interleave(by_kind.values())[:_EXAMPLES_SHOWN])


def _kind_of_change(row: Row) -> str:
    before, after = row[0], row[-1]
    if before["correct"] is None or after["correct"] is None:
        gain = (after["reward"] or 0.0) - (before["reward"] or 0.0)
        if gain > 0:
            return "reward up"
        return "reward down" if gain < 0 else "same reward"
    verdict = "right" if after["is_right"] else "wrong"
    if len(row) == 1:
        return verdict
    return f"still {verdict}" if before["is_right"] == after["is_right"] else f"now {verdict}"


def _interleave(lists: Iterable[list[Row]]) -> list[Row]:
    return [row for row in chain.from_iterable(zip_longest(*lists)) if row]


def _from_rollouts(run: RunFolder) -> Examples:
    columns = []
    for read in (read_lines, read_lines_backwards):
        unhinted = (record for record in read(run.rollouts, RolloutLine) if "hint" not in record)
        records = list(islice(unhinted, _ROLLOUTS_READ))
        groups = {(each["step"], each["group"]): each for each in public_rollouts(records)}  # one for each group
        shared = {"thumbnails": ChainMap(*(each.get("thumbnails", {}) for each in records))}  # one line has a group's
        columns.append([_answer(f"step {each['step']}", each["prompt"], each | shared) for each in groups.values()])
    caption = "No evaluation is saved, so these are the first and the latest training rollouts."
    return Examples(caption, {}, list(zip(*columns, strict=False))[: _EXAMPLES_SHOWN // 2])


def _answer(heading: str, question: str, record: dict[str, Any]) -> dict[str, Any]:
    """Return a sample's record, with what the template needs besides."""
    text = record["completion"]
    if record.get("continued") and "messages" not in record:
        text += f" [the token limit] {record['continued'].removeprefix(text)}"
    is_right = record["correct"] if record.get("lenient") is None else record["lenient"]
    turns = turns_of(record.get("messages", []), question)
    thumbnails = record.get("thumbnails", {})
    pictures = [thumbnails[found[0]] for found in MARK.finditer(question) if found[0] in thumbnails]
    record = record | {"pictures": pictures, "words": MARK.sub("", question) if pictures else question}
    return record | {"heading": heading, "question": question, "text": text, "turns": turns, "is_right": is_right}


def turns_of(messages: Sequence[Message], question: str) -> list[tuple[str, str]]:
    """Return each message's role and text, with its reasoning and calls, from after the question."""
    turns = []
    for message in dropwhile(lambda each: each["role"] != "assistant" and each["content"] in question, messages):
        functions = (call["function"] for call in message.get("tool_calls") or ())
        calls = [f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
        parts = [message.get("reasoning_content") or message.get("thinking"), message["content"], *calls]
        turns.append((message["role"], "\n".join(part for part in parts if part)))
    return turns
