"""Reads either layout of BANKING77."""

from typing import Any


def with_answer(row: dict[str, Any]) -> dict[str, str]:
    """The intent's name is `category` in PolyAI's files, and `label_text` on the Hub."""
    return {"answer": row["category"] if "category" in row else row["label_text"]}
