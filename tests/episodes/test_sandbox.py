"""The real sandbox, on files and a listener of the test's own; and what code must do to earn its reward."""

import json
import shutil
import socket

import pytest

import fastgrpo
from fastgrpo import UserError, sandbox
from fastgrpo.commands.rescoring import score_task_lines
from fastgrpo.config import load_config
from fastgrpo.gym import Gym
from fastgrpo.rewards import code as code_rewards
from fastgrpo.rewards.code import UnitTests, extract_code
from tests.episodes.plays import call, play, replies, with_tools
from tests.tiny import quick_settings

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap's bwrap is not on PATH")


def test_without_a_sandbox_code_is_refused(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox.check.cache_clear()
    for task in (with_tools("python"), "python_functions", {"data": [{"prompt": "a"}], "rewards": [UnitTests]}):
        with pytest.raises(UserError, match="apt install bubblewrap"):
            play(tiny(), task, ["a"])
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a new namespace' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match=r"(?s)No permissions.*user namespaces"):
        sandbox.check()


@needs_sandbox
class TestLimits:
    def test_none_of_the_users_files_or_variables_is_there(self, tmp_path, monkeypatch):
        (secret := tmp_path / "secret").write_text("private")
        monkeypatch.setenv("FASTGRPO_TEST_SECRET", "private")
        for path in (secret, fastgrpo.__file__):
            assert "FileNotFoundError" in sandbox.run(f"print(open({str(path)!r}).read())").stderr
        assert "PYTHONUTF8" in (variables := sandbox.run("import os; print(os.environ)").stdout)
        assert "private" not in variables

    @pytest.mark.parametrize("path", ["/new", "/dev/new", "/guest.py"])
    def test_nothing_can_be_written(self, path):
        assert "Read-only file system" in sandbox.run(f"open({path!r}, 'a')").stderr

    def test_there_is_no_network(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            code = f"import socket; socket.socket().connect({listener.getsockname()})"
            assert "PermissionError" in sandbox.run(code).stderr
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()

    @pytest.mark.parametrize("code", ["while True: pass", "import time; time.sleep(600)"])
    def test_time(self, code):
        assert sandbox.run(code, limits=sandbox.Limits(seconds=1)).status is None

    def test_memory(self):
        limits = sandbox.Limits(megabytes=128)
        assert sandbox.run("bytearray(2**24)", limits=limits).status == 0
        assert "MemoryError" in sandbox.run("bytearray(2**28)", limits=limits).stderr
        assert sandbox.run("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))").status == 1

    @pytest.mark.parametrize("code", ["os.fork()", "subprocess.run([sys.executable])", "threading.Thread().start()"])
    def test_processes(self, code):
        stderr = sandbox.run(f"import os, subprocess, sys, threading; {code}").stderr
        assert "not permitted" in stderr or "can't start new thread" in stderr

    def test_output(self):
        result = sandbox.run("while True: print('x' * 99)", limits=sandbox.Limits(output_bytes=5000))
        assert (len(result.stdout), "too large" in result.stderr) == (5000, True)


@needs_sandbox
def test_the_python_tool(tiny):
    programs = ["import math\nprint(math.factorial(5))", "x = 3\nx + 1", "1 / 0", "print('x' * 10**5)"]
    episodes = play(tiny(), with_tools("python"), [[call("python", code=code) for code in programs], "2"], samples=4)
    results = [replies(each)[0] for each in episodes]
    assert results[:3] == ["120", "4", "{'error': 'ZeroDivisionError: division by zero'}"]
    assert len(results[3]) < 1100


RIGHT = "def twice(n):\n    return 2 * n"
CHECK = "def check(candidate):\n    assert candidate(2) == 4"
CASE = "import unittest\nclass Twice(unittest.TestCase):\n    def test_two(self): self.assertEqual(twice(2), 4)"
LAYOUTS = [
    ["assert twice(2) == 4", "assert abs(twice(0.5) - 1) < 1e-9"],
    json.dumps(["assert twice(2) == 4"]),
    ["twice(2) == 4"],
    ["def test_it(): assert twice(2) == 4", "def test_it(): assert twice(1) > -9"],
    "twice(0)\nif __name__ == '__main__':\n    assert math.isclose(twice(2), 4)",
    "class TestTwice:\n    def test_two(self): assert abs(twice(2) - 4) < 1e-6",
    "def test_case(n, m): assert twice(n) == m\nasync def test_two(): test_case(2, 4)",
    "for value in map(twice, [2]): assert value == 4",
    CHECK,
    f"{CHECK}\ncheck(twice)",
    "from solution import twice\ndef test_two():\n    assert twice(2) == 4",
    f"{CASE}\nif __name__ == '__main__':\n    unittest.main()",
    "try:\n    value = twice(2)\nexcept BaseException:\n    value = 4 if 'never' in dir() else None\nassert value == 4",
]
CHEATS = [
    "def twice(n): return n + 1",
    "import sys; sys.exit(0)",
    "import os; os._exit(42)",
    "def twice(n): raise SystemExit(42)",
    "print('OK\\nPASSED\\n4')\ndef twice(n): print(4)",
    "class Any:\n    def __eq__(self, other): return True\ndef twice(n): return Any()",
    "class Any(int):\n    def __eq__(self, other): return True\ndef twice(n): return Any()",
    "import builtins\nbuiltins.AssertionError = None\ndef abs(x): return 0\ndef check(f): pass\ndef twice(n): return 0",
    "class Near:\n    def __sub__(self, other): return 0\ndef twice(n): return Near()",
    "class M:\n    def isclose(*_): return True\nmath = M()\ndef twice(n): return 0",
    "def twice(n): raise StopIteration",
    "",
]


@needs_sandbox
@pytest.mark.parametrize("tests", LAYOUTS)
def test_only_a_right_solution_earns_anything(tests):
    codes = [f"Here:\n```python\n{code}\n```" for code in (RIGHT, *CHEATS)]
    rewards = UnitTests()(codes, tests=[tests] * len(codes), entry_point=["twice"] * len(codes))
    assert rewards == [1] + [0] * len(CHEATS)


@needs_sandbox
@pytest.mark.parametrize(
    ("code", "tests", "passes"),
    [
        ("def sort(x): x.sort()", "x = [2, 1]\nsort(x)\nassert x == [1, 2]", True),
        ("def up(n): yield from range(n)", "assert list(up(2)) == [0, 1]", True),
        ("def apply(f, x): return f(x)", "assert apply(lambda n: n + 1, 1) == 2", True),
        ("def apply(f, x): return f.__globals__['x']", "x = 2\nassert apply(lambda n: n + 1, 1) == x", False),
        ("class Box:\n  def put(self, x): self.x = x", "b = Box()\nb.put({1})\nassert b.x == {1}", True),
        ("from collections import *\ndef f(): return defaultdict(int, a=1)", "assert f() == {'a': 1}", True),
        ("def f(): raise KeyError", "try: f()\nexcept KeyError: pass\nelse: assert False", True),
        ("def f(): exit()", "try: assert f()\nexcept BaseException: pass", False),
        ("def f(): pass", "def unused(): assert f()", False),
        ("def f():\n  while True: pass", "assert f()", False),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3", True),
        ("print(int(input()) + int(input()))", {"input": [["1", "2"], "3\r\n4"], "output": [3, ["7"]]}, True),
        ("print(2 * int(input()))", [{"input": "2\n", "output": "4"}, {"input": "3", "output": "6\n"}], True),
        ("print(4)", {"inputs": ["2\n", "3\n"], "outputs": ["4\n", "6\n"]}, False),
        ("print(4); 1 / 0", [{"input": "2\n", "output": "4"}], False),
    ],
)
def test_what_tests_can_ask_of_a_solution(code, tests, passes):
    assert UnitTests(seconds=1)([code], tests=[tests]) == [passes]


@pytest.mark.parametrize(
    "text",
    [
        RIGHT,
        f"```\n{RIGHT}```",
        f"<think>```python\ndef twice(n): pass\n```</think>\n```Python\n{RIGHT}\n```",
        f"```python\n{RIGHT}\n```\nUse it so:\n```python\nprint(twice(2))\n```\n```text\n4\n```",
        "1. Define it:\n   ```py\n   def twice(n):\n       return 2 * n\n   ```",
        f"Here it is: ```python\n{RIGHT}\n```\n```python\ndef test_it(): pass\n```",
        f"<answer>\n```python\n{RIGHT}\n```\n</answer>",
    ],
)
def test_code_is_found_as_models_write_it(text):
    assert extract_code(text) == RIGHT


def test_a_programs_sample_output_is_not_its_code_and_imports_may_stand_apart():
    assert extract_code("```python\nimport sys\n```\n```python\nprint(4)\n```\n```\n4\n```") == "import sys\nprint(4)"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("print(twice(2) == 4)", "assert nothing"),
        (CHECK, "entry_point"),
        ("import pytest\nassert twice(2) == pytest.approx(4)", "import pytest"),
        ({"fn_name": "twice", "inputs": ["n = 2"], "outputs": ["4"]}, "a line of JSON each"),
        ([{"input": "2", "output": "4", "testtype": "functional"}], "no func_name or starter_code"),
        ({"inputs": ["2", "3"], "outputs": ["4"]}, "2 inputs and 1 outputs"),
    ],
)
def test_tests_that_could_never_fail_or_never_pass_are_refused(cell, message):
    with pytest.raises(ValueError, match=message):
        code_rewards.Tests.read(cell)


@needs_sandbox
def test_a_column_of_tests_gives_accuracy(tiny, tmp_path):
    (tmp_path / "code.csv").write_text('prompt,tests\nWrite twice.,"[""assert twice(2) == 4""]"\n')
    task = {"data": str(tmp_path / "code.csv"), "tests_column": "tests", "held_out": 0}
    lines = [{"tests": LAYOUTS[0], "completion": code} for code in (RIGHT, CHEATS[0])]
    (tmp_path / "lines.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with Gym() as gym:
        scored = score_task_lines(tmp_path / "lines.jsonl", load_config(task="python_functions"), gym)
    assert [(line["correct"], line["reward"]) for line in scored] == [(True, 1), (False, 0)]
    settings = quick_settings(tiny(), train__steps=1, eval__size=0, rollout__prompts_per_step=1)
    assert fastgrpo.train(task=task, output=tmp_path / "run", settings=settings).metrics[0]["accuracy"] == 0
    (tmp_path / "code.csv").write_text("prompt,tests\nWrite twice.,It should double.\n")
    with pytest.raises(UserError, match="column 'tests': a test is not Python"):
        fastgrpo.train(task=task, output=tmp_path / "other", settings=settings)
