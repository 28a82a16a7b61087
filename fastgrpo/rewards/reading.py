"""How each prompt style reads a completion."""

from fastgrpo.rewards.extraction import extract_answer
from fastgrpo.rewards.format import format_score


def read_answer(text: str, style: str) -> str | None:
    """Without tags, the whole text is the answer."""
    return (text.strip() or None) if style == "none" else extract_answer(text)


def read_format(text: str, style: str) -> float:
    return float(bool(text.strip())) if style == "none" else format_score(text, think=style == "think")
