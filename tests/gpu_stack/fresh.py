"""Runs a function of the tests in a new process, for what Unsloth's or vLLM's patches would not let two tests share."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from fastgrpo import backends
from fastgrpo.config.schema import ModelConfig


def run(function, *arguments, environment, backend="unsloth", status=0):
    """The arguments arrive as text."""
    command = [sys.executable, "-m", __name__, backend, function.__module__, function.__name__, *arguments]
    folders = filter(None, [environment.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    variables = environment | {"PYTHONPATH": os.pathsep.join(folders)}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert ended.returncode == status, ended.stderr[-5000:]


if __name__ == "__main__":
    backend, module, name, *arguments = sys.argv[1:]
    backends.import_libraries(ModelConfig(name="any", backend=backend, load_in_4bit=True))
    getattr(import_module(module), name)(*arguments)
