"""The reward for the rewrite itself. The XML around it is rewarded by fastgrpo.rewards.xml."""

import re
from typing import Any

NEW_WORDS = 3  # it takes a few to settle an ambiguity
LONGEST = 25  # words; beyond that it is no search query


def rewrite(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    return [score(_text(query), _text(reply)) for query, reply in zip(prompts, completions, strict=True)]


def score(query: str, reply: str) -> float:
    """1 for a short rewrite that keeps the query's words and adds some. A copy or another subject earns 0."""
    found = re.search(r"<rewrite>([^<]*)", reply)
    asked, words = set(_words(query)), _words(found[1]) if found else []
    if not (asked and words):
        return 0.0
    kept = len(asked.intersection(words)) / len(asked)
    added = min(len(set(words) - asked) / NEW_WORDS, 1)
    return kept * added * min(max(LONGEST, 2 * len(asked)) / len(words), 1)


def _text(turn: Any) -> str:
    return turn if isinstance(turn, str) else turn[-1]["content"]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
