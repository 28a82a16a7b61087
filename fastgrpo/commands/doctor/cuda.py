"""Checks that the card, its driver, torch's build and the backend fit each other."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

from fastgrpo.commands.doctor.libraries import Finding, bounded, installed_version, pip, requirements
from fastgrpo.core import hardware
from fastgrpo.core.hardware import DEFAULT_BUILD, GIB, TORCH_BUILDS, Gpu

_DRIVER, _CAPABILITY, _ = TORCH_BUILDS[DEFAULT_BUILD]
_NEW_DRIVER = f"sudo apt install nvidia-driver-{_DRIVER} && sudo reboot  # on Ubuntu"
_USE_THE_CPU = 'export CUDA_VISIBLE_DEVICES=""'
_SECONDS = 300
_MARK = "fastgrpo-probe "
# Each stage reports as it ends, so a crash keeps what came before it.
_PROGRAM = f"""
import importlib.util, json

def report(**facts):
    print("\\n" + {_MARK!r} + json.dumps(facts), flush=True)

import torch
report(version=torch.__version__, cuda=torch.version.cuda)
for name in ("torchvision", "torchaudio"):
    try:
        if importlib.util.find_spec(name):
            __import__(name)
    except Exception:
        report(broken_companion=name)
if torch.version.cuda:
    report(uses_gpu=torch.ones(2, device="cuda").sum().item() == 2)
    if importlib.util.find_spec("triton"):
        report(triton_fails=True)
        import triton.runtime
        triton.runtime.driver.active  # compiles a C module, as it does before its first kernel
        report(triton_fails=False)
"""


@dataclass(frozen=True)
class TorchProbe:
    version: str | None = None  # None if it cannot be imported
    cuda: str | None = None  # the CUDA version that it was built for
    uses_gpu: bool = False  # whether a kernel ran, which `torch.cuda.is_available()` does not promise
    broken_companion: str | None = None  # transformers imports these if they are there, and each is built for one torch
    triton_fails: bool = False  # Triton needs a C compiler, Python's headers and the driver's library
    error: str = ""


def probe_torch() -> TorchProbe:
    """Try torch and Triton in a process of their own, since a broken one can crash or hang whoever imports it."""
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        # An empty cache, since an earlier build would hide a compiler that has gone, and vLLM keeps its own.
        with TemporaryDirectory(prefix="fastgrpo-") as cache:
            environment = os.environ | {"TRITON_CACHE_DIR": cache}
            answer = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return TorchProbe(error=f"no answer in {_SECONDS} s")
    facts: dict[str, Any] = {}
    for line in answer.stdout.splitlines():
        if line.startswith(_MARK):
            facts |= json.loads(line.removeprefix(_MARK))
    return TorchProbe(**facts, error=_cause(answer) if answer.returncode else "")


def _cause(answer: subprocess.CompletedProcess[str]) -> str:
    """Return the one line that says why the probe failed."""
    if answer.returncode < 0:
        return f"killed by signal {-answer.returncode}"
    compiler = re.search(r"(?m)^\S+: (fatal error: .*|cannot find -l.*)", answer.stderr)
    if compiler:
        return compiler[1][:300]  # Python's own exception only quotes the command
    # The exception is the first line after the last traceback that is not indented.
    lines = answer.stderr.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line[:1].strip()), f"exit code {answer.returncode}")[:300]


def check_stack(gpu: Gpu | None, torch: TorchProbe) -> Iterator[Finding]:
    if gpu is None:
        yield _check_missing_gpu()
        yield check_torch(None, torch)
        return
    yield _check_card(gpu)
    yield _check_driver(gpu, torch)
    if gpu.memory and gpu.free_memory is not None and gpu.free_memory < 0.8 * gpu.memory:
        detail = f"only {gpu.free_memory / GIB:.1f} GiB is free. End the processes that hold the rest."
        listing = "nvidia-smi --query-compute-apps=pid,process_name,used_memory --format=csv"
        yield Finding("warning", "GPU memory", detail, (listing,))
    yield check_torch(gpu, torch)
    if torch.triton_fails:
        yield _check_triton(torch)
    yield _check_backend(gpu, torch)


def check_torch(gpu: Gpu | None, torch: TorchProbe) -> Finding:
    build = gpu.torch_build if gpu else None
    if torch.version is None:
        return Finding("problem", "torch", f"cannot be imported: {torch.error}", _reinstall_torch(build))
    device = f"CUDA {torch.cuda}" if torch.cuda else "the CPU"
    name = f"{torch.version}, built for {device}"
    if torch.broken_companion:
        detail = f"{name}. {torch.broken_companion} does not load with it, which breaks transformers."
        fixes = [pip("uninstall", torch.broken_companion)]
        if installed_version("vllm"):  # which needs it, and names the right version
            fixes.append(pip("install", bounded("vllm")))
        return Finding("problem", "torch", detail, tuple(fixes))
    if gpu is None or torch.uses_gpu:
        return Finding("ok", "torch", name)
    detail = f"{name}, cannot use the GPU" + (f": {torch.error}" if torch.error else ".")
    return Finding("problem", "torch", detail, _reinstall_torch(build) if build else (_USE_THE_CPU,))


def _check_triton(torch: TorchProbe) -> Finding:
    """Explain why Triton builds no kernels. That is a problem only with Unsloth: the portable backend needs none."""
    if "libcuda" in torch.error:
        fix = "sudo ldconfig $(dirname $(find /usr -name libcuda.so.1 | head -1))"
    elif any(sign in torch.error for sign in ("C compiler", "fatal error", "FileNotFoundError")):
        fix = "sudo apt install build-essential python{}.{}-dev  # on Ubuntu".format(*sys.version_info)
    else:
        fix = pip("install", "--force-reinstall", "--no-deps", f"triton=={installed_version('triton')}")
    detail = f"cannot build its kernels, which Unsloth, vLLM and Liger need: {torch.error}"
    return Finding("problem" if hardware.is_installed("unsloth") else "warning", "Triton", detail, (fix,))


def _check_backend(gpu: Gpu, torch: TorchProbe) -> Finding:
    stack = list(requirements("gpu"))
    missing = [name for name in stack if not installed_version(name)]
    install = pip("install", *map(bounded, stack))
    has_unsloth = hardware.is_installed("unsloth")
    if _runs_vllm(gpu, torch):
        if not has_unsloth:
            return Finding("warning", "backend", "portable, because Unsloth and vLLM are missing.", (install,))
        if missing:
            return Finding("problem", "backend", f"Unsloth lacks {', '.join(missing)}.", (install,))
        if torch.uses_gpu and not _is_default_build(torch):
            detail = f"vLLM does not run on a torch built for CUDA {torch.cuda}."
            return Finding("problem", "backend", detail, _reinstall_torch(DEFAULT_BUILD))
        return Finding("ok", "backend", "Unsloth with vLLM")
    if has_unsloth:
        detail = "vLLM cannot run here. Without it and Unsloth, the portable backend takes over."
        return Finding("problem", "backend", detail, (pip("uninstall", "unsloth", "unsloth-zoo", "vllm"),))
    if "bitsandbytes" in missing:
        detail = "portable, without 4-bit weights or the 8-bit optimiser."
        return Finding("warning", "backend", detail, (pip("install", bounded("bitsandbytes")),))
    return Finding("ok", "backend", "portable")


def _check_missing_gpu() -> Finding:
    answer = hardware.nvidia_smi("-L").strip()
    if not answer or answer.startswith("No devices"):
        return Finding("ok", "GPU", "none from NVIDIA, so training runs on the CPU")
    if hardware.gpus_are_hidden():
        return Finding("ok", "GPU", "hidden by CUDA_VISIBLE_DEVICES, so training runs on the CPU")
    if not answer.startswith("GPU "):
        detail = f"does not answer, so training runs on the CPU: {answer.splitlines()[0]}"
        return Finding("warning", "driver", detail, (_NEW_DRIVER,))
    if "not a valid field" in hardware.nvidia_smi("--query-gpu=compute_cap", "--format=csv"):
        return Finding("problem", "driver", "is too old for any build of our torch.", (_NEW_DRIVER,))
    detail = "CUDA_VISIBLE_DEVICES names none of the cards that nvidia-smi lists."
    return Finding("problem", "GPU", detail, ("unset CUDA_VISIBLE_DEVICES",))


def _check_card(gpu: Gpu) -> Finding:
    detail = gpu.name + (f", {gpu.memory / GIB:.1f} GiB" if gpu.memory else "")
    if gpu.capability is None:
        return Finding("ok", "GPU", detail)
    detail += ", compute capability {}.{}".format(*gpu.capability)
    if gpu.capability < _CAPABILITY:
        return Finding("warning", "GPU", f"{detail}. vLLM needs {_CAPABILITY[0]}.{_CAPABILITY[1]} or more.")
    return Finding("ok", "GPU", f"{detail}, {'bfloat16' if gpu.capability >= (8, 0) else 'float16'}")


def _check_driver(gpu: Gpu, torch: TorchProbe) -> Finding:
    is_old_card = gpu.torch_build and (gpu.capability or _CAPABILITY) < _CAPABILITY  # a newer driver would not help it
    if gpu.driver_branch >= _DRIVER or is_old_card or _runs_vllm(gpu, torch):
        return Finding("ok", "driver", gpu.driver)
    if gpu.torch_build is None:
        detail = f"{gpu.driver} is too old for any build of our torch."
        return Finding("problem", "driver", detail, (_NEW_DRIVER,))
    detail = f"{gpu.driver} is too old for vLLM, which needs {_DRIVER}. The portable backend does not."
    return Finding("warning", "driver", detail, (_NEW_DRIVER,))


def _runs_vllm(gpu: Gpu, torch: TorchProbe) -> bool:
    # NVIDIA's compatibility libraries let some old drivers run a newer CUDA, so a kernel that ran counts.
    return gpu.torch_build == DEFAULT_BUILD or (torch.uses_gpu and _is_default_build(torch))


def _is_default_build(torch: TorchProbe) -> bool:
    return f"cu{torch.cuda}"[:4] == DEFAULT_BUILD[:4]


def _reinstall_torch(build: str | None) -> tuple[str, ...]:
    index = ["--index-url", hardware.TORCH_INDEX + build] if build else []
    companions = [name for name in ("torchvision", "torchaudio") if installed_version(name)]
    return pip("uninstall", "torch", *companions), pip("install", bounded("torch"), *companions, *index)
