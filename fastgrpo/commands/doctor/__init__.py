"""Checks that this machine can train. Nothing here imports torch, which may be the thing that is broken."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fastgrpo.commands.doctor import cuda, libraries
from fastgrpo.commands.doctor.libraries import Finding
from fastgrpo.core import hardware
from fastgrpo.core.hardware import GIB, Gpu

# Estimates, in GiB: a recipe's 16-bit download, and its checkpoints.
_DOWNLOAD = {"cpu": 1, "t4": 4, "24gb": 16, "80gb": 30}
_RUN = {"cpu": 1, "t4": 2, "24gb": 6, "80gb": 14}


def run_checks() -> Iterator[Finding]:
    gpu = hardware.first_gpu()
    yield libraries.check_python()
    yield from libraries.check_versions()
    yield from cuda.check_stack(gpu, cuda.probe_torch())
    yield check_memory(gpu)
    yield from check_disks()


def check_memory(gpu: Gpu | None) -> Finding:
    if not hardware.is_installed("psutil"):
        return Finding("warning", "memory", "cannot be measured without psutil.")
    free = hardware.free_memory() / GIB
    needed = 8 if gpu else 4
    if free >= needed:
        return Finding("ok", "memory", f"{free:.1f} GiB free")
    detail = f"{free:.1f} GiB free, of an estimated {needed} needed. End the programs that hold the rest."
    return Finding("warning", "memory", detail, ("ps -eo rss,pid,comm | sort -rn | head",))


def check_disks() -> Iterator[Finding]:
    recipe = hardware.suggested_recipe()
    disks = [("runs", Path("outputs").absolute(), _RUN[recipe], "fastgrpo train --output /another/disk/run")]
    with suppress(ImportError):  # reported with the libraries
        from huggingface_hub.constants import HF_HUB_CACHE

        cache = Path(HF_HUB_CACHE).absolute()
        disks.append(("models", cache, _DOWNLOAD[recipe], "export HF_HUB_CACHE=/another/disk/models"))
    for use, folder, needed, fix in disks:
        existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            yield Finding("warning", "disk", f"cannot write {use} to {folder}.", (fix,))
            continue
        free = shutil.disk_usage(existing).free / GIB
        detail = f"{free:.1f} GiB free for {use} in {folder}"
        if free >= needed:
            yield Finding("ok", "disk", detail)
        else:
            yield Finding("warning", "disk", f"{detail}, of an estimated {needed} needed.", (fix,))
