"""Starts the replicas and the ranks, waits for the ranks, and stops all of them."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import requests

from fastgrpo import backends, tracking
from fastgrpo.core import RunError, UserError, hardware, ranks
from fastgrpo.launch import tether
from fastgrpo.launch.plan import Launch
from fastgrpo.runs import RunFolder, locked

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_REPLICA_GRACE_SECONDS = 10
_RANK_GRACE_SECONDS = 600  # to save, which for a large model takes minutes
_LAST_LINES = 15
_QUIET_AND_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": _LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class _Replica:
    url: str
    process: subprocess.Popen[bytes]
    log: Path


class _Processes:
    """Python commands that run until `close`, or until this process ends in any other way."""

    def __init__(self) -> None:
        self._started: list[subprocess.Popen[bytes]] = []

    def start(
        self, arguments: Sequence[str], variables: dict[str, str], grace_seconds: int, output: IO[bytes] | None = None
    ) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", tether.__file__, str(grace_seconds), sys.executable, *arguments]
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        # In a session of its own, it gets Ctrl-C only if we pass that on. So the replicas outlast the last step.
        self._started.append(subprocess.Popen(command, env=os.environ | variables, start_new_session=True, **streams))
        return self._started[-1]

    def close(self) -> None:
        for process in self._started:
            assert process.stdin
            process.stdin.close()
        for process in self._started:
            process.wait()


def check_machine(launch: Launch, gpus: int) -> None:
    if ranks.count() > 1:
        raise UserError("--gpus starts its own ranks. Leave it out, or run without torchrun.")
    if len(launch.cards) < gpus:
        raise UserError(f"--gpus {gpus} needs that many NVIDIA GPUs, and this machine shows {len(launch.cards)}.")
    if launch.serve and not hardware.is_installed("vllm"):
        raise UserError("vLLM is not installed. Install the gpu extra, or add --replicas 0.")
    backends.check_requirements(launch.config, training=True)


def run_launch(launch: Launch, output: Path, arguments: Sequence[str]) -> int:
    """Train, with `fastgrpo train` and these arguments on each rank, and return the ranks' exit code."""
    tracking.check(launch.config)
    division = launch.division
    settings = {"train.shard": str(launch.config.train.shard), "model.backend": launch.config.model.backend}
    # Without a key, any user of this machine could change the replicas' weights.
    variables = {"VLLM_API_KEY": os.environ.get("VLLM_API_KEY") or secrets.token_hex()} if launch.serve else {}
    log.info("%s", launch.describe())

    with closing(_Processes()) as processes:
        if launch.serve:
            with locked(output):  # a second command must not reach the cards
                numbers = range(division.replicas)
                replicas = [_start_replica(launch, number, output, variables, processes) for number in numbers]
                _wait_until_ready(replicas)
            settings["rollout.servers"] = ",".join(replica.url for replica in replicas)

        command = ["-m", "fastgrpo", "train", *arguments, f"--output={output}"]
        command += [f"--set={key}={value}" for key, value in settings.items()]
        if division.ranks > 1:
            torchrun = ["-m", "fastgrpo.launch.torchrun", f"--shutdown-timeout={_RANK_GRACE_SECONDS}"]
            command = [*torchrun, f"--nproc-per-node={division.ranks}", *command]
        trainer = processes.start(command, variables | _showing(launch, range(division.ranks)), _RANK_GRACE_SECONDS)
        with _forwarding_signals(trainer):
            return trainer.wait()


def _start_replica(
    launch: Launch, number: int, output: Path, variables: dict[str, str], processes: _Processes
) -> _Replica:
    assert launch.serve
    with socket.create_server((_LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    command = ["-m", "vllm.entrypoints.cli.main", "serve", *launch.serve.arguments]
    command += ["--host", _LOOPBACK, "--port", str(port), "--disable-uvicorn-access-log"]
    variables = _QUIET_AND_LOCAL | dict(os.environ) | variables | launch.serve.variables
    variables |= _showing(launch, launch.division.cards_of(number))
    path = RunFolder(output).replica_log(number)
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        process = processes.start(command, variables, _REPLICA_GRACE_SECONDS, file)
    return _Replica(f"http://{_LOOPBACK}:{port}", process, path)


def _wait_until_ready(replicas: Sequence[_Replica]) -> None:
    """Wait without a limit, since a replica may first have to download its model."""
    log.info("Waiting for the replicas to start. Their logs are in %s.", replicas[0].log.parent)
    with requests.Session() as session:
        session.trust_env = False  # a proxy could not reach loopback
        while not all(_is_ready(session, replica) for replica in replicas):
            for replica in replicas:
                if replica.process.poll() is not None:
                    lines = replica.log.read_text("utf-8", "replace").splitlines()[-_LAST_LINES:]
                    raise RunError("\n".join([f"A replica could not start. {replica.log} ends:", *lines]))
            time.sleep(0.5)


def _is_ready(session: requests.Session, replica: _Replica) -> bool:
    with suppress(OSError):
        return session.get(f"{replica.url}/health", timeout=5).ok
    return False


def _showing(launch: Launch, cards: range) -> dict[str, str]:
    """Return the variables with which a process sees only these cards. nvidia-smi numbers them by their bus."""
    order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return order | {"CUDA_VISIBLE_DEVICES": ",".join(launch.cards[number].device for number in cards)}


@contextmanager
def _forwarding_signals(process: subprocess.Popen[bytes]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda number, _: process.send_signal(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
