"""Real `vllm serve` processes on loopback, started with the very command that fastgrpo advises."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import requests

from fastgrpo.backends.replicas.command import serve_command


class Server:
    def __init__(self, config, environment, log, *more):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        serve = serve_command(config, None, True, "")
        command = [Path(sys.executable).with_name("vllm"), "serve", *serve.arguments, *more]
        command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
        command += ["--gpu-memory-utilization", "0.2"]  # so that one real card holds two, and the trainer
        variables = environment | serve.variables | {"VLLM_NO_USAGE_STATS": "1"}
        with self.log.open("a") as output:
            streams = {"stdout": output, "stderr": output}
            self._process = subprocess.Popen(command, env=variables, start_new_session=True, **streams)

    def wait(self):
        deadline = time.monotonic() + 900
        while not self._is_up():
            assert self._process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-5000:]
            time.sleep(0.5)

    @property
    def pid(self):
        return self._process.pid

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def models(self):
        return [model["id"] for model in requests.get(f"{self.url}/v1/models", timeout=60).json()["data"]]

    def _is_up(self):
        with suppress(OSError):
            return requests.get(f"{self.url}/health", timeout=30).ok
        return False
