"""Run folders that a release wrote evaluate, resume, extend and export."""

import tarfile

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fastgrpo
from fastgrpo.config import load_config, yaml_files
from fastgrpo.config.earlier import migrated
from fastgrpo.core import hardware
from fastgrpo.core.textfiles import read_records
from fastgrpo.export import export_model
from tests.release.record import HERE, ORIGIN, arguments


@pytest.fixture(params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name.partition(".")[0])
def stored(request, tmp_path):
    """The release's folders, as if they had been written here."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for config in tmp_path.glob("*/config.yaml"):
        config.write_text(config.read_text().replace(str(ORIGIN), str(tmp_path)))
    return tmp_path


@pytest.fixture(autouse=True)
def with_bfloat16_units(monkeypatch):
    """The release computed in float32, and its runs go on so where a new run would not."""
    monkeypatch.setattr(hardware, "has_bfloat16_units", lambda: True)


def weights(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def rollouts(folder):
    return [(r["step"], r["prompt"], r["completion"], r["reward"]) for r in read_records(folder / "rollouts.jsonl")]


@pytest.mark.parametrize("run", ["finished", "uninterrupted"])
def test_a_finished_run_is_returned_as_it_is_and_evaluates_as_it_did(stored, run):
    before = weights(stored / run)
    result = fastgrpo.train(**arguments(stored, run))
    assert [metrics["step"] for metrics in result.metrics] == [1, 2, 3, 4]
    assert torch.equal(weights(stored / run), before)
    assert fastgrpo.evaluate(stored / run).tasks == result.evaluation.tasks


def test_an_interrupted_run_evaluates_from_its_checkpoint(stored):
    found = fastgrpo.evaluate(stored / "interrupted" / "checkpoints" / "checkpoint-2").tasks["sums"]
    assert found.base == fastgrpo.EvalResult.load(stored / "uninterrupted" / "eval.json").tasks["sums"].base
    assert (found.n, found.training_overlap) == (4, 0)


@pytest.mark.parametrize("by", ["the same call", "its own config"])
def test_an_interrupted_run_ends_where_the_release_ended(stored, by):
    run, expected = stored / "interrupted", stored / "uninterrupted"
    start = weights(run / "checkpoints" / "checkpoint-2")
    own = {"config": run / "config.yaml", "output": run}
    fastgrpo.train(**arguments(stored, "interrupted") if by == "the same call" else own)
    assert rollouts(run) == rollouts(expected)
    assert (weights(run) - weights(expected)).norm() < 0.01 * (weights(expected) - start).norm()


@pytest.mark.parametrize("run", ["finished", "interrupted"])
def test_a_run_extends(stored, run):
    before, start = rollouts(stored / run), weights(next((stored / run).glob("checkpoints/checkpoint-*")))
    result = fastgrpo.train(**arguments(stored, run) | {"steps": 6})
    assert [metrics["step"] for metrics in result.metrics] == [1, 2, 3, 4, 5, 6]
    assert rollouts(stored / run)[: len(before)] == before
    assert not torch.equal(weights(stored / run), start)


@pytest.mark.parametrize("adapter", ["finished", "interrupted/checkpoints/checkpoint-2"])
def test_a_run_exports(stored, adapter):
    export_model(stored / adapter, format="merged", output=stored / "merged")
    ids = torch.arange(1, 20)[None]
    base = AutoModelForCausalLM.from_pretrained(stored / "model", dtype=torch.float32)
    untrained = base(ids).logits
    trained = PeftModel.from_pretrained(base, stored / adapter)(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(stored / "merged", dtype=torch.float32)(ids).logits
    assert (merged - trained).norm() < 0.1 * (untrained - trained).norm()


def test_a_run_keeps_what_its_release_did_where_a_key_is_newer(stored):
    run = stored / "interrupted"
    correction = yaml_files.read_mapping(run / "config.yaml")["train"].get("sampler_correction", False)
    assert load_config(run / "config.yaml").train.sampler_correction is correction
    for key, value in {"train.sampler_correction": True, "rollout.stop": "x", "task.extract": "boxed"}.items():
        call = arguments(stored, "interrupted")
        with pytest.raises(fastgrpo.UserError, match=f"other settings:(?s:.*){key}"):
            fastgrpo.train(**call | {"settings": call["settings"] | {key: value}})
    for steps in (4, 5):
        fastgrpo.train(**arguments(stored, "interrupted") | {"steps": steps})
        assert load_config(run / "config.yaml").train.sampler_correction is correction


def test_every_newer_key_that_shapes_a_run_has_a_stored_value(stored):
    old = migrated(yaml_files.read_mapping(stored / "finished" / "config.yaml"))
    for section in ("model", "lora", "task", "prompt", "rollout", "train"):
        assert old[section].keys() == load_config().resolved()[section].keys()
