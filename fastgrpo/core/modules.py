"""Loads the user's own files and modules."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from fastgrpo.core.seeds import derive_seed


def load_module(place: str) -> ModuleType:
    """Run `file.py` as a new module, or import one that is installed or lies in the working directory.

    A file is never cached, so an edit counts at once, in a notebook too.
    """
    path = Path(place)
    is_file = place.endswith(".py")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's file never hides a library that is imported later
    if not is_file:
        return importlib.import_module(place)
    module = ModuleType(f"{path.stem}_{derive_seed(str(path)):x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look it up there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
