"""Recognises a sweep's folder, so that commands which take a run can take its winner."""

import json
from pathlib import Path
from typing import Any

from fastgrpo.core import UserError

SWEEP = "sweep.json"
SWEEP_VERSION = 1


def read_sweep(folder: Path) -> dict[str, Any] | None:
    """Return the content of the folder's sweep.json, or None if no sweep wrote one."""
    try:
        content = json.loads((folder / SWEEP).read_bytes())
        names = content["trials"]
        are_inside = all(name == Path(name).name and name[0].isdigit() for name in names)
        is_whole = content["winner"] in (None, *names) and content.keys() >= {"asked", "reached", "diverged"}
        return content if content["sweep_version"] == SWEEP_VERSION and are_inside and is_whole else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def winner_of(folder: Path) -> Path | None:
    """Return the winning run, if the folder is a sweep's."""
    sweep = read_sweep(folder)
    if sweep and not sweep["winner"]:
        raise UserError(f"The sweep in {folder} has no winner yet. Finish it, or name one of its trials.")
    return folder / sweep["winner"] if sweep else None
