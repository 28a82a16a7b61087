import json
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from packaging.requirements import Requirement

from fastgrpo.commands.doctor.libraries import requirements
from fastgrpo.core import hardware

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
    assert len({parameters(path)["REPOSITORY"] for path in NOTEBOOKS}) == 1
    assert len({cell(path, "install") for path in NOTEBOOKS}) == 1


@pytest.fixture
def run_cell(monkeypatch, tmp_path):
    """Runs the install cell in tmp_path/content, where fastgrpo is not installed."""
    for folder in ("content", "temporary"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "content")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(metadata, "distributions", lambda name: tmp_path.glob("installed"))
    kernel = parameters(NOTEBOOKS[0])

    def run(repository=""):
        kernel["REPOSITORY"] = str(repository)
        exec(cell(NOTEBOOKS[0], "install"), kernel)
        return (tmp_path / "installed").read_text()

    return run


@pytest.fixture
def source(tmp_path):
    """source(path) writes a stand-in for the repository, as a folder or a zip file."""

    def write(path, top="", replaced=()):
        program = f"open({str(tmp_path / 'installed')!r}, 'w').write({Path(path).name!r}); REPLACED = {replaced}"
        folder = tmp_path / "unzipped" if str(path).endswith(".zip") else Path(path)
        for name, text in {"fastgrpo/hardware.py": "", "notebooks/install.py": program}.items():
            (folder / top / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / top / name).write_text(text)
        if folder != Path(path):
            shutil.make_archive(str(path).removesuffix(".zip"), "zip", folder)
        return path

    return write


@pytest.mark.parametrize("top", ["", "fastgrpo-main"])
@pytest.mark.parametrize("name", ["fastgrpo", "my copy (1).zip"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_folder_or_zip_is_taken_from_beside_the_notebook_or_by_name(run_cell, source, tmp_path, name, top, is_named):
    Path("sample_data").mkdir()
    Path("broken.zip").write_text("half a download")
    shutil.make_archive("data", "zip", NOTEBOOKS[0].parent)
    path = source(tmp_path / name if is_named else name, top)
    assert run_cell(path if is_named else "") == name


def test_a_notebook_in_a_checkout_installs_that_checkout(run_cell, source, monkeypatch):
    source("another")
    monkeypatch.chdir(source(Path("checkout").absolute()) / "notebooks")
    assert run_cell() == "checkout"


def test_a_git_url_is_cloned(run_cell, source, tmp_path):
    source("beside")
    origin = source(tmp_path / "origin")
    for command in (["init"], ["add", "."], ["-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "-m."]):
        subprocess.run(["git", "-C", origin, *command], check=True, capture_output=True)
    assert run_cell(origin.as_uri()) == "origin"


def test_colab_asks_for_a_zip(run_cell, source, monkeypatch):
    uploads = iter([lambda: {}, lambda: {source("upload.zip"): b""}])
    colab = SimpleNamespace(files=SimpleNamespace(upload=lambda: next(uploads)()))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    with pytest.raises(RuntimeError, match="set REPOSITORY"):
        run_cell()
    assert run_cell() == "upload.zip"


@pytest.mark.parametrize(("name", "message"), [("", "set REPOSITORY"), ("absent", "Check REPOSITORY"), (".", "Check")])
def test_without_a_repository_the_notebook_says_what_to_set(run_cell, name, message):
    with pytest.raises(RuntimeError, match=message):
        run_cell(name)


def test_a_needed_restart_is_asked_for_until_it_happens(run_cell, source):
    source("fastgrpo", replaced=["numpy"])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"old numpy\. Restart"):
            run_cell()
    exec(cell(NOTEBOOKS[0], "install"), parameters(NOTEBOOKS[0]))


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


def test_replaced_libraries_that_are_in_use_are_reported(installer, machine):
    import yaml  # noqa: F401

    upgrade = 'info={}/$name-9.0.dist-info; mkdir -p $info; echo "Version: 9.0" > $info/METADATA'
    machine.package("unused", "1.0", "")
    script = f"rm -r {machine.packages}/unused*; for name in PyYAML unused; do {upgrade.format(machine.packages)}; done"
    (machine.bin / "uv").write_text(f"#!/bin/sh\n{script}\n")
    (machine.bin / "uv").chmod(0o755)
    assert installer["install"]() == ["pyyaml"]


@pytest.mark.parametrize(("driver", "pins_torch"), [("580.82.07", True), ("550.54.15", False)])
def test_the_tested_versions_are_installed_but_the_kernel_s_own_may_stay(installer, machine, driver, pins_torch):
    machine.cards("t4", driver=driver)
    script = f'while [ $# -gt 0 ]; do [ "$1" != --constraints ] || cat "$2" >> {machine.bin}/given; shift; done'
    (machine.bin / "uv").write_text(f"#!/bin/sh\n{script}\n")
    (machine.bin / "uv").chmod(0o755)
    installer["install"]()
    given = {pin.name: str(pin.specifier) for pin in map(Requirement, (machine.bin / "given").read_text().split())}
    tested = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:])
    assert (given["vllm"], given["nbformat"]) == (f"=={tested['vllm']}", f"<={tested['nbformat']}")
    assert [name in given for name in ("torch", "cuda-toolkit", "nvidia-cublas")] == [pins_torch] * 3


def test_a_failed_installation_shows_the_installer_s_reason(installer, machine):
    (machine.bin / "uv").write_text("#!/bin/sh\necho 'No space left on device' >&2; exit 1\n")
    (machine.bin / "uv").chmod(0o755)
    with pytest.raises(RuntimeError, match="No space left on device"):
        installer["install"]()
