"""On the same rollouts, whole runs end with stock TRL's weights and logs."""

import random
from dataclasses import dataclass, fields

import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fastgrpo
from fastgrpo import objectives
from fastgrpo.compat import batches
from fastgrpo.compat import fields as known
from fastgrpo.compat.settings import AVERAGES
from fastgrpo.core.records import Completion
from tests.compat.scripts import arbitrary, dataset, length, make, record_turns, stock, weights
from tests.episodes.plays import add, call
from tests.gradients import relative_error
from tests.samplers import scripted_stream
from tests.tiny import make_model, real_template

# With plain SGD, the weights move by the gradient itself.
SGD = {"optim": "sgd", "learning_rate": 2.0, "max_grad_norm": 0.0, "gradient_checkpointing": False}
OWN_VALUES = ("entropy", "step_time", "runtime", "per_second", "total_flos")


@pytest.fixture(autouse=True)
def unshuffled(monkeypatch):
    """The two shuffle a batch's rows into micro-batches with different random numbers."""
    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda rows: rows)
    monkeypatch.setattr(batches.random.Random, "shuffle", lambda *_: None)


def assert_same_run(ours, make_theirs):
    start, calls = weights(ours), record_turns(ours)
    ours.train()
    theirs = make_theirs(stock(calls))
    assert torch.equal(weights(theirs), start)
    theirs.train()
    assert not calls
    assert relative_error(weights(ours) - start, weights(theirs) - start) < 2e-3
    assert len(ours.state.log_history) == len(theirs.state.log_history)
    for own, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert own.keys() == expected.keys()
        for name in (name for name in own if not name.endswith(OWN_VALUES)):
            # TRL takes the mean of its micro-batches' means, and we take that of all the tokens.
            is_mean_of_means = ours.args.gradient_accumulation_steps > 1 and (name == "kl" or "clip_ratio" in name)
            if not is_mean_of_means:
                assert own[name] == pytest.approx(expected[name], rel=5e-3, abs=2e-5), name


def compare(model, tmp_path, **more):
    assert_same_run(
        make(model, tmp_path / "ours", **SGD | more), lambda kind: make(model, tmp_path / "theirs", kind, **SGD | more)
    )


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", AVERAGES)
def test_each_loss_type(model, tmp_path, loss_type, level):
    """Every second step is off-policy, so that clipping and the KL's ratio count."""
    shape = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 4}
    clipping = {"epsilon": 0.02, "epsilon_high": 1.02 if loss_type == "cispo" else 0.03}
    rate = {"learning_rate": 0.3} if loss_type == "luspo" else {}
    compare(model, tmp_path, loss_type=loss_type, importance_sampling_level=level, beta=0.2, **shape | clipping | rate)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"chat": True, "temperature": 0.7, "mask_truncated_completions": True, "scale_rewards": "batch"},
        {
            "steps_per_generation": 2,
            "num_iterations": 2,
            "max_steps": 6,
            "scale_rewards": False,
            "epsilon": 0.02,
            "beta": 0.1,
        },
        {"beta": 0.5, "use_bias_correction_kl": False, "shuffle_dataset": False, "max_grad_norm": 0.01},
        {"trainer": {"reward_funcs": [arbitrary, length]}, "reward_weights": [1, -0.3], "logging_steps": 3},
        {"max_steps": -1, "num_train_epochs": 1.5, "logging_strategy": "epoch", "seed": 3},
        {"trainer": {"peft_config": None}, "learning_rate": 0.02, "beta": 0.1},
        {"optim": "adamw_torch", "learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.5, "warmup_steps": 1},
        {
            "trainer": {"eval_dataset": dataset().select(range(2))},
            "eval_strategy": "steps",
            "eval_steps": 2,
            "beta": 0.1,
        },
        {"trainer": {"train_dataset": dataset().to_iterable_dataset()}},
    ],
    ids=["defaults", "chat", "ahead", "kl", "weights", "epochs", "whole model", "adam", "evaluation", "stream"],
)
def test_settings_have_trls_meaning(model, tmp_path, more):
    compare(model, tmp_path, **more)


def test_a_reward_model(model, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).float().save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "judge")
    compare(model, tmp_path, chat=True, trainer={"reward_funcs": str(tmp_path / "judge")})


class Tally:
    def reset(self, number, **row):
        self.total = number
        return f" Begin at {number}."

    def raise_by(self, amount: int) -> int:
        """Raise the total.

        Args:
            amount: By how much.
        """
        self.total += amount
        return self.total

    def get_reward(self):
        return float(self.total % 3)


def test_tools_and_an_environment(tmp_path):
    model = make_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = real_template("qwen2_5")
    tokenizer.save_pretrained(model)
    seen = []

    def watch(completions, environments, **kwargs):
        seen.append((completions, [each.total for each in environments]))
        return length(completions)

    def build(kind=None):
        given = {"tools": [add], "environment_factory": Tally, "reward_funcs": [watch]}
        limits = {"max_completion_length": 600, "max_tool_calling_iterations": 2, "max_steps": 2}
        return make(model, tmp_path / str(bool(kind)), kind, chat=True, trainer=given, **SGD | limits)

    texts = ["No.", call("add", a=1, b=2), call("raise_by", amount=1), call("nothing"), "<tool_call>{</tool_call>"]
    chooser, ours = random.Random(0), build()

    def scripted(requests):
        turns = (tuple(tokenizer.encode(chooser.choice(texts) + "<|im_end|>")) for _ in requests)
        return [Completion(ids, (-1.0,) * len(ids), False) for ids in turns]

    ours.backend.stream = lambda sampling: scripted_stream(scripted, sampling)
    assert_same_run(ours, build)
    contents = [[[[m["role"], m.get("tool_calls")] for m in each] for each in batch] for batch, _ in seen]
    assert contents[:2] == contents[2:] and [totals for _, totals in seen[:2]] == [totals for _, totals in seen[2:]]


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_each_correction_for_vllm(model, tmp_path, mode):
    bounds = {"vllm_importance_sampling_clip_min": 0.5, "vllm_importance_sampling_clip_max": 2.0}
    algorithm = make(model, tmp_path, vllm_importance_sampling_mode=mode, **bounds).algorithm
    expected = {
        "token_truncate": [[1.5, 2.0], [0.5, 2.0]],
        "token_mask": [[1.5, 0.0], [0.0, 0.0]],
        "sequence_truncate": [[2.0], [0.75]],
        "sequence_mask": [[0.0], [0.75]],
    }
    ratios = torch.tensor([[1.5, 3.0], [0.25, 3.0]])
    found = objectives.sampler_weights(ratios.log(), torch.zeros(2, 2), ratios > 0, algorithm)
    assert torch.allclose(found, torch.tensor(expected[mode]))


# The fields that are refused unless they have their defaults.
REFUSED = """
    vllm_structured_outputs_regex delta sync_ref_model
    top_entropy_quantile entropy_coef use_adaptive_entropy off_policy_mask_threshold cast_lm_head_to_fp32
    neftune_noise_alpha bf16_full_eval fp16_full_eval auto_find_batch_size include_num_input_tokens_seen
    save_only_model ignore_data_skip remove_unused_columns log_completions_hub_repo deepspeed parallelism_config
""".split()  # noqa: SIM905


def test_every_field_is_honoured_without_effect_or_refused():
    kinds = [known.HONOURED, known.NO_EFFECT, known.LIMITED.keys(), REFUSED]
    listed = sorted(name for kind in kinds for name in kind)
    unsloths = ["max_seq_length", "vllm_sampling_params", *(name for name in listed if name.startswith("unsloth_"))]
    assert listed == sorted([*(each.name for each in fields(fastgrpo.GRPOConfig)), *unsloths])


BEYOND = {
    "loss_type": "sapo",
    "scale_rewards": "other",
    "importance_sampling_level": "sequence_token",
    "vllm_importance_sampling_mode": "token_mask",
    "gradient_accumulation_steps": 3,
    "generation_kwargs": {"num_beams": 2},
    "optim": "lomo",
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "hub_strategy": "all_checkpoints",
    "fsdp_config": {},
}


@pytest.mark.parametrize("name", sorted({*REFUSED, *known.LIMITED} - {"vllm_sampling_params"}))
def test_what_is_refused_is_named_before_the_model_loads(tmp_path, name):
    args = fastgrpo.GRPOConfig(str(tmp_path), use_cpu=True, importance_sampling_level="sequence")
    known.check(args)
    vars(args).update({name: BEYOND.get(name, 0.5)}, **{"fsdp": True} if name == "fsdp_config" else {})
    with pytest.raises(fastgrpo.UserError, match=f"\n  {name}="):
        fastgrpo.GRPOTrainer("no/model", arbitrary, args, dataset())


def test_a_field_of_a_later_release_is_refused_and_a_scripts_own_is_not(tmp_path, monkeypatch):
    @dataclass
    class Own(fastgrpo.GRPOConfig):
        colour: str = "red"

    known.check(Own(str(tmp_path), use_cpu=True, colour="blue", top_k=3))
    monkeypatch.setattr(known, "HONOURED", known.HONOURED - {"top_k"})
    with pytest.raises(fastgrpo.UserError, match="top_k=3"):
        known.check(Own(str(tmp_path), use_cpu=True, top_k=3))


def test_fields_without_effect_have_none(model, tmp_path):
    """Each is set to another value, after the config's own checks."""
    plain, changed = (make(model, tmp_path / name) for name in ("plain", "changed"))
    defaults = {each.name: each.default for each in fields(changed.args)}
    for name in known.NO_EFFECT & defaults.keys():
        setattr(changed.args, name, not defaults[name] if isinstance(defaults[name], bool) else 7)
    plain.train()
    changed.train()
    assert torch.equal(weights(plain), weights(changed))
