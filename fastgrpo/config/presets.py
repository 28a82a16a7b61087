"""Finds the YAML files in configs/, tasks/ and eval/ by name, wherever the package is installed."""

from pathlib import Path
from typing import Literal

from fastgrpo.core import UserError, suggest

Kind = Literal["configs", "tasks", "eval"]

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent


def folder(kind: Kind) -> Path:
    return _ROOT / kind


def shipped(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder(kind).glob("*.yaml"))}


def is_name(kind: Kind, reference: str | Path) -> bool:
    return isinstance(reference, str) and reference in shipped(kind)


def looks_like_path(reference: str) -> bool:
    return reference.lower().endswith((".yaml", ".yml")) or Path(reference).name != reference


def find(kind: Kind, reference: str | Path) -> Path:
    """Return the preset of that name, or the file at that path."""
    if is_name(kind, reference):
        return shipped(kind)[str(reference)]
    path = Path(reference).expanduser()
    if path.is_file():
        return path
    if isinstance(reference, Path) or looks_like_path(reference):
        raise UserError(f"There is no file {reference}.")
    raise UserError(f"'{reference}' is neither a file nor a preset in {kind}/. {suggest(reference, shipped(kind))}")
