"""The client, with small scripts as trainers that misbehave, and with the real one."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fastgrpo.qlora import client

ONE_STEP = """
print("[QLORA:READY]"); print("a log line"); print("[QLORA:PROMPT_REQ:1]")
assert input() == r"PROMPT a\\nb"
print(r"[QLORA:GEN:1/2] x\\ny"); print("[QLORA:GEN:2/2]"); print("[QLORA:REWARD_REQ:2]")
assert input() == "REWARD 0.666666667 0.333333333"
print("[QLORA:PROGRESS] step=1/2 loss=0.0 epoch=1/1"); print("[QLORA:CHECKPOINT] out.ckpt1.gguf")
"""
SAVES_ON_STOP = """
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("[QLORA:READY]"); print("[QLORA:PROMPT_REQ:1]")
assert input() == "STOP"
open(sys.argv[1], "w").close(); print("[QLORA:DONE] final_loss=0.0")
"""


def trainer(script):
    return [sys.executable, "-u", "-c", "import os, signal, sys, time\n" + script]


def drive(script, *arguments, prompt=lambda step: "a\nb", **options):
    return client.train([*trainer(script), *arguments], prompt, lambda _, text: len(text), **options)


def test_a_whole_run():
    result = drive(ONE_STEP + 'print("[QLORA:DONE] final_loss=0.0")')
    assert result == client.Result(0, None, False, [1.5], ["out.ckpt1.gguf"])


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        ("sys.exit(0)", 1, "status 0 before it had saved"),
        ("sys.exit(3)", 3, "status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "status -9"),
        ("os._exit(3) if os.fork() else time.sleep(600)", 3, "status 3"),
        ('print("[QLORA:ERROR] out of memory"); sys.exit(1)', 1, "out of memory"),
        ('print("[QLORA:DONE] final_loss=0.0"); sys.exit(4)', 4, "status 4"),
    ],
)
def test_a_trainer_that_dies_is_a_failure(ending, status, error):
    result = drive("signal.signal(signal.SIGINT, signal.SIG_IGN)" + ONE_STEP + ending)
    assert (result.returncode, result.rewards) == (status, [1.5])
    assert error in result.error


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("time.sleep(600)", "ready_timeout"),
        ("while True: print('loading'); time.sleep(0.01)", "ready_timeout"),
        ("print('[QLORA:READY]'); print('[QLORA:GEN', end=''); time.sleep(600)", "timeout"),
        ("print('[QLORA:READY]'); print('[QLORA:PROMPT_REQ:1]'); time.sleep(600)", "timeout"),
    ],
)
def test_time_outs_fire(script, limit):
    deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN)\n" + script
    result = drive(deaf, prompt=lambda step: "fills the pipe " * 100_000, stop_timeout=0.2, **{limit: 0.3})
    assert (result.returncode, result.error) == (1, "The trainer sent nothing for 0.3 seconds.")


def test_ctrl_c_and_no_prompt_let_the_trainer_save(tmp_path):
    result = drive(SAVES_ON_STOP, tmp_path / "a", prompt=lambda step: signal.raise_signal(signal.SIGINT))
    assert (result.returncode, result.interrupted) == (0, True)
    assert drive(SAVES_ON_STOP, tmp_path / "b", prompt=lambda step: None) == client.Result(0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_the_users_exception_is_raised_after_the_trainer_has_saved(tmp_path):
    with pytest.raises(ZeroDivisionError):
        drive(SAVES_ON_STOP, tmp_path / "saved", prompt=lambda step: 1 / 0)
    assert (tmp_path / "saved").exists()


def test_a_copy_works_with_the_standard_library_alone(tmp_path):
    shutil.copy(client.__file__, tmp_path)
    command = trainer(ONE_STEP + 'print("[QLORA:DONE] final_loss=0.0")')
    script = f"import client; print(client.train({command!r}, lambda _: 'a\\nb', lambda _, t: len(t)).returncode)"
    assert subprocess.check_output([sys.executable, "-S", "-E", "-c", script], cwd=tmp_path, text=True) == "0\n"


@pytest.fixture
def on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def test_a_mistake_is_one_line_on_stdout(on_path):
    done = subprocess.run(["fastgrpo-qlora", "--grpo-mode", "-b", "8"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "[QLORA:ERROR] Give the base model with --model.\n")
    assert "-b 8" in done.stderr


@pytest.mark.slow
def test_the_example_stops_cleanly_on_ctrl_c(base, tmp_path, on_path):
    example = Path(__file__).parents[2] / "examples/qlora_driver.py"
    command = [sys.executable, "-u", example, base, tmp_path / "out.gguf", "--n-steps", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        assert driver.stdout.readline().startswith("step 1: ")
        driver.send_signal(signal.SIGINT)
        driver.communicate(timeout=300)
    assert driver.returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


@pytest.mark.slow
def test_stdout_holds_protocol_lines_alone(base, tmp_path, on_path):
    command = ["fastgrpo-qlora", "--grpo-mode", "--model", base, "--n-gen", "2", "--grpo-max-tokens", "4"]
    lines = "PROMPT é\nREWARD 0 1\n".encode()
    done = subprocess.run(command, input=lines, cwd=tmp_path, capture_output=True, timeout=600, check=False)
    kinds = [client.parse_message(line.decode())[0] for line in done.stdout.splitlines()]
    assert kinds == ["READY", "PROMPT_REQ", "GEN", "GEN", "REWARD_REQ", "PROGRESS", "PROMPT_REQ", "DONE"]
    assert (done.returncode, [path.name for path in tmp_path.iterdir()]) == (0, ["adapter.gguf"])
