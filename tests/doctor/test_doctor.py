import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fastgrpo.commands import doctor
from fastgrpo.commands.doctor import cuda, libraries
from fastgrpo.commands.doctor.cuda import TorchProbe, probe_torch
from fastgrpo.commands.doctor.libraries import own_source
from fastgrpo.core import hardware
from tests.doctor.machines import CUDA_TORCH

CPU_TORCH = TorchProbe("2.13.0+cpu")
CUDA_13 = TorchProbe("2.13.0+cu130", "13.0", uses_gpu=True)
CUDA_12 = TorchProbe("2.13.0+cu126", "12.6", uses_gpu=True)
STRANDED = TorchProbe("2.13.0+cu130", "13.0", error="RuntimeError: The NVIDIA driver on your system is too old")
# Importing the real one takes many seconds, and the slow test does that.
QUICK_TORCH = "__version__ = '2.13.0'\nclass version: cuda = None\nprint('noise', end='')"


def install_gpu_extra(machine):
    for name, requirement in libraries.requirements("gpu").items():
        if not libraries.installed_version(name):
            lowest = next(bound.version for bound in requirement.specifier if bound.operator == ">=")
            machine.package(name, lowest, "")


def gpu_findings(torch):
    found = list(cuda.check_stack(hardware.first_gpu(), torch))
    assert all(finding.fixes for finding in found if finding.status == "problem")
    return {finding.subject: finding for finding in found if finding.status != "ok"}


def statuses(findings):
    return {subject: finding.status for subject, finding in findings.items()}


@pytest.mark.slow
def test_this_installation_is_healthy():
    done = subprocess.run([sys.executable, "-m", "fastgrpo", "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2.13" in done.stdout
    assert "--config cpu --dry-run" in done.stdout


def test_a_cpu_machine_passes_every_check(cli, machine):
    machine.package("torch", source=QUICK_TORCH)
    done = cli("doctor", "--json")
    findings = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert {finding["subject"] for finding in findings} == {"Python", "libraries", "GPU", "torch", "memory", "disk"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open\\nmore advice')", "ImportError: libcudnn.so.9"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("import os; os._exit(3)", "exit code 3"),
    ],
)
def test_a_broken_torch_is_reported_and_the_checks_go_on(machine, source, cause):
    machine.package("torch", source=source)
    done = subprocess.run([sys.executable, "-m", "fastgrpo", "doctor"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert f"cannot be imported: {cause}" in done.stdout
    assert shlex.quote(libraries.bounded("torch")) in done.stdout
    assert "disk" in done.stdout


def test_a_torch_that_hangs_is_given_up_on(machine, monkeypatch):
    machine.package("torch", source="import time; time.sleep(600)")
    monkeypatch.setattr("fastgrpo.commands.doctor.cuda._SECONDS", 0.2)
    assert "no answer" in probe_torch().error


def test_a_failed_kernel_keeps_the_build_and_names_the_cause(machine):
    failing = "\ndef ones(*_, **__): raise RuntimeError('no kernel image')"
    machine.package("torch", source=QUICK_TORCH.replace("None", "'13.0'") + failing)
    assert probe_torch() == TorchProbe("2.13.0", "13.0", error="RuntimeError: no kernel image")


@pytest.mark.parametrize("has_unsloth", [True, False])
@pytest.mark.parametrize(
    ("runtime", "fix"),
    [
        ("class driver: active = None", None),
        ("raise RuntimeError('Failed to find C compiler.')", "build-essential"),
        ("assert False, 'libcuda.so cannot found!'", "ldconfig"),
        ("import os; os.kill(os.getpid(), 9)", "--force-reinstall"),
    ],
)
def test_a_triton_that_cannot_build_stops_unsloth(cli, machine, runtime, fix, has_unsloth):
    machine.cards("t4")
    machine.package("torch", source=CUDA_TORCH)
    (machine.packages / "triton").mkdir()
    machine.package("triton/__init__", source="")
    machine.package("triton/runtime", source=runtime)
    if has_unsloth:
        install_gpu_extra(machine)
    done = cli("doctor", "--json")
    found = {finding["subject"]: finding for finding in map(json.loads, done.stdout.splitlines())}
    assert found["torch"]["status"] == "ok"
    assert done.returncode == bool(fix and has_unsloth)
    assert fix in found["Triton"]["fixes"][0] if fix else "Triton" not in found


def test_a_torchvision_for_another_torch_is_a_problem(machine):
    machine.package("torch", source=QUICK_TORCH)
    machine.package("torchvision", source="raise RuntimeError('operator torchvision::nms does not exist')")
    assert cuda.check_torch(None, probe_torch()).fixes[0].endswith("torchvision")


@pytest.mark.parametrize(("name", "version"), [("trl", "9.0.0"), ("vllm", "0.2.5"), ("peft", "unknown")])
def test_a_version_outside_our_bounds_is_a_problem(machine, name, version):
    machine.package(name, version)
    (problem,) = [finding for finding in libraries.check_versions() if finding.status != "ok"]
    assert f"{name} is {version}" in problem.detail
    assert shlex.split(problem.fixes[0])[-1] == libraries.bounded(name) != name


def test_the_bounds_are_the_installed_package_s_own(machine):
    machine.package("fastgrpo", "0.1.0")
    with (machine.packages / "fastgrpo-0.1.0.dist-info" / "METADATA").open("a") as file:
        file.write("Requires-Python: <3\nRequires-Dist: absent-library>=2\n")
    assert "absent-library is missing" in next(libraries.check_versions()).detail
    assert libraries.check_python().status == "problem"


def test_fixes_name_the_checkout_because_no_index_has_the_package():
    assert (Path(own_source()) / "pyproject.toml").is_file()


def test_a_complete_gpu_machine_is_healthy(machine):
    machine.cards("t4")
    install_gpu_extra(machine)
    assert gpu_findings(CUDA_13) == {}


def test_a_gpu_with_a_cpu_torch_is_sent_to_the_cuda_build_and_the_extra(machine):
    machine.cards("l4")
    found = gpu_findings(CPU_TORCH)
    assert statuses(found) == {"torch": "problem", "backend": "warning"}
    assert found["torch"].fixes[1].endswith("/whl/cu130")
    assert shlex.quote(libraries.bounded("vllm")) in found["backend"].fixes[0]


def test_an_old_driver_is_led_to_the_portable_backend(machine):
    machine.cards("t4", driver="550.54.15")
    assert statuses(gpu_findings(CUDA_12)) == {"driver": "warning"}
    install_gpu_extra(machine)
    found = gpu_findings(STRANDED)
    assert statuses(found) == {"driver": "warning", "torch": "problem", "backend": "problem"}
    assert "too old for vLLM" in found["driver"].detail
    assert found["torch"].fixes[1].endswith("/whl/cu126")
    assert found["backend"].fixes[0].endswith("unsloth unsloth-zoo vllm")


def test_a_kernel_that_ran_outranks_the_driver_s_number(machine):
    machine.cards("h100", driver="535.104.05")
    install_gpu_extra(machine)
    assert gpu_findings(CUDA_13) == {}


def test_vllm_beside_a_cuda_12_torch_is_a_problem(machine):
    machine.cards("l4")
    install_gpu_extra(machine)
    assert gpu_findings(CUDA_12)["backend"].fixes[1].endswith("/whl/cu130")


def test_an_old_card_is_not_blamed_on_its_driver(machine):
    machine.cards("v100", driver="550.54.15")
    assert statuses(gpu_findings(CUDA_12)) == {"GPU": "warning"}


def test_a_driver_that_no_torch_runs_on_is_a_problem(machine):
    machine.cards("t4", driver="510.47.03")
    assert statuses(gpu_findings(STRANDED)) == {"driver": "problem", "torch": "problem"}


def test_a_busy_card_is_a_warning(machine):
    machine.cards("t4", free=2048)
    assert "2.0 GiB" in gpu_findings(CUDA_13)["GPU memory"].detail


def test_a_driver_that_does_not_answer_is_quoted(machine, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    machine.nvidia_smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in gpu_findings(CPU_TORCH)["driver"].detail


def test_a_visible_device_that_does_not_exist_is_a_problem(machine, monkeypatch):
    machine.cards("t4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert gpu_findings(CUDA_13)["GPU"].fixes == ("unset CUDA_VISIBLE_DEVICES",)


def test_little_memory_and_disk_are_warnings_with_a_remedy(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").write_text("a file in the way")
    monkeypatch.setattr(hardware, "free_memory", lambda: hardware.GIB)
    monkeypatch.setitem(doctor._DOWNLOAD, "cpu", 10**9)
    found = [doctor.check_memory(None), *doctor.check_disks()]
    assert [(finding.status, len(finding.fixes)) for finding in found] == [("warning", 1)] * 3
