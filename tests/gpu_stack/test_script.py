"""An Unsloth script with only its import changed."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from fastgrpo import UserError
from tests.compat import scripts
from tests.gpu_stack import runs
from tests.gpu_stack.runs import ROUNDING, series
from tests.gradients import relative_error
from tests.two_devices import TwoDevices


@runs.on("l4")
def test_it_trains_on_its_own_engine_and_can_use_the_model_afterwards(card_environment, qwen, tmp_path):
    command = [sys.executable, Path(__file__).with_name("unsloth_script.py"), qwen]
    variables = card_environment | {"UNSLOTH_VLLM_NO_FLASHINFER": "1"}  # FlashInfer has no kernels for the rig
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    result = json.loads((tmp_path / "result.json").read_text())
    assert [line["step"] for line in result["history"] if "rewards/letters/mean" in line] == [1, 2, 3, 4]
    assert max(series(tmp_path / "outputs", "sampler_gap")) < ROUNDING
    assert result["history"][3]["kl"] > runs.KL_FAR / 4
    assert len(set(result["texts"])) == 2
    assert (tmp_path / "outputs" / "checkpoint-4" / "adapter_model.safetensors").is_file()
    assert max(series(tmp_path / "two_turns", "sampler_gap")) < ROUNDING
    assert min(series(tmp_path / "two_turns", "length")) > 10
    [plain], [penalised] = (series(tmp_path / name, "entropy") for name in ("plain", "penalised"))
    assert plain > 3 and penalised < plain / 2  # on the same weights, a penalty below 1 favours the tokens so far
    assert "sampler_gap" not in (tmp_path / "penalised" / "metrics.jsonl").read_text()


@runs.on("l4")
def test_an_embedding_that_unsloth_keeps_on_the_host(card, tiny, tmp_path, real_gpu):
    from unsloth import FastLanguageModel

    def trained(offload):
        untied = tiny("qwen2", hidden_size=128, num_attention_heads=2, num_key_value_heads=1, head_dim=64)
        model, tokenizer = FastLanguageModel.from_pretrained(
            str(untied), max_seq_length=64, load_in_4bit=False, offload_embedding=offload
        )
        model = FastLanguageModel.get_peft_model(model, r=8, random_state=0)
        embedding = model.get_input_embeddings()
        assert hasattr(embedding, "_unsloth_offload_hooks_installed") == offload
        embedding.weight.is_on_host = offload
        given = {"processing_class": tokenizer, "peft_config": None}
        shape = {"max_steps": 2, "max_completion_length": 4, "num_iterations": 2, "use_cpu": not real_gpu}
        loss = {"beta": 0.1, "delta": 1.5, "entropy_coef": 0.1, "top_entropy_quantile": 0.5, "bf16": True}
        with pytest.raises(UserError, match="sync_ref_model needs"):  # so Unsloth has not lost the setting
            scripts.make(model, tmp_path, trainer=given, sync_ref_model=True, **shape | loss)
        trainer = scripts.make(model, tmp_path / str(offload), trainer=given, **shape | loss)
        start = scripts.weights(trainer)
        trainer.train()
        assert "entropy_coef" in trainer.state.log_history[0]
        assert not offload or embedding.weight.device.type == "cpu"
        return scripts.weights(trainer) - start

    with nullcontext() if real_gpu else TwoDevices():
        offloaded = trained(offload=True)
    assert offloaded.any() and relative_error(offloaded, trained(offload=False)) < 0.05
