"""Pairs recorded tool calls with their results."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from fastgrpo.core.records import REASONING_KEYS, Message

_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)


def with_matched_results(messages: Sequence[Message]) -> list[Message]:
    """Return the messages, with each turn's results in the order of its calls and under their names."""
    return list(chain.from_iterable(_matched_steps(messages)))


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Return the messages, with a turn for each call that has a result of its own."""
    split: list[Message] = []
    for message, *results in _matched_steps(messages):
        calls = message.get("tool_calls") or []
        if len(calls) < 2 or len(calls) != len(results):
            split += [message, *results]
            continue
        silent = {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": ""}
        for number, (call, result) in enumerate(zip(calls, results, strict=True)):
            turn = silent if number else message  # only the first keeps the text and the reasoning
            split += [turn | {"tool_calls": [call]}, result]
    return split


def _matched_steps(messages: Sequence[Message]) -> list[list[Message]]:
    """Split the messages into steps: a message, and the tools' results that follow it."""
    steps: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and steps:
            steps[-1].append(message)
        else:
            steps.append([message])
    return [[message, *_matched(message.get("tool_calls") or [], results)] for message, *results in steps]


def _matched(calls: Sequence[Message], results: list[Message]) -> list[Message]:
    separate: list[Message] = []
    for result in results:
        separate += [result | {"content": text} for text in _texts(result["content"], len(calls), len(results))]
    names = [call["function"]["name"] for call in calls]
    for key, expected in (("tool_call_id", [call.get("id") for call in calls]), ("name", names)):
        by_key = {result.get(key): result for result in separate}
        is_one_each = len(by_key) == len(separate) == len(expected)
        if is_one_each and by_key.keys() == set(expected):
            separate = [by_key[each] for each in expected]
            break
    names += [""] * len(separate)  # there may be more results than calls
    return [result | {"name": result.get("name") or name} for result, name in zip(separate, names, strict=False)]


def _texts(content: str, calls: int, results: int) -> list[str]:
    """Split a message into results. Hermes' data has each between tags, and ShareGPT's has a list of all."""
    tagged = _TAGGED_RESULT.findall(content)
    if tagged and not _TAGGED_RESULT.sub("", content).strip():
        return [text.strip() for text in tagged]
    with suppress(ValueError):
        items = json.loads(content) if results == 1 and calls > 1 else None
        if isinstance(items, list) and len(items) == calls:
            return [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in items]
    return [content]
