"""Finds a judge's scores in its reply, apart from its drafts and from what it quotes."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fastgrpo.rewards.endpoint import Failure

_OPENS = r"(?:<(?:think|thinking|thought|reasoning)>|\[THINK\]|<\|channel\|>analysis)"
_CLOSES = r"(?:</(?:think|thinking|thought|reasoning)>|\[/THINK\]|<\|channel\|>final<\|message\|>)"
_FENCE = r"\s*(?:```\w*\s*)?"
# Within a line, an opening tag is a remark on the responses' own. A chat template may have written the first one.
_REASONING = re.compile(rf"^\s*{_OPENS}.*?(?:{_CLOSES}|\Z)", re.DOTALL | re.MULTILINE)
_OPENED_REASONING = re.compile(rf"\A(?!{_FENCE}\{{).*?{_CLOSES}", re.DOTALL)


def read_scores(reply: dict[str, Any], count: int, material: str) -> list[float]:
    """Return the scores from 0 to 1 of responses 1 to `count`, which `material` showed, or raise `Failure`."""
    content, reason = _first_choice(reply)
    answer = _REASONING.sub("", content)
    if not re.match(rf"\s*{_OPENS}", content):
        answer = _OPENED_REASONING.sub("", answer)
    ids = [str(number) for number in range(1, count + 1)]
    found = [(text, value) for text, value in _objects(answer) if value.keys() >= set(ids)]
    if reason in ("length", "max_tokens", "content_filter", "error"):
        # What is cut off may be reasoning without tags, so only scores that are plainly the answer count.
        # They come first. Unless tagged reasoning has ended before them, nothing may follow them either.
        end = rf"{_FENCE}\Z" if answer == content else ""
        found = [(text, value) for text, value in found[:1] if re.match(_FENCE + re.escape(text) + end, answer)]
        if not found:
            remedy = ". Raise max_completion_tokens in request, or the server's limit" if reason == "length" else ""
            raise Failure(f"a reply that was cut off before its verdict (finish_reason {reason}){remedy}")
    # A response may hold scores of its own, which the judge then quotes.
    shown = _squeezed(material)
    own = [(text, value) for text, value in found if _squeezed(text) not in shown]
    verdicts = [value for _, value in own or found if not _are_remarks(map(value.get, ids))]
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        return [_score(verdicts[-1][each]) for each in ids]
    raise Failure("a reply without a score from 0 to 10 for each response")


def count_tokens(reply: dict[str, Any]) -> int:
    with suppress(AttributeError, TypeError, ValueError):
        usage = reply.get("usage") or {}
        parts = [usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0]
        return int(usage.get("total_tokens") or sum(parts))
    return 0


def _first_choice(reply: dict[str, Any]) -> tuple[str, Any]:
    """Return the text of the reply's first choice, and why it ended."""
    try:
        choice = reply["choices"][0]
        content = choice["message"].get("content") or ""
        if not isinstance(content, str):  # a list of parts, with the reasoning in parts of another type
            content = "".join(part["text"] for part in content if part["type"] == "text")
    except (LookupError, TypeError, AttributeError):
        raise Failure("a reply that is no chat completion. Check base_url") from None
    return content, choice.get("finish_reason")


def _objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each JSON object in the text, nested ones included, as it is written and as a value.

    One with a member named `scores` stands for that member, since the others hold ranks or reasons.
    """
    decoder = json.JSONDecoder(strict=False)
    done = 0
    for brace in re.finditer(r'\{\s*"', text):
        if brace.start() < done:
            continue
        with suppress(ValueError, RecursionError):
            value, end = decoder.raw_decode(text, brace.start())
            scores = value.get("scores", value.get("score"))
            if isinstance(scores, dict):
                value = scores
                done = end
            yield text[brace.start() : end], value


def _are_remarks(values: Iterable[Any]) -> bool:
    """Return whether all are words: a judge may give its reasons under the responses' numbers too."""
    return all(isinstance(value, str) and any(map(str.isalpha, value)) for value in values)


def _squeezed(text: str) -> str:
    return re.sub(r"[\s\\]", "", text)


def _score(value: Any) -> float:
    value = value["score"] if isinstance(value, dict) else value
    if isinstance(value, bool) or not 0 <= float(value) <= 10:
        raise ValueError(value)
    return float(value) / 10
