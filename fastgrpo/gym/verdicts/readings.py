"""Rewrites an answer from the ways in which models dress it up: quotes, LaTeX, superscripts, lists and tables."""

import contextlib
import re
from collections.abc import Iterator

from fastgrpo.gym.verdicts.spelling import bare, list_of, literal, unquoted

_SYMBOLS = {"times": "\u00d7", "cdot": "·", "div": "÷", "pm": "±", "approx": "≈", "bot": "⊥", "lt": "<", "gt": ">"}
_SYMBOLS |= dict.fromkeys(("to", "rightarrow", "Rightarrow", "longrightarrow", "implies"), "→")
_SYMBOLS |= dict.fromkeys(("leftrightarrow", "Leftrightarrow", "iff"), "↔")
_SYMBOLS |= {"land": "\u2227", "wedge": "\u2227", "lor": "\u2228", "vee": "\u2228", "neg": "¬", "lnot": "¬"}
_SYMBOLS |= dict.fromkeys(("left", "right", "big", "Big", "bigl", "bigr", "Bigl", "Bigr", "displaystyle", "hline"), "")
_SYMBOLS |= {"quad": " ", "qquad": " "}
_LOOKALIKES = str.maketrans("\u2032\u2013\u2011⇒⇔⋅", "'--→↔·")
_SUPERSCRIPTS, _SUBSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "₀₁₂₃₄₅₆₇₈₉"
_ON_THE_LINE = str.maketrans(_SUPERSCRIPTS + _SUBSCRIPTS, "0123456789-+0123456789")
_FONT = r"\\(?:text|textbf|textit|texttt|mathrm|mathbf|mathit|mathtt|operatorname|boxed)"
_REWRITES = [
    (r"\\(?:begin|end)\{\w+\*?\}(?:\{[lcr| ]+\})?", ""),
    (r"\\\\", "\n"),
    (r"\{,\}(?:\\!)?|,\\!", ","),
    (r"(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ""),
    (r"\\[,;:! ]", " "),
    (rf"{_FONT}\{{([^{{}}]*)\}}", r"\1"),
    (rf"(?s)^{_FONT}\{{(.*)\}}$", r"\1"),
    (r"(?<!\\)\$|\\[][()]|`", ""),
    (r"\\([$%#_{}])", r"\1"),
    (r"(?<![\w)}*])\*\*(\w[^*\n]{0,200})\*\*(?![\w(])", r"\1"),  # bold, and not two powers
]
_BULLET = re.compile(r"(?:[-*•]|\d{1,4}[.)]|(?i:step) \d{1,4}[.:]) +")
_RULE = re.compile(r"[-|+:= ]*--[-|+:= ]*")


def readings(answer: str) -> Iterator[str]:
    """Yield the answer without its outer markup, and then ever plainer. Each reading states the same value."""
    text = bare(answer)
    yield text
    for rewrite in (_without_bullets, unquoted, _without_latex, unquoted, _without_table, _without_bullets, _as_lines):
        plainer = bare(rewrite(text))
        if plainer != text:
            text = plainer
            yield text


def _without_latex(text: str) -> str:
    if "\\begin" in text:
        text = " ".join(text.replace("&", " ").split())  # only \\ ends a row
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"\\([A-Za-z]+)", lambda found: _SYMBOLS.get(found[1], found[0]), text)
    text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}", text)
    text = re.sub(f"[{_SUBSCRIPTS}]+", r"_{\g<0>}", text)
    return text.translate(_ON_THE_LINE | _LOOKALIKES).strip().removeprefix("≈")


def _without_table(text: str) -> str:
    """Return the cells of a Markdown table or a ruled grid, a row on each line."""
    if "|" not in text or "\n" not in text:
        return text
    return "\n".join(line.replace("|", " ") for line in text.split("\n") if not _RULE.fullmatch(line))


def _without_bullets(text: str) -> str:
    """Return the entries of a list, one on each line. One line is no list: its dash may be a minus."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) < 2:
        return text
    if all(map(_BULLET.match, lines)):
        lines = [_BULLET.sub("", line, count=1) for line in lines]
    return "\n".join(unquoted(line.removesuffix(",")) for line in lines)


def _as_lines(text: str) -> str:
    """Return the strings of a JSON or Python list, one on each line."""
    with contextlib.suppress(ValueError):
        return "\n".join(list_of(str, literal(text)))
    return text
