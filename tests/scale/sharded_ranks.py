"""What each rank does for test_shards.py. Usage: torchrun ... -m tests.scale.sharded_ranks FOLDER MODEL HYBRID VLM"""

import gc
import sys
from contextlib import closing, suppress
from pathlib import Path

import torch

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.core import ranks
from fastgrpo.core.shards import local, split_like, whole
from fastgrpo.training.batches import make_batch
from tests import gradients
from tests.resume.rig import During, interrupt, table_settings
from tests.resume.two_ranks import BATCHES, WARM
from tests.scale.stand_in import StandIn

WHOLE = {"model__full_finetuning": True}
CASES = {
    "adapter": {"lora__freeze_layers": 1},
    "adapter, all kept": {"model__gradient_checkpointing": False, "train__beta": 0.1},
    "4-bit": {"model__load_in_4bit": True},
    "whole": WHOLE | {"train__beta": 0.1},
    "plain path": WHOLE | {"model__attention": "eager"},
}
RUNS = {"adapter": {}, "whole": WHOLE | WARM | {"train__learning_rate": 1e-3, "train__beta": 0.1}}


def settings(model, **more):
    fixed = {"train__shard": True, "model__dtype": "float32", "rollout__prompts_per_step": 3}
    return table_settings(model, **fixed | more)


def held_bytes(model):
    """Of the model's own weights on this rank. FSDP empties the storage of those that it has gathered."""
    own = [each for name, each in model.named_parameters() if "lora_" not in name]
    return sum(local(each).untyped_storage().nbytes() for each in own)


def measure(model, folder, **more):
    """Passes of 24 tokens give the ranks different numbers of them."""
    uneven = {"train__algorithm": "dapo", "train__scale_rewards": "batch", "train__micro_batch_tokens": 24}
    found = {}
    with gradients.open_trainer(load_config(settings=settings(model, **uneven | more)), folder) as trainer:
        parameters = trainer.backend.trainable_parameters
        generator = torch.Generator().manual_seed(0)
        for each in parameters:
            local(each).add_(local(split_like(each, 0.03 * torch.randn(each.shape, generator=generator))))
        for name, rewards in BATCHES.items():
            batch = make_batch(gradients.make_groups(rewards), trainer.run_config)
            metrics = trainer.learner.compute_gradient(batch, measure_kl=True)
            gradient = torch.cat([whole(each.grad).flatten() for each in parameters]).double()
            found[name] = {"gradient": gradient, "metrics": metrics}
        found["bytes"] = held_bytes(trainer.model)
        found["gradient bytes"] = sum(local(each.grad).nbytes for each in parameters)
    return found


def measure_all(folder, model, experts):
    found = {name: measure(model, folder / "unused", **more) for name, more in CASES.items()}
    return found | {"experts": measure(experts, folder / "unused", **WHOLE)}


def train(output, model, *callbacks, **more):
    more = {"eval__size": 3, "eval__every": 3} | more
    return fastgrpo.train(output=output, settings=settings(model, **more), callbacks=callbacks)


def train_in_every_way(folder, model):
    for name, more in RUNS.items():
        train(folder / f"{name}-local", model, **more)
        with closing(StandIn(model)) as replica:
            more |= {"rollout__servers": [replica.url], "rollout__max_lag": 1, "rollout__server_timeout": 2}
            with suppress(KeyboardInterrupt):
                train(folder / f"{name}-stopped", model, During(3, interrupt), **more)
            with suppress(KeyboardInterrupt):
                train(folder / f"{name}-resumed", model, During(3, interrupt), **more)
            train(folder / f"{name}-resumed", model, **more)
            train(folder / f"{name}-begun-alone", model, **more)
            try:
                die = During(4, lambda replica=replica: setattr(replica, "state", "dead"))
                train(folder / f"{name}-rescued", model, die, **more | {"train__save_every": 0})
            except fastgrpo.RunError as error:
                (folder / f"{name}-error-{ranks.index()}").write_text(str(error))


def main(folder, model, experts, vlm):
    gc.freeze()
    ranks.join()
    torch.save(measure_all(folder, model, experts), folder / f"rank-{ranks.index()}.pt")
    if ranks.count() == 2:
        train_in_every_way(folder, model)
        for name, more in {"adapter": {}, "whole": WHOLE}.items():
            own = {"model.name": str(vlm), "train.shard": True, "eval.size": 2, "rollout.max_tokens": 3}
            own |= {"rollout.prompts_per_step": 3, "rollout.num_generations": 2, "model.image_size": 32}
            own |= {"train.beta": 0.1, "train.micro_batch_tokens": 40}
            own |= {key.replace("__", "."): value for key, value in more.items()}
            fastgrpo.train(task="count_shapes", output=folder / f"{name}-pictures", steps=2, settings=own)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
