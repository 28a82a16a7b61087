import os
import subprocess
import sys
from pathlib import Path


def torchrun(ranks, module, *arguments, status=0):
    """Runs a module on so many CPU ranks, over gloo."""
    command = [sys.executable, "-m", "fastgrpo.launch.torchrun", f"--nproc-per-node={ranks}", "-m", module, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, text=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=1200)
        finally:
            process.terminate()  # unlike a kill, this takes the ranks along
    assert process.returncode == status, stderr[-6000:]
    return subprocess.CompletedProcess(command, status, stdout, stderr)
