"""What this machine has, found without importing torch.

The notebooks' installer imports this before any dependency is there.
"""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

GIB = 2**30
TORCH_INDEX = "https://download.pytorch.org/whl/"
DEFAULT_BUILD = "cu130"  # the torch on PyPI, and the only one that our vLLM runs on

# torch's CUDA builds, best first: the oldest driver, and the lowest and highest compute capability.
TORCH_BUILDS = {DEFAULT_BUILD: (580, (7, 5), (12, 9)), "cu126": (525, (5, 0), (9, 0)), "cu129": (525, (7, 5), (12, 9))}
# Cards report a little less than the size on their box.
RECIPES = {"80gb": 70 * GIB, "24gb": 21 * GIB, "t4": 0}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: tuple[int, int] | None
    memory: int | None  # in bytes; nvidia-smi gives none for memory that is shared with the CPU
    free_memory: int | None
    device: str = field(default="0", compare=False)  # its name in CUDA_VISIBLE_DEVICES

    @property
    def driver_branch(self) -> int:
        return int(self.driver.partition(".")[0])

    @property
    def torch_build(self) -> str | None:
        """The best build of torch that runs on this card and driver, if any does."""
        for build, (driver, lowest, highest) in TORCH_BUILDS.items():
            if self.driver_branch >= driver and lowest <= (self.capability or lowest) <= highest:
                return build
        return None


@cache
def has_nvidia_gpu() -> bool:
    return not gpus_are_hidden() and nvidia_smi("-L").startswith("GPU ")


@cache
def has_bfloat16_units() -> bool:
    """Return whether the processor has AMX or AVX-512 bf16, without which bfloat16 is far slower than float32."""
    return has_amx() or "avx512_bf16" in _processor_flags()


def has_amx() -> bool:
    return "amx_bf16" in _processor_flags()


@cache
def _processor_flags() -> set[str]:
    with suppress(OSError):  # only Linux has the file
        return set(Path("/proc/cpuinfo").read_text().split())
    return set()


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def nvidia_smi(*arguments: str) -> str:
    """Return what nvidia-smi prints, a complaint included, or nothing where there is no such program."""
    command = ["nvidia-smi", *arguments]
    try:
        answer = subprocess.run(command, capture_output=True, errors="replace", timeout=30, check=False)
    except subprocess.TimeoutExpired:
        return "nvidia-smi did not answer."
    except OSError:
        return ""
    return answer.stdout or answer.stderr


def first_gpu() -> Gpu | None:
    """Return the card that a single process trains on."""
    return next(iter(visible_gpus()), None)


def visible_gpus() -> list[Gpu]:
    """Return the cards in CUDA's order. Like CUDA, it stops at the first name in CUDA_VISIBLE_DEVICES that is none."""
    if not has_nvidia_gpu():
        return []
    fields = "index,uuid,name,driver_version,compute_cap,memory.total,memory.free"
    listing = nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits")
    rows = re.findall(r"(?m)^(\d+), (\S+), (.+), (\d[\d.]*), (.+), (.+), (.+)$", listing)
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(row[0] for row in rows))
    cards = []
    for device in map(str.strip, devices.split(",")):
        own = [row for row in rows if device == row[0] or row[1].startswith(device) or device.startswith("MIG-")]
        if not (device and own):
            break
        _, _, name, driver, capability, total, free = own[0]
        digits = re.fullmatch(r"(\d+)\.(\d+)", capability)
        pair = (int(digits[1]), int(digits[2])) if digits else None
        cards.append(Gpu(name, driver, pair, _bytes(total), _bytes(free), device))
    return cards


def suggested_recipe() -> str:
    """Return the name of the largest recipe in configs/ that is meant for this machine."""
    gpu = first_gpu()
    if gpu is None or gpu.torch_build is None:
        return "cpu"
    return next(name for name, least in RECIPES.items() if (gpu.memory or 0) >= least)


def free_memory() -> int:
    import psutil

    return _within_container(psutil.virtual_memory().available)


def total_memory() -> int:
    import psutil

    return _within_container(psutil.virtual_memory().total)


def _within_container(size: int) -> int:
    """Cap some bytes of main memory at the container's limit, since psutil sees the host's."""
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            size = min(size, int(Path(file).read_text()))
    return size


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) * 2**20 if mebibytes.isdecimal() else None
