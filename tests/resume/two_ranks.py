"""What each rank does for test_ranks.py. Usage: torchrun ... -m tests.resume.two_ranks MODEL FOLDER"""

import gc
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

import torch
from transformers import TrainerCallback

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.core import ranks
from fastgrpo.training.batches import make_batch
from tests import gradients
from tests.resume.rig import During, Steps, interrupt, noisy, table_settings

BATCHES = {"uneven": gradients.SIGNAL, "one rank idle": [gradients.SIGNAL[0], *gradients.NO_SIGNAL]}


WARM = {"task__solution_writer": lambda row: row["prompt"][:2], "warm_start__steps": 3, "warm_start__batch_size": 3}
WARM |= {"model__dtype": "float32"}  # its losses are compared with one process's more closely than bfloat16 rounds


def measure_gradients(model, folder):
    """With a token average and a batch's deviation, any normalisation within a rank would show."""
    settings = table_settings(model, train__algorithm="dapo", train__scale_rewards="batch", model__dtype="float32")
    found = {}
    with gradients.open_trainer(load_config(settings=settings), folder) as trainer:
        gradients.nudge(trainer.backend.trainable_parameters, 0.03)
        for name, rewards in BATCHES.items():
            groups = gradients.make_groups(rewards)
            batch = make_batch(groups, trainer.run_config)
            metrics = trainer.learner.compute_gradient(batch, measure_kl=True)
            gradient = gradients.gradient(trainer.backend)
            found[name] = {"gradient": gradient, "metrics": metrics, "rows": len(batch.rows)}
    return found


class Ending(TrainerCallback):
    def on_train_end(self, args, state, control, model, **_):
        self.weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])


def main(model, folder):
    def train(name, *callbacks, **more):
        more = {"rollout__prompts_per_step": 3, "eval__size": 3, "eval__every": 2} | more
        return fastgrpo.train(output=folder / name, settings=table_settings(model, **more), callbacks=callbacks)

    gc.freeze()
    ranks.join()
    seen = {"gradients": measure_gradients(model, folder / "unused")}

    result = train("alone", ending := Ending())
    seen["rewards"] = [line["reward"] for line in result.metrics]
    seen["weights"] = ending.weights

    first, second = Steps(), Steps()
    with suppress(KeyboardInterrupt):
        train("resumed", first, During(3, interrupt if ranks.index() == 1 else lambda: None))
    train("resumed", second)
    seen["steps"] = [first.run, second.run]

    # The second rank's reward fails in the validation of step 1, while each holds its share of a batch.
    def fragile(completion_ids):
        if os.environ.get("BROKEN") == str(ranks.index()):
            raise OSError("the judge is down")
        return noisy(completion_ids)

    class Break(TrainerCallback):
        def on_step_end(self, *_, **__):
            os.environ["BROKEN"] = "1"

    ahead = {"task__rewards": [fragile], "rollout__max_lag": 1, "train__updates_per_batch": 2, "eval__every": 1}
    ahead |= {"train__steps": 4}
    try:
        train("rescued", Break(), **ahead)
    except fastgrpo.RunError as error:
        seen["error"] = str(error)
    del os.environ["BROKEN"]
    train("rescued", steps := Steps(), **ahead)
    seen["after the error"] = steps.run
    train("unbroken", **ahead)

    # Only the second rank's clock ever says that it is time to save, and only the first has a prompt.
    clock = {"train__save_every": 0, "train__save_minutes": 1e-9 * ranks.index()}
    train("one prompt", steps := Steps(), rollout__prompts_per_step=1, train__steps=3, **clock)
    seen["saved"] = steps.saved

    train("warm", ending := Ending(), **WARM)
    seen["warm weights"] = ending.weights
    torch.save(seen, folder / f"rank-{ranks.index()}.pt")

    sys.argv = ["fastgrpo", "train", "--config", str(folder / "alone/config.yaml"), "--steps", "2"]
    sys.argv += ["--output", str(folder / "command")]
    runpy.run_module("fastgrpo", run_name="__main__")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
