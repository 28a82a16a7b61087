"""`train` and `eval --adapter` on the Unsloth backend, one after the other in one process."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

import fastgrpo
from fastgrpo.backends.samplers import EngineSampler, GenerateSampler
from fastgrpo.backends.unsloth import UnslothBackend
from fastgrpo.cli import app
from fastgrpo.core.textfiles import read_records
from tests.gpu_stack import runs
from tests.gpu_stack.runs import ROUNDING, assert_rollouts_follow_the_weights, completions, flags, series

_RUN = {"eval__every": 3, "train__save_every": 3, "train__schedule": "linear", **runs.SAMPLING_AHEAD}
_IN_PLAIN_PEFT = """
import json, sys, torch
from peft import AutoPeftModelForCausalLM
model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
assert "unsloth" not in sys.modules and "fastgrpo" not in sys.modules
ids = torch.tensor([json.loads(sys.argv[2])])
print(model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist())
"""


@pytest.fixture(scope="module", autouse=True)
def _full_card():
    """Standby and gradient checkpointing come on only when memory is short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(UnslothBackend, "free_bytes", lambda _: 0)
        yield


@pytest.fixture(scope="module")
def run(qwen, tmp_path_factory):
    """The GPU recipe as it ships: 4-bit, sampling ahead, vLLM in standby, 8-bit AdamW."""
    output = tmp_path_factory.mktemp("outputs") / "chain_sum"
    arguments = ["train", *flags(qwen, **_RUN), "--output", str(output)]
    app(arguments, standalone_mode=False)
    return output


def test_rollouts_follow_the_updated_weights(run):
    assert_rollouts_follow_the_weights(run)


@runs.on("l4")
def test_a_run_with_every_option_for_speed_follows_the_weights_too(qwen, card, tmp_path):
    options = {"rollout__overlap": 2, "rollout__steps_ahead": 2, "model__share_prompts": True, "eval__size": 0}
    result = fastgrpo.train("gpu", output=tmp_path / "run", settings=runs.settings(qwen, **options))
    assert_rollouts_follow_the_weights(result.output)


def test_unsloths_loop_lets_us_check_every_gradient(run):
    assert len(series(run, "skipped_steps")) == 6


def test_stopping_at_the_closing_tag_is_no_truncation(run):
    rollouts = read_records(run / "rollouts.jsonl")
    closed = [rollout for rollout in rollouts if rollout["completion"].endswith("</answer>")]
    assert any(rollout["tokens"] < runs.MAX_TOKENS for rollout in closed)
    assert not any(rollout["truncated"] for rollout in closed)
    assert {rollout["tokens"] for rollout in rollouts if rollout["truncated"]} == {runs.MAX_TOKENS}


def test_the_adapter_is_float32_and_names_our_model(run, qwen):
    assert {tensor.dtype for tensor in load_file(run / "adapter_model.safetensors").values()} == {torch.float32}
    assert json.loads((run / "adapter_config.json").read_text())["base_model_name_or_path"] == str(qwen)


def test_evaluation_uses_the_saved_adapter_and_outlives_a_failed_shutdown(run, cli, tmp_path, monkeypatch):
    close_sampler = EngineSampler.close

    def fail():
        raise RuntimeError("an illegal memory access")

    def close_and_fail(sampler):
        close_sampler(sampler)
        fail()

    monkeypatch.setattr(torch.compiler, "reset", fail)
    monkeypatch.setattr(EngineSampler, "close", close_and_fail)
    ended = cli("eval", "--adapter", run.parent, "--json", "--output", tmp_path)
    assert ended.returncode == 0, ended.stderr
    (problems,) = tmp_path.glob("*/eval_problems.jsonl")
    for policy in ("base", "trained"):
        assert completions(problems, policy) == completions(run / "eval_problems.jsonl", policy)
    assert completions(problems, "trained") != completions(problems, "base")
    assert '"chain_sum"' in ended.stdout
    assert "did not shut down" in ended.stderr


def test_a_starting_adapter_is_the_reference(run, qwen, cli, tmp_path):
    """This is also the second training in the process, and without standby the prefix cache lives on."""
    more = {"model__adapter": str(run), "model__standby": False, "train__beta": 0.01, "eval__size": 0}
    ended = cli("train", *flags(qwen, train__steps=3, **more), "--output", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert series(tmp_path, "entropy")[0] != series(run, "entropy")[0]  # the same seed, but other weights
    assert series(tmp_path, "kl")[0] < 1e-6 < series(tmp_path, "kl")[-1]
    assert max(series(tmp_path, "sampler_gap")) < ROUNDING


def test_an_interrupted_run_ends_like_one_left_alone(run, qwen, tmp_path, real_gpu):
    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                signal.raise_signal(signal.SIGINT)

    settings = runs.settings(qwen, **_RUN)
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train("gpu", output=tmp_path, settings=settings, callbacks=[Interrupt()])
    assert series(tmp_path, "step") == [1, 2, 3, 4]
    fastgrpo.train("gpu", output=tmp_path, settings=settings)
    assert series(tmp_path, "step") == series(run, "step")
    assert series(tmp_path, "learning_rate") == series(run, "learning_rate")
    assert_rollouts_follow_the_weights(tmp_path)
    assert series(tmp_path, "kl")[-1] > runs.KL_FAR  # the weights came back, and the reference did not move
    if not real_gpu:  # GPU kernels add in no fixed order
        assert read_records(tmp_path / "rollouts.jsonl") == read_records(run / "rollouts.jsonl")
        resumed, alone = (load_file(folder / "adapter_model.safetensors") for folder in (tmp_path, run))
        assert all(torch.equal(resumed[name], alone[name]) for name in alone)


def test_training_without_vllm(qwen, cli, tmp_path, monkeypatch):
    """With a KL penalty, every step measures the KL and the gap, whether or not it has signal."""
    modes, generate = [], GenerateSampler._generate

    def noting_the_mode(sampler, *arguments):
        modes.append(sampler._backend.model._unsloth_offload_embedding_mode)
        return generate(sampler, *arguments)

    monkeypatch.setattr(GenerateSampler, "_generate", noting_the_mode)
    ended = cli(
        "train",
        *flags(qwen, model__vllm=False, train__steps=3, train__beta=0.01, eval__temperature=1),
        "--output",
        tmp_path,
    )
    assert ended.returncode == 0, ended.stderr
    assert_rollouts_follow_the_weights(tmp_path)
    problems = tmp_path / "eval_problems.jsonl"
    assert completions(problems, "trained") != completions(problems, "base")
    assert set(modes) == {False}, "on a tight card Unsloth would move the embedding to the CPU"


def test_a_16_bit_run_gives_an_adapter_that_plain_peft_agrees_with(qwen, tmp_path):
    ids, seen = list(runs.PROMPTS[0]), {}

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            seen["base"] = [weight.clone() for weight in model.parameters() if not weight.requires_grad]

        @torch.no_grad()
        def on_train_end(self, args, state, control, model, **_):
            frozen = [weight for weight in model.parameters() if not weight.requires_grad]
            seen["is_unchanged"] = all(map(torch.equal, frozen, seen["base"]))
            logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
            seen["logprobs"] = logits[0, :-1].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu()

    settings = runs.settings(qwen, model__load_in_4bit=False, train__steps=4, eval__size=0)
    fastgrpo.train("gpu", output=tmp_path, settings=settings, callbacks=[Watch()])
    assert_rollouts_follow_the_weights(tmp_path)
    assert seen["is_unchanged"]
    command = [sys.executable, "-c", _IN_PLAIN_PEFT, tmp_path, json.dumps(ids)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (torch.tensor(json.loads(printed.splitlines()[-1])) - seen["logprobs"]).abs().mean() < ROUNDING


def test_an_engine_that_cannot_start_names_the_reason_and_the_setting(qwen, cli, tmp_path):
    ended = cli("train", *flags(qwen, lora__rank=4096), "--output", tmp_path)
    assert ended.returncode == 1
    assert "does not support LoRA ranks of 4096" in ended.stderr
    assert "model.vllm=false" in ended.stderr
    assert series(tmp_path, "step") == []


def test_a_gpu_too_old_for_vllm_is_no_silent_fall_back(qwen, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (6, 1))
    ended = cli("train", *flags(qwen), "--output", tmp_path)
    assert ended.returncode == 1
    assert "does not support this GPU. Set model.vllm=false" in ended.stderr
