"""Runs the real Unsloth and vLLM on a CPU that answers like a T4, an L4, an A100 or an H100.

Only compiled kernels and questions to the device are replaced, and only once the code under test imports
the library itself. switches.py lists each switch that this takes.

    python -m tests.gpu_stack.rig l4 fastgrpo train ...      any command, and every Python that it starts
    rig.environment("l4", folder)                            the same, as variables for a subprocess
    rig.install("l4", folder)                                this process, before it imports torch
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.gpu_stack.rig import cards, imports, switches
from tests.gpu_stack.rig.cards import CARDS

__all__ = ["CARDS", "answering_as", "cards", "containment", "environment", "install", "start"]

_HERE = Path(__file__).parent


def containment(folder: Path) -> dict[str, str]:
    """Sockets stay on loopback, and the libraries' generated files go to `folder`. A real GPU gets these too."""
    places = {"UNSLOTH_COMPILE_LOCATION": str(folder / "unsloth"), "VLLM_CACHE_ROOT": str(folder / "vllm")}
    return places | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def environment(card: str, folder: Path) -> dict[str, str]:
    """The variables to add, so that a new Python starts in the rig."""
    cards.write_toolchain(toolchain := folder / "toolchain")
    first = {"PATH": [toolchain], "LIBRARY_PATH": [toolchain], "PYTHONPATH": [_HERE / "startup", _HERE.parents[2]]}
    paths = {
        name: os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(name)])))
        for name, folders in first.items()
    }
    return containment(folder) | switches.values(switches.VARIABLES) | paths | {cards.VARIABLE: card}


def install(card: str, folder: Path) -> None:
    os.environ.update(environment(card, folder))
    start()


def start() -> None:
    """In a process that has the rig's variables. It imports nothing, so that small processes stay quick."""
    sys.modules.update(dict.fromkeys(switches.HIDDEN_MODULES))
    imports.around("unsloth", _importing_unsloth)
    if os.environ["VLLM_USE_V2_MODEL_RUNNER"] == "1":
        imports.around("vllm.triton_utils.importing", _finding_triton)
    if {"serve", "--multiprocessing-fork"} & set(sys.orig_argv):
        imports.around("vllm", _importing_server)


@contextmanager
def answering_as(card: str):
    """Another card for a while, in a process that has imported Unsloth."""
    from tests.gpu_stack.rig import unsloth_kernels

    def become(name):
        os.environ[cards.VARIABLE] = name
        unsloth_kernels.answer_as_the_card()

    before = os.environ[cards.VARIABLE]
    become(card)
    try:
        yield
    finally:
        become(before)


@contextmanager
def _importing_unsloth():
    os.environ.update(switches.values(switches.WHILE_IMPORTING))
    try:
        yield
    finally:
        for name in switches.WHILE_IMPORTING:
            del os.environ[name]
    from tests.gpu_stack.rig import device, unsloth_kernels, vllm_kernels

    unsloth_kernels.rewrite_trl()
    vllm_kernels.install()
    unsloth_kernels.install()
    device.install()


@contextmanager
def _finding_triton():
    """The GPU's model runner is made of Triton kernels. The interpreter can run them, though vLLM sees no driver."""
    yield
    sys.modules["vllm.triton_utils.importing"].HAS_TRITON = True


@contextmanager
def _importing_server():
    yield
    if "unsloth" not in sys.modules:
        from tests.gpu_stack.rig import vllm_kernels

        vllm_kernels.install()
