"""The cards that the rig can answer as, and the programs that a machine with one has."""

import os
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "FASTGRPO_RIG"
# No real card has this name, so CUDA sees none while our nvidia-smi lists it.
UUID = "GPU-00000000-0000-0000-0000-000000000000"
_COUNT = 8  # in the machine. CUDA_VISIBLE_DEVICES names the first alone, unless a test asks for more


def devices(count):
    return ",".join(f"{UUID[:-1]}{number}" for number in range(count))


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    mebibytes: int
    multiprocessors: int

    @property
    def has_bfloat16(self):
        return self.capability >= (8, 0)


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 15360, 40),
    "l4": Card("NVIDIA L4", (8, 9), 23034, 58),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 81920, 108),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 81559, 132),
}


def current():
    return CARDS[os.environ[VARIABLE]]


def write_toolchain(folder: Path):
    """nvidia-smi, and what Unsloth looks for before it turns FlashInfer on. Colab has them all."""
    cases = "".join(
        f"{key}) name='{card.name}' level={card.capability[0]}.{card.capability[1]} memory={card.mebibytes};;\n"
        for key, card in CARDS.items()
    )
    numbers = " ".join(map(str, range(_COUNT)))
    programs = {
        "nvidia-smi": f"""case "${VARIABLE}" in\n{cases}esac
case "$1" in
-L) for n in {numbers}; do echo "GPU $n: $name (UUID: {UUID[:-1]}$n)"; done;;
--query-gpu=index,uuid,name,driver_version,compute_cap,memory.total,memory.free)
    for n in {numbers}; do echo "$n, {UUID[:-1]}$n, $name, 580.82.07, $level, $memory, $memory"; done;;
*) exit 2;;
esac""",
        "nvcc": "echo 'The rig compiles nothing.' >&2; exit 1",
        "ninja": "echo 'The rig compiles nothing.' >&2; exit 1",
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "libcuda.so").touch()
