"""On the same rollouts, whole runs end with stock TRL's weights and logs."""

import random
from dataclasses import dataclass, fields, replace
from unittest.mock import patch

import pytest
import torch
import trl
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

import fastgrpo
from fastgrpo import objectives
from fastgrpo.compat import batches, settings
from fastgrpo.compat import fields as known
from fastgrpo.compat.settings import AVERAGES
from fastgrpo.core.records import Completion, Request
from tests.compat.scripts import arbitrary, dataset, length, make, record_turns, stock, weights
from tests.episodes.plays import add, call
from tests.gradients import relative_error
from tests.samplers import scripted_stream
from tests.tiny import make_model, real_template

# With plain SGD, the weights move by the gradient itself.
SGD = {"optim": "sgd", "learning_rate": 2.0, "max_grad_norm": 0.0, "gradient_checkpointing": False}
OWN_VALUES = ("entropy", "step_time", "runtime", "per_second", "total_flos")
MEANS = ("kl", "clip_ratio", "cispo_clip_ratio", "eval_clip_ratio")


@pytest.fixture(autouse=True)
def unshuffled(monkeypatch):
    """The two shuffle a batch's rows into micro-batches with different random numbers."""
    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda rows: rows)
    monkeypatch.setattr(batches.random.Random, "shuffle", lambda *_: None)


def assert_same_run(ours, make_theirs, own_values=OWN_VALUES):
    start, calls = weights(ours), record_turns(ours)
    ours.train()
    theirs = make_theirs(stock(calls))
    assert torch.equal(weights(theirs), start)
    theirs.train()
    assert not calls
    assert relative_error(weights(ours) - start, weights(theirs) - start) < 2e-3
    assert len(ours.state.log_history) == len(theirs.state.log_history)
    for own, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert own.keys() == {name for name in expected if not name.startswith("sampling/")}
        for name in (name for name in own if not name.endswith(own_values)):
            # TRL takes the mean of its micro-batches' means, and we take that of all the tokens.
            is_mean_of_means = ours.args.gradient_accumulation_steps > 1 and name.startswith(MEANS)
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


class PlainHead:
    """Stands in for TRL's kernel, which needs a GPU. Around it, TRL's own forward pass finds the router loss."""

    @staticmethod
    def apply(hidden, weight, bias, labels, temperature, *_):
        logprobs = (torch.nn.functional.linear(hidden, weight, bias) / temperature).log_softmax(-1)
        return logprobs.gather(1, labels[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1), None, None, None


def compare_change(model, tmp_path, change, common, prepare=lambda trainer: None):
    """Compare a run under `change` with TRL's, and see that it ends far from a run without the change."""

    def build(name, kind=None, **more):
        trainer = make(model, tmp_path / name, kind, **SGD | dict(common) | more)
        prepare(trainer)
        return trainer

    def build_theirs(kind):
        del kind._get_per_token_logps_and_entropies
        return build("theirs", kind, **change)

    plain = build("plain")
    plain.train()
    ours = build("ours", **change)
    ours.backend.micro_batch_tokens = 40  # ours then cut across TRL's, and share stems
    start = weights(ours)
    has_entropies = ours.algorithm.entropy_coef is not None or ours.algorithm.top_entropy_share < 1
    is_exact = has_entropies and ours.args.gradient_accumulation_steps == 1
    with patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", PlainHead):
        assert_same_run(ours, build_theirs, OWN_VALUES[1:] if is_exact else OWN_VALUES)
    assert relative_error(weights(plain) - start, weights(ours) - start) > 0.02
    return ours


# A change cannot alter these runs' rollouts: they are sampled before it has any effect.
ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 1}
OFF_POLICY = ACCUMULATED | {"steps_per_generation": 4, "num_iterations": 2, "max_steps": 4}
SEQUENCE = {"importance_sampling_level": "sequence", "loss_type": "grpo"}
WHOLE = {"trainer": {"peft_config": None}, "learning_rate": 0.02}
SAPO = {"sapo_temperature_pos": 4.0, "sapo_temperature_neg": 9.0}
VESPO = {"vespo_k_pos": 1.0, "vespo_lambda_pos": 0.5, "vespo_k_neg": 0.3, "vespo_lambda_neg": 1.5}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef_delta": 0.5, "entropy_coef_max": 1.2, "entropy_coef_min": 0.1}
CHANGES = {
    "sapo": (SAPO, OFF_POLICY | {"loss_type": "sapo"}),
    "vespo": (VESPO, OFF_POLICY | {"loss_type": "vespo", "mask_truncated_completions": True}),
    "delta": ({"delta": 1.05}, OFF_POLICY | {"epsilon": 0.03}),
    "delta within the bounds": ({"delta": 1.02}, {"num_iterations": 3}),
    "off-policy mask": ({"off_policy_mask_threshold": 0.02}, OFF_POLICY | {"beta": 0.1}),
    "bonus": ({"entropy_coef": 0.5}, ACCUMULATED | {"temperature": 0.7, "mask_truncated_completions": True}),
    "bonus through a trained head": ({"entropy_coef": 0.5}, WHOLE | {"max_steps": 1, "loss_type": "grpo"}),
    "entropy mask": ({"top_entropy_quantile": 0.3}, ACCUMULATED | {"beta": 0.1}),
    "entropy mask with one ratio": ({"top_entropy_quantile": 0.3}, OFF_POLICY | SEQUENCE),
    "all masks and the bonus": (
        {"top_entropy_quantile": 0.6, "entropy_coef": 0.3, "off_policy_mask_threshold": 0.02},
        OFF_POLICY | SEQUENCE | SAPO | {"loss_type": "sapo", "beta": 0.1},
    ),
    "evaluation": (
        {"top_entropy_quantile": 0.5, "entropy_coef": 0.3},
        {"trainer": {"eval_dataset": dataset().select(range(2))}, "eval_strategy": "steps", "max_steps": 1},
    ),
    "synced reference": (
        {"sync_ref_model": True, "ref_model_sync_steps": 3, "ref_model_mixup_alpha": 0.8},
        OFF_POLICY | WHOLE | {"beta": 2.0, "max_steps": 6},  # the sync comes while a batch waits, and before a call
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_to_the_loss(model, tmp_path, name):
    compare_change(model, tmp_path, *CHANGES[name])


def test_the_adaptive_bonus_rises_below_its_target_and_falls_above_it(model, tmp_path):
    change = ADAPTIVE | {"entropy_target": 5.25}
    common = OFF_POLICY | {"num_iterations": 3, "max_steps": 6, "top_entropy_quantile": 0.8}
    ours = compare_change(model, tmp_path, change, common)
    coefficients = [line["entropy_coef"] for line in ours.state.log_history[:-1]]
    assert coefficients == pytest.approx([0.5, 1.0, 1.2, 0.7, 0.2, 0.1])


def make_experts(folder, model):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 2.0}
    GenerationConfig.from_pretrained(model).save_pretrained(make_model(folder, "qwen3_moe", **shape))
    return folder


@pytest.mark.parametrize("path", ["shared", "plain", "checkpointed", "whole"])
def test_the_router_loss_that_trl_adds_by_default(model, tmp_path, path):
    experts = make_experts(tmp_path / "experts", model)
    common = ACCUMULATED | {"router_aux_loss_coef": 0.0, "mask_truncated_completions": True}
    common |= {"trainer": {"peft_config": LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")}}
    if path == "plain":
        common |= {"model_init_kwargs": {"attn_implementation": "eager"}, "entropy_coef": 0.1}
    if path == "whole":
        common |= WHOLE | {"beta": 0.1, "num_iterations": 2, "max_steps": 2}

    def prepare(trainer):
        if path == "checkpointed" and hasattr(trainer, "backend"):
            assert trainer.backend.start_checkpointing()

    change = {"router_aux_loss_coef": 3.0 if path == "whole" else None}
    ours = compare_change(experts, tmp_path, change, common, prepare)
    assert ours.backend.shares_prefixes == (path != "plain")


@pytest.mark.parametrize(
    "common",
    [
        {"loss_type": "vespo", "vllm_importance_sampling_mode": "token_truncate"},
        SEQUENCE | {"vllm_importance_sampling_mode": "token_mask", "top_entropy_quantile": 0.5},
    ],
    ids=["vespo", "one ratio"],
)
def test_with_a_sampler_whose_log_probs_are_off(model, tmp_path, monkeypatch, common):
    add, algorithm, sampled = Request.add, settings.algorithm, {}

    def add_with_errors(self, tokens, logprobs, version):
        add(self, tokens, [value + (token % 5 - 2) / 5 for token, value in zip(tokens, logprobs, strict=True)], version)
        sampled[self.prompt, tuple(self.tokens)] = self.logprobs

    def as_with_vllm(trainer):
        if isinstance(trainer, fastgrpo.GRPOTrainer):
            return
        generate = trainer._generate_single_turn

        def with_logprobs(prompts, *others):
            completions, _ = generate(prompts, *others)
            return completions, [sampled[tuple(p), tuple(c)] for p, c in zip(prompts, completions, strict=True)]

        trainer.use_vllm, trainer._generate_single_turn = True, with_logprobs

    vllm = {"sampler_correction": True, "drifts_from_sampler": True}
    monkeypatch.setattr(Request, "add", add_with_errors)
    monkeypatch.setattr(settings, "algorithm", lambda trainer: replace(algorithm(trainer), **vllm))
    common = ACCUMULATED | common | {"vllm_importance_sampling_clip_max": 1.3}
    compare_change(model, tmp_path, {"off_policy_mask_threshold": 0.01}, common, as_with_vllm)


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
    vllm_structured_outputs_regex cast_lm_head_to_fp32 neftune_noise_alpha bf16_full_eval fp16_full_eval
    auto_find_batch_size include_num_input_tokens_seen save_only_model ignore_data_skip remove_unused_columns
    log_completions_hub_repo deepspeed parallelism_config
""".split()  # noqa: SIM905


def test_every_field_is_honoured_without_effect_or_refused():
    kinds = [known.HONOURED, known.NO_EFFECT, known.LIMITED.keys(), REFUSED]
    listed = sorted(name for kind in kinds for name in kind)
    unsloths = ["max_seq_length", "vllm_sampling_params", *(name for name in listed if name.startswith("unsloth_"))]
    assert listed == sorted([*(each.name for each in fields(fastgrpo.GRPOConfig)), *unsloths])


BEYOND = {
    "loss_type": "other",
    "scale_rewards": "other",
    "importance_sampling_level": "sequence_token",
    "vllm_importance_sampling_mode": "other",
    "sapo_temperature_pos": 0.0,
    "sapo_temperature_neg": -1.0,
    "top_entropy_quantile": -0.1,
    "ref_model_sync_steps": 0,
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
