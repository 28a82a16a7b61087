"""What depends on the card: FlashInfer on an H100, float16 on a T4, bfloat16 and vLLM's slots on an L4."""

import functools
from contextlib import nullcontext

import pytest
import torch

from fastgrpo.config import load_config
from tests import gradients
from tests.gpu_stack import runs
from tests.gpu_stack.runs import PROMPTS, ROUNDING, on, sampler_gap, sampling
from tests.two_devices import TwoDevices


@pytest.fixture
def rig_only(real_gpu):
    if real_gpu:
        pytest.skip("this checks the rig")


@on("l4")
def test_bfloat16_with_a_slot_for_each_row_and_every_tensor_on_its_device(card, qwen, tmp_path, real_gpu):
    settings = runs.settings(qwen, rollout__prompts_per_step=32, train__beta=0.3)
    devices = nullcontext() if real_gpu else TwoDevices()
    with devices, gradients.open_trainer(load_config("gpu", None, settings), tmp_path) as trainer:
        backend = trainer.backend
        assert (backend.dtype, trainer.args.bf16, trainer.accelerator.scaler) == (torch.bfloat16, True, None)
        assert backend.model.vllm_engine.llm_engine.vllm_config.scheduler_config.max_num_seqs >= 32 * 8
        found, expected, _ = gradients.compare_gradients(trainer, gradients.make_groups(gradients.SIGNAL))
        assert gradients.relative_error(found, expected) < 0.05
        assert sampler_gap(backend, backend.sample(PROMPTS, sampling(backend))) < ROUNDING


@on("h100")
def test_vllm_starts_on_an_h100_after_it_has_seen_flashinfer(card, qwen, rig_only):
    from unsloth_zoo import vllm_utils
    from vllm.utils.flashinfer import has_flashinfer

    vllm_utils._unblock_flashinfer_import()  # as in a new process
    has_flashinfer.cache_clear()
    assert has_flashinfer()
    with runs.open_backend(qwen) as backend:
        assert sampler_gap(backend, backend.sample(PROMPTS, sampling(backend))) < ROUNDING


@on("t4")
def test_a_bfloat16_checkpoint_is_in_float16_before_vllm_compiles_its_4_bit_layers(card, qwen, monkeypatch):
    from vllm import LLM

    start, dtypes = LLM.__init__, set()

    def start_and_look(llm, *arguments, **named):
        start(llm, *arguments, **named)
        (weights,) = llm.apply_model(lambda model: list(model.parameters()))
        dtypes.update(state.dtype for each in weights for state in getattr(each, "bnb_quant_state", {}).values())

    monkeypatch.setattr(LLM, "__init__", functools.wraps(start)(start_and_look))
    with runs.open_backend(qwen):
        assert dtypes == {torch.float16}
