"""Rollouts from 16-bit weights: Unsloth merges the adapter into them, unless that would round it away."""

import gc
import signal
from dataclasses import replace
from itertools import groupby

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import TrainerCallback
from unsloth_zoo import vllm_utils

import fastgrpo
from fastgrpo import RunError
from fastgrpo.backends import merging, switches
from fastgrpo.core.textfiles import read_records
from tests.gpu_stack import probe, runs
from tests.gpu_stack.runs import PROMPTS, ROUNDING, on, sampler_gap, sampling

pytestmark = [on("a100"), pytest.mark.usefixtures("card")]

LARGE = 0.05


@pytest.fixture
def backend(card, qwen):
    with runs.open_backend(qwen, model__load_in_4bit=False) as opened:
        yield opened
        model = opened.model
        weights = [StorageWeakRef(weight.untyped_storage()) for weight in frozen(opened)]
    gc.collect()
    assert all(weight.expired() for weight in weights), "closing should free the weights, whoever holds the model"
    del model


def frozen(backend):
    return [weight for weight in backend.model.parameters() if not weight.requires_grad]


def merges():
    return vllm_utils._MERGED_ROLLOUT_STATS["folds"]


def roll_out(backend, is_corrected=True):
    """The groups, whether the adapter was merged, and the probed weight as vLLM sampled with it."""
    llm, seen, before = backend.model.vllm_engine, [], merges()
    (layer,) = llm.apply_model(probe.probed_layer)
    step = llm.llm_engine.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.llm_engine, "step", lambda: (step(), seen.append(probe.sampled_weight(layer)))[0])
        groups = backend.sample(PROMPTS, replace(sampling(backend), is_corrected=is_corrected))
    return groups, merges() > before, seen[-1]


def test_a_small_adapter_stays_apart_though_the_gap_would_not_show_its_loss(backend, monkeypatch):
    base = roll_out(backend)[2]
    added = probe.give_realistic_adapter(backend)
    estimate = merging.share_lost(merging.mergeable_layers(backend.model))

    with monkeypatch.context() as unguarded:
        unguarded.setattr(merging, "MOST_LOST", 1.0)
        rounded, is_merged, weight = roll_out(backend)
    kept = float(((weight - base) * added).sum() / added.square().sum())
    assert is_merged
    assert 1 - kept == pytest.approx(estimate, abs=0.05)
    assert estimate > 0.5

    groups, is_merged, weight = roll_out(backend)
    assert not is_merged
    assert probe.share_lost(base, weight, added) < 0.01
    assert sampler_gap(backend, rounded) < 2 * sampler_gap(backend, groups)


def test_a_large_adapter_is_merged_for_training_alone_and_the_weights_come_back(backend, monkeypatch):
    before = [weight.clone() for weight in frozen(backend)]
    probe.give_realistic_adapter(backend, LARGE)
    groups, is_merged, _ = roll_out(backend)
    assert is_merged
    assert all(map(torch.equal, frozen(backend), before))
    assert sampler_gap(backend, groups) < ROUNDING

    base = backend.sample(PROMPTS, replace(sampling(backend), trained=False))  # from no cache of the merged weights
    with backend.reference_policy():
        assert sampler_gap(backend, base) < ROUNDING < sampler_gap(backend, groups) / 2

    assert not roll_out(backend, is_corrected=False)[1]
    monkeypatch.setenv(switches.MERGE, "0")
    assert not roll_out(backend)[1]


def test_weights_that_do_not_come_back_stop_the_run(card, qwen, monkeypatch):
    monkeypatch.setattr(vllm_utils, "_merged_rollout_restore", lambda state: None)
    with runs.open_backend(qwen, model__load_in_4bit=False) as backend:
        probe.give_realistic_adapter(backend, LARGE)
        with pytest.raises(RunError, match=f"did not restore.*{switches.MERGE}=0"):
            roll_out(backend)


def test_a_run_merges_once_its_adapter_has_grown_never_evaluates_merged_and_resumes_exactly(qwen, tmp_path, real_gpu):
    class Watch(TrainerCallback):
        def __init__(self, stop=None):
            self.stop, self.merged = stop, []

        def on_step_begin(self, args, state, control, **_):
            self.before = merges()
            if state.global_step + 1 == self.stop:
                signal.raise_signal(signal.SIGINT)

        def on_step_end(self, *_, **__):
            self.merged.append(merges() > self.before)

    def train(name, watch):
        fastgrpo.train("gpu", output=tmp_path / name, settings=settings, callbacks=[watch])

    # A rate that rises from nothing, so that the adapter is zero, then small and then large.
    rising = {"train__schedule": "linear", "train__warmup": 100, "train__learning_rate": 0.02, "train__steps": 6}
    settings = runs.settings(qwen, model__load_in_4bit=False, eval__every=5, eval__size=2, **rising)
    whole, start = Watch(), merges()
    train("whole", whole)
    assert [merged for merged, _ in groupby(whole.merged)] == [True, False, True]
    assert merges() - start == sum(whole.merged), "validation and evaluation should take the adapter as it is"
    assert max(runs.series(tmp_path / "whole", "sampler_gap")) < ROUNDING

    resumed = Watch(stop=3)
    with pytest.raises(KeyboardInterrupt):
        train("resumed", resumed)
    train("resumed", resumed)
    if not real_gpu:  # GPU kernels add in no fixed order
        assert resumed.merged == whole.merged
        first, second = (tmp_path / name for name in ("whole", "resumed"))
        assert read_records(first / "rollouts.jsonl") == read_records(second / "rollouts.jsonl")
        ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
        assert all(torch.equal(ours[name], theirs[name]) for name in ours)
