"""Chooses a run's folder when the user names none."""

import os
import re
from itertools import count
from pathlib import Path

from fastgrpo.config import TaskConfig, objects
from fastgrpo.config.references import is_same_data
from fastgrpo.runs.folder import RunFolder

_OUTPUTS = Path("outputs")


def default_folder(task: TaskConfig) -> RunFolder:
    """Return outputs/TASK. Where other data of the same name has that folder, return outputs/TASK-2, and so on."""
    first = _OUTPUTS / task.title
    if not task.data or objects.is_object(task.data):
        return RunFolder(first)
    taken = {}  # the data of each run that has a default folder for this title
    for path in sorted(_OUTPUTS.glob("*")):
        if re.fullmatch(rf"{re.escape(task.title)}(-\d+)?", path.name) and RunFolder(path).was_started:
            stored = RunFolder(path).load_config().task
            if stored.data and stored.title == task.title:
                taken[path] = stored.data

    own = [path for path, data in taken.items() if data == task.data]
    own += [path for path, data in taken.items() if is_same_data(data, task.data)]
    if own:
        return RunFolder(own[0])
    if first not in taken:
        return RunFolder(first)
    others = (_OUTPUTS / f"{task.title}-{number}" for number in count(2))
    return RunFolder(next(path for path in others if not os.path.lexists(path)))
