import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.test_command_line import flags
from tests.tiny import quick_settings

ROOT = Path(__file__).parents[2]


def test_constraints_name_versions_only():
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert pins
    assert all("==" in pin and "/" not in pin for pin in pins)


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
