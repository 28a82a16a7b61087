"""Loads the user's own files and modules."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from fastgrpo.core.seeds import derive_seed


def run_file(path: Path) -> ModuleType:
    """Run the file as a new module. Nothing is cached, so an edit counts at once, in a notebook too."""
    _allow_imports_from(path.parent)
    module = ModuleType(f"{path.stem}_{derive_seed(str(path)):x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look it up there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def import_from(folder: Path, name: str) -> ModuleType:
    """Import a module that is installed or lies in the folder."""
    _allow_imports_from(folder)
    return importlib.import_module(name)


def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's file never hides a library that is imported later
