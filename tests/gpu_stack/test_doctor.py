"""The doctor, against the real Triton and a torch that stands for a working card."""

import shutil
import sysconfig

import pytest

from fastgrpo.commands.doctor import cuda
from fastgrpo.core import hardware
from tests.doctor.machines import CUDA_TORCH, machine  # noqa: F401


@pytest.mark.parametrize(("lacking", "cause"), [("compiler", "C compiler"), ("headers", "Python.h")])
def test_what_triton_cannot_build_without_is_named(machine, monkeypatch, lacking, cause):  # noqa: F811
    machine.cards("t4")
    gpu, compiler = hardware.first_gpu(), shutil.which("gcc")
    machine.package("torch", source=CUDA_TORCH)
    for companion in ("torchvision", "torchaudio"):
        machine.package(companion, source="")
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(machine.packages))
    monkeypatch.delenv("CC", raising=False)
    if lacking == "compiler":
        monkeypatch.setenv("PATH", str(machine.bin))
    else:
        hidden = f"-I{sysconfig.get_path('include')}"
        script = f'#!/bin/sh\nfor word; do shift; [ "$word" = "{hidden}" ] || set -- "$@" "$word"; done\n'
        (machine.bin / "gcc").write_text(f'{script}exec {compiler} "$@"\n')
        (machine.bin / "gcc").chmod(0o755)
    (finding,) = [each for each in cuda.check_stack(gpu, cuda.probe_torch()) if each.subject == "Triton"]
    assert finding.status == "problem"
    assert cause in finding.detail
    assert "build-essential" in finding.fixes[0]
