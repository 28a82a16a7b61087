"""A clock that only sampling and the test move. Run as a module, this trains under it on several ranks."""

import json
import sys
from pathlib import Path

import pytest
from transformers import TrainerCallback

import fastgrpo
from fastgrpo.core import clock, ranks
from fastgrpo.rollouts import RolloutWorker
from tests.resume.rig import Steps, table_settings

ROWS = [{"prompt": f"{number} + {number}?"} for number in range(200)]


class Clock(TrainerCallback):
    """A step takes `pace(step)` seconds, and a held-out problem a quarter of the latest step's."""

    def __init__(self, monkeypatch, pace):
        self.time, self.pace, self.step = 1000.0, pace, 0
        monkeypatch.setattr(clock, "now", lambda: self.time)
        rollout = RolloutWorker.rollout

        def timed(worker, prompts, *arguments, **options):
            self.time += len(prompts) * self.pace(self.step) / 4
            return rollout(worker, prompts, *arguments, **options)

        monkeypatch.setattr(RolloutWorker, "rollout", timed)

    @property
    def spent(self):
        return self.time - 1000

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step + 1
        self.time += self.pace(self.step)


def timed_settings(model, **more):
    own = {"task__data": ROWS, "train__minutes": 10, "train__warmup": 0.1, "train__save_every": 0}
    own |= {"eval__size": 8, "eval__validation_size": 4, "eval__every": None}
    settings = table_settings(model, **own | more)
    return {key: value for key, value in settings.items() if key != "train.steps" or "train__steps" in more}


if __name__ == "__main__":
    model, folder = map(Path, sys.argv[1:])
    own_clock = Clock(pytest.MonkeyPatch(), lambda _: 20 if ranks.is_writer() else 1)
    steps = Steps()
    result = fastgrpo.train(output=folder / "run", settings=timed_settings(model), callbacks=[own_clock, steps])
    (folder / f"rank-{ranks.index()}.json").write_text(json.dumps([steps.run, own_clock.spent]))
