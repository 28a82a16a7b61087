import subprocess
import sys
from pathlib import Path

from benchmarks.accuracy.referee import Time, rows, time_to_target
from benchmarks.accuracy.runners import Validation


def test_the_peers_side_imports_without_our_dependencies():
    command = [sys.executable, "-S", "-E", "-c", "import benchmarks.peer, benchmarks.accuracy.peer"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_a_run_is_followed_until_the_target_or_the_limit():
    def run():
        return (Validation(step, 10.0 * step, accuracy) for step, accuracy in enumerate([0.1, 0.59, 0.6, 0.9], 1))

    assert time_to_target(run(), 0.6, 100, "") == Time(30, True)
    assert time_to_target(run(), 0.6, 15, "") == Time(20, False)
    assert time_to_target(run(), 0.6, 15, "", to_the_end=True) == Time(30, True, final=0.9)


def test_a_median_that_rests_on_an_unfinished_run_is_a_bound():
    times = {
        "ours": [Time(10, True), Time(30, True), Time(20, True)],
        "exact": [Time(50, True), Time(60, True), Time(400, False)],
        "bound": [Time(50, False), Time(60, True), Time(400, True)],
    }
    assert [row[-2:] for row in rows(times)] == [["20", "1.0x"], ["60", "3.0x"], ["> 60", "> 3.0x"]]
    assert [row[-1] for row in rows({"bound": times["bound"], "ours": times["ours"]})] == ["", ""]
