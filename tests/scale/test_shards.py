"""`train.shard` on real ranks over gloo."""

from contextlib import closing, suppress

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fastgrpo.core.textfiles import read_records
from tests.gradients import relative_error
from tests.resume.rig import During, Steps, interrupt
from tests.resume.two_ranks import BATCHES
from tests.scale.sharded_ranks import RUNS, measure_all, train
from tests.scale.stand_in import StandIn
from tests.torchrun import torchrun

pytestmark = pytest.mark.slow


@pytest.fixture
def models(tiny, vlm):
    experts = tiny("qwen3_moe", num_experts=4, num_experts_per_tok=1, moe_intermediate_size=16)
    return tiny(), experts, vlm()


def check_gradients_and_memory(folder, count, models):
    alone = measure_all(folder, *models[:2])
    for rank in range(count):
        for case, found in torch.load(folder / f"rank-{rank}.pt").items():
            expected = alone[case]
            for name in BATCHES:
                assert relative_error(found[name]["gradient"], expected[name]["gradient"]) < 1e-5, case
                assert found[name]["metrics"] == pytest.approx(expected[name]["metrics"], rel=1e-4, abs=1e-6), case
            assert found["bytes"] == pytest.approx(expected["bytes"] / count, rel=0.02), case
            share = 1 if case.startswith(("adapter", "4-bit")) else 1 / count
            assert found["gradient bytes"] == pytest.approx(share * expected["gradient bytes"], rel=0.02), case


def test_four_ranks(models, tmp_path):
    torchrun(4, "tests.scale.sharded_ranks", tmp_path, *models)
    check_gradients_and_memory(tmp_path, 4, models)


def assert_same_run(found, expected):
    texts = [[line["completion"] for line in read_records(run / "rollouts.jsonl")] for run in (found, expected)]
    assert texts[0] == texts[1]
    norms = [[line["grad_norm"] for line in read_records(run / "metrics.jsonl")] for run in (found, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    weights = [load_file(next((run / "checkpoints/checkpoint-6").glob("*.safetensors"))) for run in (found, expected)]
    assert weights[0].keys() == weights[1].keys()
    assert relative_error(*(torch.cat([each[name].flatten() for name in sorted(each)]) for each in weights)) < 1e-4


def test_two_ranks(models, tmp_path):
    model = models[0]
    with closing(StandIn(model)) as replica:

        def alone(name, run, *callbacks):
            lag = {"rollout__servers": [replica.url], "rollout__max_lag": 1}
            return train(tmp_path / f"{name}-{run}", model, *callbacks, **RUNS[name] | lag).output

        for name in RUNS:
            with suppress(KeyboardInterrupt):
                alone(name, "begun-alone", During(3, interrupt))
        torchrun(2, "tests.scale.sharded_ranks", tmp_path, *models)
        check_gradients_and_memory(tmp_path, 2, models)

        for name in RUNS:
            # With replicas, a run is the same on any number of ranks. So it is, if that number changes on the way.
            expected = alone(name, "alone")
            assert_same_run(tmp_path / f"{name}-resumed", expected)
            assert_same_run(tmp_path / f"{name}-begun-alone", expected)
            assert_same_run(alone(name, "stopped", steps := Steps()), expected)
            assert steps.run == [4, 5, 6]

            for rank in range(2):
                assert "No replica is left" in (tmp_path / f"{name}-error-{rank}").read_text()
            assert_same_run(alone(name, "rescued", steps := Steps()), expected)
            assert steps.run[0] >= 4

            for run in ("local", "pictures"):  # the ranks sampled with their shards
                assert (tmp_path / f"{name}-{run}/eval.json").exists()
                gaps = [line["sampler_gap"] for line in read_records(tmp_path / f"{name}-{run}/metrics.jsonl")]
                assert max(gaps) < 1e-4

    ids = torch.tensor([[1, 2, 3]])
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    before = base(ids).logits
    for trained in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "whole-local/checkpoints/checkpoint-6"),
        PeftModel.from_pretrained(base, tmp_path / "adapter-local/checkpoints/checkpoint-6"),
    ):
        assert (trained(ids).logits - before).abs().max() > 0.01
