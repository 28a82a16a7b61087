"""Reads `--set KEY=A,B` and `--seeds`. Each value stays text, as `fastgrpo train --set` would take it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args, get_origin

from fastgrpo.config import Config, yaml_files
from fastgrpo.config.validation import fields_at
from fastgrpo.core import UserError

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*'"""
_SAME_MODEL = "all trials share one loaded model"
_SAME_LENGTH = "trials are compared at the same steps"
_NOT_LEARNT = "it does not change what a trial learns"
# By key, or by section.
_WHY_FIXED = {
    "model": _SAME_MODEL,
    "task": "all trials must meet the same validation problems and rewards",
    "eval": "all trials must be scored alike",
    "train.format_when_wrong": "all trials must be scored alike",
    **dict.fromkeys(("train.steps", "train.epochs", "train.minutes"), _SAME_LENGTH),
    **dict.fromkeys(("tracking", "hub", "train.shard", "rollout.servers"), _NOT_LEARNT),
}


@dataclass(frozen=True)
class Grid:
    fixed: dict[str, str]  # by dotted key
    swept: dict[str, list[str]]
    seeds: list[str]  # none, if the config's own is to be used

    def combinations(self) -> list[dict[str, str]]:
        return [dict(zip(self.swept, values, strict=True)) for values in product(*self.swept.values())]


def parse_grid(assignments: Sequence[str], seeds: Sequence[str] = ()) -> Grid:
    values: dict[str, list[str]] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(f"--set takes KEY=VALUE or KEY=A,B, such as lora.rank=8,16, not '{assignment}'.")
        if key in values:
            raise UserError(f"--set {key} is given twice. Give all its values at once, as {key}=A,B.")
        values[key] = _split(key, text)
    if seeds and "train.seed" in values:
        raise UserError("Give --seeds or --set train.seed, not both.")
    own_seeds = values.pop("train.seed", None) or " ".join(seeds).replace(",", " ").split()

    swept = {key: several for key, several in values.items() if len(several) > 1}
    for key in swept:
        reason = _why_fixed(key)
        if reason:
            raise UserError(f"{key} cannot be swept, because {reason}. Run a sweep for each of its values.")
    if not swept:
        raise UserError("There is nothing to choose between. Give a list, as in --set train.learning_rate=1e-4,3e-4.")
    return Grid({key: one[0] for key, one in values.items() if key not in swept}, swept, own_seeds)


def _why_fixed(key: str) -> str | None:
    section, dot, _ = key.partition(".")
    if not dot:
        return "it is a whole section"
    return _WHY_FIXED.get(key) or _WHY_FIXED.get(section)


def _split(key: str, text: str) -> list[str]:
    """Return the key's values. The schema tells whether a comma could also be part of one."""
    if "," not in text:
        return [text]
    *section, name = key.split(".")
    field = fields_at(Config, section).get(name)
    annotation = field.annotation if field else None
    pieces = _between_commas(text)

    if annotation in (str, str | None):
        if not all(re.fullmatch(f"{_QUOTED}|null", piece) for piece in pieces):
            raise _ambiguous(key, "text", """'{key}="a, b"'""", """'{key}="a","b"'""")
        return [piece if piece == "null" else yaml_files.parse(piece, f"--set {key}") for piece in pieces]
    if _takes_several(annotation) and not all(re.fullmatch(rf"(?s)[\[{{].*|{_QUOTED}|null", each) for each in pieces):
        raise _ambiguous(key, "list", "'{key}=[a,b]'", "'{key}=[a],[b]'")
    if not all(pieces):
        raise UserError(f"--set {key} has an empty value among its commas.")
    if any(re.fullmatch(r"0\d+", piece) for piece in pieces):
        raise UserError(f"--set {key}={text}: a comma parts two values. Write each number without one.")
    return pieces


def _ambiguous(key: str, kind: str, one: str, several: str) -> UserError:
    reason = _why_fixed(key)
    sweeping = f"It cannot be swept, because {reason}" if reason else f"For several, write {several.format(key=key)}"
    return UserError(
        f"{key} takes a {kind}, so its commas are ambiguous. For one value, write {one.format(key=key)}. {sweeping}."
    )


def _takes_several(annotation: Any) -> bool:
    return get_origin(annotation) in (list, tuple, dict) or any(map(_takes_several, get_args(annotation)))


def _between_commas(text: str) -> list[str]:
    """Split at the commas that stand outside quotes and brackets."""
    pieces = [""]
    depth = 0
    for token in re.findall(rf"(?s){_QUOTED}|.", text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]
