import ast
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.core.test_command_line import flags
from tests.tiny import quick_settings

ROOT = Path(__file__).parents[2]


def test_constraints_name_versions_only():
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert pins
    assert all("==" in pin and "/" not in pin for pin in pins)


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name not in ("test", "dev")]
    return [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]


def test_every_library_that_the_source_imports_is_declared():
    imported = set()
    for file in (ROOT / "fastgrpo").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    declared = {canonicalize_name(each.name.partition(".")[0]) for each in requirements()}
    imported = {"pillow" if name == "PIL" else name for name in imported}
    assert {canonicalize_name(name) for name in imported - sys.stdlib_module_names} - declared == set()


def test_the_tested_versions_meet_the_declared_bounds():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:])
    pinned = [each for each in requirements() if each.name not in ("fastgrpo", "liger-kernel")]
    assert [each.name for each in pinned if pins[canonicalize_name(each.name)] not in each.specifier] == []


@pytest.mark.slow
def test_an_installed_wheel_trains_outside_the_checkout(tiny, tmp_path):
    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    site = tmp_path / "site"
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    install = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", site, wheel]
    subprocess.run(install, check=True)
    assert {path.name for path in site.iterdir() if path.is_dir() and not path.suffix} == {"bin", "fastgrpo"}

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, check=True)

    assert run(sys.executable, "-c", "import fastgrpo; print(fastgrpo.__file__)").stdout.startswith(str(site))
    settings = flags(quick_settings(tiny()))
    assert "lenient" in run(site / "bin/fastgrpo", "train", "--config", "cpu", "--task", "chain_sum", *settings).stdout
