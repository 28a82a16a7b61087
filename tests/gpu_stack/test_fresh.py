"""Branches that need a process of their own: the GPU's model runner, and the families that Unsloth rewrites."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from fastgrpo import RunError
from fastgrpo.config import load_config
from tests import gradients
from tests.gpu_stack import fresh, runs
from tests.gpu_stack.runs import PROMPTS, ROUNDING, on, sampler_gap, sampling
from tests.tiny import make_model

_SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


def check_the_gpus_runner(model):
    from vllm.usage.usage_lib import is_usage_stats_enabled
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    with runs.open_backend(model) as backend:
        assert backend.model.vllm_engine.collective_rpc(lambda w: isinstance(w.model_runner, GPUModelRunner)) == [True]
        backend.free_bytes = lambda: 0  # so that the engine sleeps in between
        for seed in range(2):
            gradients.nudge(backend.trainable_parameters, 0.1, seed)
            groups = backend.sample(PROMPTS, replace(sampling(backend, samples=2), max_tokens=3))
            assert sampler_gap(backend, groups) < ROUNDING
        assert len({completion.ids for group in groups for completion in group}) == 4
    assert not is_usage_stats_enabled()
    assert "UNSLOTH_DISABLE_STATISTICS" in os.environ


def test_the_gpus_model_runner_follows_the_adapter(qwen, card_environment):
    """In the rig its Triton kernels are interpreted, which is too slow for the other tests."""
    fresh.run(check_the_gpus_runner, qwen, environment=card_environment | {"VLLM_USE_V2_MODEL_RUNNER": "1"})


def check_families(gemma, granite, folder):
    def gradient_error(model):
        config = load_config("gpu", None, runs.settings(model, model__vllm=False, model__gradient_checkpointing=True))
        with gradients.open_trainer(config, Path(folder)) as trainer:
            backend, scale = trainer.backend, trainer.accelerator.scaler
            assert (scale is None) == backend.model._unsloth_forced_float32 == (model == gemma)
            trainer.accelerator.scaler = None  # its first scale would overflow
            found, expected, _ = gradients.compare_gradients(trainer, gradients.make_groups(gradients.SIGNAL))
            assert backend._calls_decoder == (model == granite)
        return gradients.relative_error(found, expected)

    assert gradient_error(gemma) < 0.03
    # As a dry run does. Unsloth's forward then never reaches this architecture's class.
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(granite))
    assert gradient_error(granite) < 0.03
    with pytest.raises(RunError, match=r"(?s)cannot run it.*model\.vllm=false"):
        runs.open_backend(granite)


@on("t4")
def test_gemma_in_float32_and_granite_without_vllm(tiny, card_environment, tmp_path):
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128, "mamba_n_heads": 4}
    attention = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "logits_scaling": 4.0}
    granite = make_model(tmp_path / "granite", "granitemoehybrid", **_SHAPE, **dense, **attention)
    fresh.run(check_families, tiny("gemma3_text", **_SHAPE), granite, tmp_path, environment=card_environment)
