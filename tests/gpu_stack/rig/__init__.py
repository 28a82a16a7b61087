"""Runs the real Unsloth and vLLM on a CPU that answers like a 16 GB T4.

Only compiled kernels and questions to the device are replaced. Call `install` before importing torch.
"""

import os
import sys
from pathlib import Path

QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "UNSLOTH_AUTO_INSTALL": "0",
    "UNSLOTH_DISABLE_AUTO_UPDATES": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "UNSLOTH_COMPILE_DISABLE": "1",
    "UNSLOTH_DISABLE_DOUBLE_BUFFER": "1",
    "UNSLOTH_VLLM_NO_FLASHINFER": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}


def keep_to(folder: Path) -> None:
    """No telemetry, and the libraries' generated files go to `folder`."""
    os.environ.update(QUIET, UNSLOTH_COMPILE_LOCATION=str(folder / "unsloth"), VLLM_CACHE_ROOT=str(folder / "vllm"))


def hide_cuda() -> None:
    os.environ.update(_ON_CPU)
    # These need the driver's library. vLLM can do without them, but not with broken ones.
    sys.modules.update(dict.fromkeys(["vllm._C_stable_libtorch", "vllm.cumem_allocator", "humming"]))


def install() -> None:
    hide_cuda()
    from tests.gpu_stack.rig import unsloth_kernels

    unsloth_kernels.import_gpu_code()
    from tests.gpu_stack.rig import device, vllm_kernels

    vllm_kernels.install()
    unsloth_kernels.install()
    device.install()
