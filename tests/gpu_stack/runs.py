"""Short runs of the GPU recipe, and what to read from them."""

from contextlib import closing

import pytest
import torch

from fastgrpo import backends
from fastgrpo.config import load_config
from fastgrpo.core.records import Sampling
from fastgrpo.core.textfiles import read_records
from tests.gradients import row_of
from tests.tiny import quick_settings

PROMPTS = [tuple(range(10, 50)), (*range(10, 45), 7, 8, 9)]
# The mean distance between two 16-bit computations of one log-prob.
ROUNDING = 0.05
KL_FAR = 0.02  # log-probs have then moved by about 0.2
MAX_TOKENS = 10
SAMPLING_AHEAD = {"rollout__max_lag": load_config("gpu").rollout.max_lag}


def on(*cards):
    """Runs a test that takes `card` or `card_environment` once on each of these."""
    return pytest.mark.parametrize("card", cards, indirect=True)


def settings(model, **more):
    """A few steps, so large that they move a random model far."""
    recipe = {
        "model__backend": "unsloth",
        "prompt__style": "answer",
        "lora__rank": 8,
        "lora__alpha": 16,
        "rollout__prompts_per_step": 2,
        "rollout__max_tokens": MAX_TOKENS,
        "rollout__max_lag": 0,  # so that every step measures the sampler's gap
        "eval__size": 4,
        "rollout__temperature": 0.9,
        "train__steps": 6,
        "train__schedule": "constant",
        "train__kl_every": 1,
        "train__format_when_wrong": True,  # a random model is never right, and needs a signal at every step
    }
    return quick_settings(model, **recipe | more)


def flags(model, **more):
    assignments = [f"--set={key}={value}" for key, value in settings(model, **more).items()]
    return ["--config", "gpu", *assignments]


def open_backend(model, adapter=None, **more):
    config = load_config("gpu", None, settings(model, **more))
    tokenizer = backends.load_tokenizer(config.model)
    return closing(backends.load_backend(config, tokenizer, adapter=adapter, trainable=True))


def series(run, name):
    return [record[name] for record in read_records(run / "metrics.jsonl") if name in record]


def completions(problems_file, policy):
    return [r["samples"][0]["completion"] for r in read_records(problems_file) if r["policy"] == policy]


def assert_rollouts_follow_the_weights(run):
    """The sampler and the trainer agree on each token while both move far from the start."""
    assert max(series(run, "sampler_gap")) < ROUNDING
    assert max(series(run, "kl")) > KL_FAR


def sampling(backend, samples=4, temperature=0.8, seed=0, stop_texts=()):
    return Sampling(samples, 12, temperature, seed, backend.tokenizer.stop_ids, stop_texts)


@torch.no_grad()
def sampler_gap(backend, groups, temperature=0.8):
    """The mean distance of the sampler's log-probs from the trainer's, with the weights as they are now."""
    samples = [(prompt, completion) for prompt, group in zip(PROMPTS, groups, strict=True) for completion in group]
    gaps = [
        abs(sampled - float(trained))
        for rows, batch in backend.logprobs([row_of(prompt, c.ids) for prompt, c in samples], temperature)
        for row, logprobs in zip(rows, batch, strict=True)
        for sampled, trained in zip(samples[row][1].logprobs, logprobs, strict=False)
    ]
    return sum(gaps) / len(gaps)
