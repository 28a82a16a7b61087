"""Trains in forked children that are killed with SIGKILL, and prints what each one left behind.

Usage: python -m tests.resume.kills MODEL FOLDER. Forking saves importing torch for every attempt.
"""

import gc
import json
import os
import random
import signal
import sys
import threading
from functools import partial
from itertools import count
from pathlib import Path

from tqdm import tqdm
from transformers import TrainerCallback

import fastgrpo
from fastgrpo.tracking.live_report import LiveReport
from tests.resume.rig import table_settings

KILLS = 20
ENDINGS = ["adapter_model.safetensors", "adapter_config.json", "eval.json", "report.html"]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class AtRandom(TrainerCallback):
    """Dies within three steps: after some CPU time, or before some operation on the run's files."""

    def __init__(self, seed, output):
        self.random, self.by_time, self.output = random.Random(seed), seed % 3 == 0, str(output)
        self.steps = count(1)

    def on_train_begin(self, *_, **__):
        if self.by_time:
            signal.signal(signal.SIGVTALRM, die)
            signal.setitimer(signal.ITIMER_VIRTUAL, self.random.uniform(0.001, 0.1))
        else:
            operations = count(self.random.randrange(60), -1)
            sys.addaudithook(lambda _, details: self.touches(details) and next(operations) == 0 and die())

    def touches(self, details):
        return bool(details) and isinstance(details[0], str | Path) and str(details[0]).startswith(self.output)

    def on_step_begin(self, *_, **__):
        if next(self.steps) == 3:
            die()


def main(model, folder):
    def train(output, *callbacks):
        more = {"train__steps": 2 * KILLS + 1, "train__save_every": 1, "eval__size": 3, "eval__every": 2}
        fastgrpo.train(output=output, settings=table_settings(model, **more), callbacks=callbacks)

    def train_until(path):
        def is_last_write(target):
            is_live_page = path.name == "report.html" and not (output / "eval.json").exists()
            return not is_live_page and str(target) == str(path)

        sys.addaudithook(lambda event, details: event == "os.rename" and is_last_write(details[1]) and die())
        train(output)

    def attempt(work):
        if not (child := os.fork()):
            work()
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(json.dumps({"code": code, "in_a_save": any(output.glob("checkpoints/.partial-*"))}), flush=True)

    # tqdm's own lock is shared with forked children, so one that died holding it would block the next.
    tqdm.set_lock(threading.RLock())
    tqdm.monitor_interval = 0
    # The page's writes follow the clock, and would draw the kills away from the saves.
    LiveReport.begin = LiveReport.log_step = LiveReport.log_validation = lambda *_: None
    output = folder / "killed"
    train(folder / "alone")
    gc.freeze()
    for seed in range(KILLS):
        attempt(partial(train, output, AtRandom(seed, output)))
    for name in ENDINGS:
        attempt(partial(train_until, output / name))
    attempt(partial(train, output))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
