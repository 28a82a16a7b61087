"""Reads a value from the ways in which it may be written. Each reader takes the whole text or raises ValueError."""

import ast
import json
import re
from fractions import Fraction
from typing import Any

_LOOKALIKES = str.maketrans("\u2212\u2018\u2019\u201c\u201d\u00a0", "-''\"\" ")
_MARKUP = [("**", "**"), ("`", "`"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]"), ("\\boxed{", "}"), ("\\text{", "}")]
_FENCE = re.compile(r"```(?:[a-z]*\n)?(.*)```", re.DOTALL)
_NUMBER = re.compile(
    r"([-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+))"
    r"(?:[eE]([-+]?\d{1,3})| ?(?:[x*·\u00d7]|\\times) ?10(?:\^|\*\*)[{(]?([-+]?\d{1,3})[})]?)?",
    re.ASCII,
)
_FRACTION = re.compile(r"(-?\d+)(?: ?/ ?(\d+))?|(-?) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", re.ASCII)


def bare(text: str) -> str:
    """Return the text without Markdown or LaTeX around it, and without a full stop."""
    text = text.translate(_LOOKALIKES).replace("\r\n", "\n").strip()
    stop_allowed = True
    for _ in range(8):  # deeper nesting is no accident
        fence = _FENCE.fullmatch(text)
        pair = next((pair for pair in _MARKUP if text.startswith(pair[0]) and text.endswith(pair[1])), None)
        if fence:
            text = fence[1]
        elif pair:
            text = text[len(pair[0]) : -len(pair[1])]
        elif stop_allowed and text.endswith("."):
            text = text[:-1]
            stop_allowed = False
        else:
            break
        text = text.strip()
    return text


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def whole(pattern: str | re.Pattern[str], text: str) -> re.Match[str]:
    """Match the whole text, or raise ValueError."""
    match = re.fullmatch(pattern, text)
    if match:
        return match
    raise ValueError("the text does not have the answer's form")


def number(text: str) -> Fraction:
    """Read a decimal number. `14/2` is not one: it could be the question itself."""
    digits, exponent, power_of_ten = whole(_NUMBER, unquoted(text.strip())).groups()
    return Fraction(digits.replace(",", "")) * Fraction(10) ** int(exponent or power_of_ten or 0)


def fraction(text: str) -> tuple[int, int]:
    """Read a numerator and a denominator as written, without reducing them."""
    numerator, denominator, sign, top, bottom = whole(_FRACTION, text).groups()
    return (int(sign + top), int(bottom)) if top else (int(numerator), int(denominator or 1))


def items(text: str, separator: str = ",") -> list[str]:
    """Read a flat list, with or without brackets and quotes, divided by white space or by the separator."""
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        text = text[1:-1].strip()
        if not text:
            return []
    groups = [group.split() for group in re.split(separator, text)]
    if not all(groups):
        raise ValueError("the list has a gap")
    return [unquoted(item) for group in groups for item in group]


def grid(text: str) -> list[list[str]]:
    """Read a row on each line, or a list of lists."""
    text = re.sub(r"(?<=\d)\.0+(?![\d.eE])", "", text)
    if re.match(r"\[\s*\[", text) and text.endswith("]"):
        text = re.sub(r"\]\s*,?\s*\[", "]\n[", " ".join(text[1:-1].split()))
    return [items(line.strip()) for line in text.split("\n") if line.strip()]


def literal(text: str) -> Any:
    """Read JSON, or the same data as Python prints it."""
    try:
        try:
            return json.loads(text, object_pairs_hook=_one_value_per_key)
        except json.JSONDecodeError:
            tree = ast.parse(text, mode="eval")
            for node in ast.walk(tree):
                if isinstance(node, ast.Dict) and len(ast.literal_eval(node)) < len(node.keys):
                    raise ValueError("a key has two values") from None
            return json.loads(json.dumps(ast.literal_eval(tree)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("the text is not plain data") from error


def _one_value_per_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a key has two values")
    return mapping


def list_of(kind: type, value: Any) -> list[Any]:
    if type(value) is not list or any(type(each) is not kind for each in value):
        raise ValueError(f"not a list of {kind.__name__}")
    return value
