import json
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbformat
import pytest

from fastgrpo import hardware
from fastgrpo.doctor.libraries import requirements

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
UNINSTALL = ["uninstall", "torch", "torchvision", "torchaudio", "torchcodec", "xformers"]


def cell(path, tag):
    (source,) = [c.source for c in nbformat.read(path, 4).cells if tag in c.metadata.get("tags", ())]
    return source


def parameters(path):
    values = {}
    exec(cell(path, "parameters"), values)
    return values


@pytest.fixture
def installer(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return runpy.run_path(str(ROOT / "notebooks" / "install.py"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_valid_and_hold_no_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_notebooks_install_alike():
    first, second = NOTEBOOKS
    assert parameters(first)["REPOSITORY"] == parameters(second)["REPOSITORY"]
    assert cell(first, "install") == cell(second, "install")


@pytest.mark.parametrize(("folder", "message"), [(None, "Set REPOSITORY"), ("absent", "Check REPOSITORY")])
def test_without_a_repository_the_notebook_says_what_to_set(monkeypatch, tmp_path, folder, message):
    monkeypatch.setattr(metadata, "distributions", lambda name: iter(()))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    values = parameters(NOTEBOOKS[0]) | {"REPOSITORY": str(tmp_path / folder) if folder else ""}
    with pytest.raises(RuntimeError, match=message):
        exec(cell(NOTEBOOKS[0], "install"), values)


@pytest.mark.parametrize(
    ("card", "driver", "torch", "replaces", "index", "extra", "says"),
    [
        ("t4", "580.82.07", "2.11.0+cu128", True, None, "gpu", "vLLM samples"),
        ("t4", "580.82.07", "2.13.0+cu129", True, None, "gpu", "vLLM samples"),
        ("t4", "580.82.07", "2.13.0", False, None, "gpu", "vLLM samples"),
        ("t4", "550.54.15", "2.13.0", True, "cu126", "4bit", "Driver 550.54.15 is too old for vLLM"),
        ("t4", "550.54.15", None, False, "cu126", "4bit", "portable backend trains on the GPU"),
        ("v100", "580.82.07", "2.13.0+cu126", False, "cu126", "4bit", "V100-SXM2-16GB is too old"),
        ("t4", "510.47.03", "2.13.0", False, None, "4bit", "trains on the CPU"),
        (None, None, "2.13.0+cpu", False, None, "4bit", "no NVIDIA GPU"),
    ],
)
def test_the_installer_follows_the_driver(installer, machine, card, driver, torch, replaces, index, extra, says):
    if card:
        machine.cards(card, driver=driver)
    explanation, commands = installer["plan"](hardware.first_gpu(), torch)
    assert says in explanation
    assert commands.pop() == ["install", f"{ROOT}[{extra}]"]
    if index:
        _, requirement, *where = commands.pop()
        assert where == ["--index-url", f"https://download.pytorch.org/whl/{index}"]
        assert requirements()["torch"].specifier == requirement.removeprefix("torch")
    assert commands == [UNINSTALL] * replaces


def test_the_installer_needs_no_dependency_and_leaves_no_trace(machine, tmp_path):
    machine.cards("t4", driver="550.54.15")
    (machine.bin / "uv").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/commands\n')
    (machine.bin / "uv").chmod(0o755)
    program = (
        "import json, runpy, sys; path = list(sys.path); runpy.run_path(sys.argv[1], run_name='__main__');"
        "print(json.dumps([sys.path == path, 'fastgrpo' in sys.modules]))"
    )
    command = [sys.executable, "-S", "-P", "-c", program, ROOT / "notebooks" / "install.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [True, False]
    first, second = (tmp_path / "commands").read_text().splitlines()
    assert "/whl/cu126" in first
    assert f"{ROOT}[4bit]" in second


def test_a_replaced_library_that_is_in_use_asks_for_a_restart(installer, machine):
    import numpy  # noqa: F401

    info = machine.packages / "numpy-9.0.dist-info"
    (machine.bin / "uv").write_text(f"#!/bin/sh\nmkdir -p {info}; echo 'Version: 9.0' > {info}/METADATA\n")
    (machine.bin / "uv").chmod(0o755)
    with pytest.raises(RuntimeError, match=r"old numpy\. Restart"):
        installer["install"]()


def test_a_failed_installation_shows_the_installer_s_reason(installer, machine):
    (machine.bin / "uv").write_text("#!/bin/sh\necho 'No space left on device' >&2; exit 1\n")
    (machine.bin / "uv").chmod(0o755)
    with pytest.raises(RuntimeError, match="No space left on device"):
        installer["install"]()
