"""Drives `fastgrpo-qlora`, or `llama-finetune-qlora --grpo-mode`, from a prompt and a reward function.

Standard library only: copy this file into your own project if you like.
"""

import math
import os
import queue
import re
import signal
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

_MESSAGE = re.compile(r"\[QLORA:([A-Z_]+)(?::([^\]]*))?\] ?(.*)", re.DOTALL)
_UNESCAPED = {"\\": "\\", "n": "\n", "r": "\r"}


@dataclass
class Result:
    returncode: int = 1  # 0 only if the trainer saved the adapter and ended well
    error: "str | None" = None
    interrupted: bool = False
    rewards: "list[float]" = field(default_factory=list)  # the mean reward of each finished step
    checkpoints: "list[str]" = field(default_factory=list)


def escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")


def unescape(text: str) -> str:
    """Undo `escape`. A backslash before any other character stays as it is."""
    return re.sub(r"\\([\\nr])", lambda found: _UNESCAPED[found[1]], text)


def parse_message(line: str) -> "tuple[str, str, str] | None":
    """Return the kind, argument and text of a trainer's line, or None for any other line."""
    found = _MESSAGE.fullmatch(line.rstrip("\r\n"))
    return (found[1], found[2] or "", found[3]) if found else None


def normalise(rewards: Sequence[float]) -> "list[float]":
    """Map rewards into [0, 1] by z-score, as llama.cpp's trainer needs. 0.5 everywhere means no signal."""
    if not all(map(math.isfinite, rewards)):
        raise ValueError(f"Rewards must be finite numbers, not {list(rewards)}.")
    mean, spread = statistics.mean(rewards), statistics.pstdev(rewards)
    return [min(1.0, max(0.0, 0.5 + (reward - mean) / spread / 6)) if spread else 0.5 for reward in rewards]


def train(
    command: "Sequence[str | os.PathLike[str]]",
    prompt: "Callable[[int], str | None]",
    reward: Callable[[str, str], float],
    *,
    on_step: "Callable[[int, float], None] | None" = None,
    ready_timeout: float = 300,
    timeout: float = 600,
    stop_timeout: float = 30,
) -> Result:
    """Run the trainer in `command` to its end.

    `prompt(step)` gives each step's prompt, or None to stop. `reward(prompt, completion)` scores one
    completion, and `on_step(step, mean_reward)` hears of each update. On Ctrl-C, a time-out or an
    exception in these functions, the trainer gets `stop_timeout` seconds to save before it is killed.
    """
    trainer = _Trainer(command)
    completions: list[str] = []
    question = ""
    rewards = [0.0]
    patience = ready_timeout
    try:
        while not trainer.has_ended and (message := trainer.receive(patience)):
            kind, argument, text = message
            patience = timeout
            if kind == "PROMPT_REQ":
                given = prompt(int(argument))
                question = given or ""
                completions = []
                trainer.send("STOP" if given is None else f"PROMPT {escape(given)}")
            elif kind == "GEN":
                completions.append(unescape(text))
            elif kind == "REWARD_REQ":
                rewards = [float(reward(question, completion)) for completion in completions]
                trainer.send("REWARD " + " ".join(f"{value:.9f}" for value in normalise(rewards)))
            elif kind == "PROGRESS":
                trainer.result.rewards.append(statistics.mean(rewards))
                if on_step:
                    on_step(len(trainer.result.rewards), trainer.result.rewards[-1])
        if trainer.is_silent:
            trainer.result.error = f"The trainer sent nothing for {patience:g} seconds."
    except KeyboardInterrupt:
        trainer.result.interrupted = True
    finally:
        trainer.finish(stop_timeout)
    return trainer.result


class _Trainer:
    """The trainer's process. Threads do its reading and writing, so that neither can outlast a time-out."""

    def __init__(self, command: "Sequence[str | os.PathLike[str]]") -> None:
        self.result = Result()
        self.has_ended = False
        self.is_silent = False
        # In a session of its own, Ctrl-C reaches it once, from us.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._lines: queue.Queue[bytes] = queue.Queue()
        self._writer = ThreadPoolExecutor(1)
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, line: str) -> None:
        self._writer.submit(self._write, line.encode("utf-8", "replace") + b"\n")

    def receive(self, seconds: float) -> "tuple[str, str, str] | None":
        """Return the next message, or None if the trainer is gone or stays silent for that long."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            is_gone = self._process.poll() is not None
            try:
                line = self._lines.get(timeout=1 if is_gone else 0.05)
            except queue.Empty:
                line = b"" if is_gone else b"\n"  # a child of its own may be holding the pipe open
            if not line:
                return None
            message = parse_message(line.decode("utf-8", "replace"))
            if not message:
                continue
            kind, _, text = message
            self.has_ended = kind in ("DONE", "ERROR")
            if kind == "ERROR":
                self.result.error = self.result.error or unescape(text)
            elif kind == "CHECKPOINT":
                self.result.checkpoints.append(unescape(text))
            return message
        self.is_silent = True
        return None

    def finish(self, seconds: float) -> None:
        """Give the trainer `seconds` to save and end, then kill what is left of it, and complete the result."""
        deadline = time.monotonic() + seconds
        try:
            with suppress(subprocess.TimeoutExpired):
                if not self.has_ended:
                    self.send("STOP")
                    if os.name == "posix":  # it may be sampling, and not reading
                        self._process.send_signal(signal.SIGINT)
                while not self.has_ended and self.receive(deadline - time.monotonic()):
                    pass
                self._process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            if os.name == "posix":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._writer.submit(self._stdin.close)
            self._writer.shutdown(wait=False)
        status = self._process.wait()
        if self.result.error is None and (status or not self.has_ended):
            when = "" if self.has_ended else " before it had saved"
            self.result.error = f"The trainer ended with status {status}{when}."
        self.result.returncode = 0 if self.result.error is None else max(status, 1)

    def _read(self) -> None:
        with self._stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(b"")

    def _write(self, line: bytes) -> None:
        with suppress(OSError):  # its death shows in what we read
            self._stdin.write(line)
            self._stdin.flush()
