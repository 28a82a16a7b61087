"""Scores the layout of a completion's tags, and says how much of that is paid."""

import re

_TAG = re.compile(r"(</?(?:think|answer)>)")
_MARKUP = re.compile(r"<[^<>\s]+>")  # our tags, and special tokens
_TRY = 0.2  # what the tags of a try earn, however it ends
# Letters and digits: of reasoning that is more than a formality, and of an answer that is more than begun.
_LEAST_REASONING, _LEAST_ANSWER = 20, 8


def format_reward(text: str, *, think: bool, is_right: bool | None) -> float:
    """Pay a right answer its `format_score`, and every wrong try the same, so that closing the tags early never pays.

    An empty or instant answer is no try. `is_right` is None where the task has no right answers.
    """
    score = format_score(text, think=think)
    if not (score and (is_right or _is_try(text, think))):
        return 0.0
    return _TRY if is_right is False else max(score, _TRY)


def format_score(text: str, *, think: bool) -> float:
    """Return 1 for `<think>…</think><answer>…</answer>`, or for the answer block alone when `think` is false.

    The blocks share 0.8, and the rest is for having nothing else. An empty block earns nothing, and one
    that is never closed or whose tags repeat earns a quarter of its share.
    """
    names = ["think", "answer"] if think else ["answer"]
    pieces = _TAG.split(text)
    tags = pieces[1::2]
    between = [piece.strip() for piece in pieces[::2]]
    credits = [_block_credit(name, tags, between) for name in names]
    in_order = "".join(tags) == "".join(f"<{name}></{name}>" for name in names)
    if in_order and all(credits) and not any(between[::2]):
        return 1.0
    return 0.8 * sum(credits) / len(names)


def _is_try(text: str, think: bool) -> bool:
    if think:
        return _letters_and_digits(text.rsplit("<answer>", 1)[0]) >= _LEAST_REASONING
    return _letters_and_digits(text) >= (1 if "</answer>" in text else _LEAST_ANSWER)


def _letters_and_digits(text: str) -> int:
    return sum(map(str.isalnum, _MARKUP.sub("", text)))


def _block_credit(name: str, tags: list[str], between: list[str]) -> float:
    opening, closing = f"<{name}>", f"</{name}>"
    if opening not in tags:
        return 0.0
    first = tags.index(opening)  # only the first counts, so adding tags cannot help
    if not between[first + 1]:
        return 0.0
    closed = tags[first + 1 : first + 2] == [closing]
    return 1.0 if closed and tags.count(opening) == tags.count(closing) == 1 else 0.25
