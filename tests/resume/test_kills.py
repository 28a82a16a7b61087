import json
import signal
import subprocess
import sys

import pytest

from tests.resume.kills import ENDINGS, KILLS
from tests.resume.rig import files, outcome


@pytest.mark.slow
def test_a_run_killed_again_and_again_equals_one_left_alone(tiny, tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.resume.kills", tiny(), tmp_path]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=1200)
    attempts = [json.loads(line) for line in done.stdout.splitlines()]
    codes = [attempt["code"] for attempt in attempts]
    assert codes == [-signal.SIGKILL] * (KILLS + len(ENDINGS)) + [0], done.stderr[-3000:]
    assert sum(attempt["in_a_save"] for attempt in attempts) >= 3

    killed, alone = tmp_path / "killed", tmp_path / "alone"
    assert outcome(killed) == outcome(alone)
    assert files(killed).keys() == files(alone).keys()
    for name in ("eval.json", "eval_problems.jsonl", "alerts.jsonl"):
        assert (killed / name).read_text() == (alone / name).read_text()
