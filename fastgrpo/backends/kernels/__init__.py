"""C++ kernels for a CPU, compiled for this processor at first use. Without g++, torch's slower operations run."""

import ctypes
import hashlib
import logging
import os
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

log = logging.getLogger(__name__)

_Argument = torch.Tensor | ctypes.Structure | int | float | None
_FOLDER = Path(__file__).parent
# torch has loaded GNU's OpenMP already, so the kernels run on its threads.
_COMPILE = ("g++", "-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")


@cache
def library() -> ctypes.CDLL | None:
    try:
        compiled = ctypes.CDLL(str(_built()))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "").partition("\n")[0] or error
        log.warning("The CPU's kernels, which need g++, could not be built. Training will be slower. %s", cause)
        return None
    compiled.keep_freed_memory()
    return compiled


def call(name: str, *arguments: _Argument) -> None:
    """Call a kernel, which checks nothing. An int goes as a long, a float as a double, and the rest as pointers."""
    getattr(library(), name)(*map(_to_c, arguments))


@cache
def panel_width() -> int:
    """Return how many columns the kernels multiply at a time."""
    compiled = library()
    assert compiled
    return compiled.panel_width()


class Operation(torch.autograd.Function):
    @classmethod
    def run(cls, *arguments: Any) -> torch.Tensor:
        """Do what `apply` does. Its bookkeeping costs as much as a small kernel, so only a gradient gets it."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(_NoContext(), *arguments)


class _NoContext:
    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        return


def _to_c(value: _Argument) -> object:
    if type(value) is int:
        return ctypes.c_long(value)
    if type(value) is float:
        return ctypes.c_double(value)
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return None if value is None else ctypes.c_void_p(value.data_ptr())  # type: ignore[union-attr]


def _built() -> Path:
    """Return the compiled library. Machines may share a home folder, so its name covers the processor too."""
    sources = sorted(_FOLDER.glob("*.cpp"))
    texts = [path.read_text() for path in (*sources, *sorted(_FOLDER.glob("*.h")))]
    digest = hashlib.sha256(repr((texts, _COMPILE, torch.cpu.get_capabilities())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastgrpo")
    path = folder / f"kernels-{digest[:16]}.so"
    if not path.exists():
        log.info("Compiling the kernels for this processor, once.")
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:  # another process may be compiling too
            draft = Path(scratch, path.name)
            subprocess.run([*_COMPILE, *sources, "-o", draft], capture_output=True, text=True, check=True)
            draft.replace(path)
    return path
