"""What this machine has, found without importing torch."""

import os
import subprocess
from functools import cache
from importlib.util import find_spec


@cache
def has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.stdout.startswith("GPU ")


def is_installed(package: str) -> bool:
    return find_spec(package) is not None
