"""Products in bfloat16 on a CPU. Every test runs on any processor: one without the units rounds in the same way."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

import fastgrpo
from fastgrpo import backends
from fastgrpo.backends.matmul import bfloat16_forwards
from fastgrpo.config import load_config
from fastgrpo.core import hardware
from fastgrpo.core.records import Sampling
from fastgrpo.evaluation.plan import plan_evaluation
from fastgrpo.runs.folder import RunFolder
from tests import gradients
from tests.resume.rig import Crash, During, crash, outcome, table_settings
from tests.tiny import quick_settings

PATHS = [
    pytest.param({}, id="shared"),
    pytest.param({"model__gradient_checkpointing": True}, id="checkpointed"),
    pytest.param({"lora__targets": ["v_proj"]}, id="one sibling adapted"),
    pytest.param({"model__attention": "eager"}, id="plain"),
]
# float32 is within the first of the plain computation, and bfloat16 between the two.
EXACT, ROUNDED = 1e-4, 0.03


@pytest.fixture
def units(monkeypatch):
    """Call it to say whether the processor has bfloat16 units."""
    return lambda present: monkeypatch.setattr(hardware, "has_bfloat16_units", lambda: present)


def mixed_config(model, **more):
    return load_config("cpu", None, quick_settings(model, model__dtype="bfloat16-mixed", **more))


@pytest.mark.parametrize("path", PATHS)
def test_the_gradient_is_the_float32_one_but_for_rounding(tiny, tmp_path, path):
    config = mixed_config(tiny(), train__micro_batch_tokens=30, **path)
    with gradients.open_trainer(config, tmp_path) as trainer:
        backend, groups = trainer.backend, gradients.make_groups(gradients.SIGNAL)
        found, _, _ = gradients.compare_gradients(trainer, groups)
        expected = gradients.gradient_of(backend, gradients.plain_loss(trainer, groups, None, None))
        assert {parameter.dtype for parameter in backend.model.parameters()} == {torch.float32}
        assert trainer.algorithm.sampler_correction
    assert EXACT < gradients.relative_error(found, expected) < ROUNDED


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("trained", [True, False])
def test_samples_follow_the_float32_model_but_for_rounding(tiny, path, trained):
    prompt, sampling = (5, 6, 7, 1), Sampling(samples=4, max_tokens=8, temperature=1.0, seed=1, stop_ids=frozenset())
    found = {}
    for dtype in ("bfloat16-mixed", "float32"):
        config = mixed_config(tiny(), **path).updated("model", dtype=dtype)
        with closing(backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True)) as backend:
            if trained or dtype != "float32":
                gradients.nudge(backend.trainable_parameters, 0.05)
            [completions] = found.setdefault("samples", backend.sample([prompt], replace(sampling, trained=trained)))
            exact = torch.zeros(4, 8)
            for rows, logprobs in backend.logprobs([gradients.row_of(prompt, each.ids) for each in completions], 1.0):
                exact[rows] = logprobs.detach()
    sampled = torch.tensor([each.logprobs for each in completions])
    assert EXACT < (sampled - exact).abs().mean() < ROUNDED


@pytest.mark.parametrize("has_kernels", [True, False])
def test_siblings_give_their_own_outputs_whatever_they_are_asked(monkeypatch, has_kernels):
    if not has_kernels:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(8, width) for name, width in (("q_proj", 8), ("k_proj", 4), ("v_proj", 4))}
    model = torch.nn.ModuleDict(layers).requires_grad_(False)
    forwards = bfloat16_forwards(model, list(layers.values()))
    first, second = torch.randn(2, 3, 8)
    for name, inputs in [("q_proj", first), ("k_proj", first), ("v_proj", second), ("v_proj", first)]:
        layer = layers[name]
        product = inputs.bfloat16().double() @ layer.weight.bfloat16().double().T
        torch.testing.assert_close(forwards[layer](inputs), product.bfloat16().float() + layer.bias)


@pytest.mark.parametrize(
    ("present", "settings", "expected"),
    [
        (True, {}, "bfloat16-mixed"),
        (False, {}, "float32"),
        (True, {"model.dtype": "float32"}, "float32"),
        (True, {"model.load_in_4bit": True}, "float32"),
        (True, {"model.full_finetuning": True}, "float32"),
    ],
)
def test_auto_follows_the_processor(units, present, settings, expected):
    units(present)
    assert load_config("cpu", None, settings).model.cpu_dtype == expected


@pytest.mark.parametrize("began_with_units", [True, False])
def test_a_run_keeps_its_precision_on_another_processor(tiny, tmp_path, units, began_with_units):
    settings = table_settings(tiny(), model__dtype="auto", rollout__steps_ahead=2)
    units(began_with_units)
    whole = fastgrpo.train(output=tmp_path / "whole", settings=settings)
    with pytest.raises(Crash):
        fastgrpo.train(output=tmp_path / "run", settings=settings, callbacks=[During(4, crash)])
    units(not began_with_units)
    resumed = fastgrpo.train(output=tmp_path / "run", settings=settings)
    assert outcome(resumed.output) == outcome(whole.output)
    assert RunFolder(resumed.output).load_config().model == RunFolder(whole.output).load_config().model
    evaluated = plan_evaluation(resumed.output, None, None, {}).config.model.cpu_dtype
    assert evaluated == ("bfloat16-mixed" if began_with_units else "float32")
    restarted = fastgrpo.train(output=tmp_path / "run", settings=settings, restart=True)
    assert outcome(restarted.output)["weights"] != outcome(whole.output)["weights"]
