"""A script's `rollout_func`, repetition penalty and reward aggregation, against stock TRL and transformers."""

import random
from dataclasses import dataclass, replace
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
import trl
from transformers import RepetitionPenaltyLogitsProcessor

import fastgrpo
from fastgrpo.backends import draws
from fastgrpo.backends.sampler import requests_for
from fastgrpo.backends.samplers import DecodeSampler, GenerateSampler, decode
from fastgrpo.compat import generation
from fastgrpo.core.textfiles import read_records
from tests.compat.scripts import arbitrary, arguments, dataset, length, make, record_turns, weights
from tests.compat.test_against_trl import SGD, PlainHead, assert_same_run, compare, make_experts, unshuffled  # noqa: F401
from tests.compat.test_loss_settings import ON_ATTENTION
from tests.core.test_sampling import SAMPLING, load, make_prompts

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}


def sometimes(completion_ids, **kwargs):
    """Leaves every other group with one value, which has no deviation."""
    return [float(sum(ids) % 5) if at % 8 in (0, 1, 3, 4) else None for at, ids in enumerate(completion_ids)]


def constant(completions, **kwargs):
    return [1.0] * len(completions)


@pytest.mark.parametrize(
    ("aggregation", "scale", "rewards"),
    [
        ("sum_then_normalize", "batch", [arbitrary, sometimes]),
        ("normalize_then_sum", "group", [arbitrary, sometimes]),
        ("normalize_then_sum", "none", [length, arbitrary]),
    ],
)
def test_each_aggregation_of_rewards(model, tmp_path, aggregation, scale, rewards):
    given = {"reward_funcs": rewards, "eval_dataset": dataset().select(range(2))}
    settings = {"multi_objective_aggregation": aggregation, "scale_rewards": scale, "reward_weights": [1, -0.4]}
    compare(model, tmp_path, trainer=given, max_steps=4, **settings | EVALUATED)


def test_rewards_that_never_differ_teach_nothing(model, tmp_path):
    settings = {"multi_objective_aggregation": "normalize_then_sum", "max_steps": 1}
    trainer = make(model, tmp_path, trainer={"reward_funcs": constant}, **settings)
    trainer.train()
    assert trainer.state.log_history[0]["frac_reward_zero_std"] == 1 and trainer.state.log_history[0]["grad_norm"] == 0


@pytest.mark.parametrize("setting", [{"multi_objective_aggregation": "mean"}, {"repetition_penalty": 0.0}])
def test_a_value_without_a_meaning_is_named_before_the_model_loads(tmp_path, setting):
    with pytest.raises(fastgrpo.UserError, match=f"{next(iter(setting))} should be"):
        make("no/model", tmp_path, **setting)


# The repetition penalty.


@pytest.mark.parametrize(("kind", "passes"), [(DecodeSampler, 1), (DecodeSampler, 5), (GenerateSampler, 1)])
@pytest.mark.parametrize("penalty", [0.6, 1.8])
def test_penalised_choices_are_those_of_transformers(tiny, monkeypatch, kind, passes, penalty):
    monkeypatch.setitem(decode.PASSES_PER_POLL, "cpu", passes)
    backend, prompts = load(tiny(), model__dtype="float32"), make_prompts(4)
    sampler, sampling = kind(backend), replace(SAMPLING, repetition_penalty=penalty, top_k=20)

    greedy = replace(sampling, samples=1, temperature=0, stop_ids=frozenset())
    found = sampler.sample(prompts, greedy)
    assert found != sampler.sample(prompts, replace(greedy, repetition_penalty=1.0))
    for prompt, [completion] in zip(prompts, found, strict=True):
        options = {"do_sample": False, "repetition_penalty": penalty, "max_new_tokens": 12, "eos_token_id": None}
        assert backend.model.generate(torch.tensor([prompt]), **options)[0].tolist() == [*prompt, *completion.ids]

    for number, (prompt, group) in enumerate(zip(prompts, sampler.sample(prompts, sampling), strict=True)):
        for completion, request in zip(group, requests_for(prompt, number, sampling), strict=True):
            ids = torch.tensor([prompt + completion.ids])
            with torch.no_grad():
                logits = backend.model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
            for at, (token, quantile) in enumerate(zip(completion.ids, draws.uniforms(request, sampling))):  # noqa: B905
                theirs = RepetitionPenaltyLogitsProcessor(penalty)(ids[:, : len(prompt) + at], logits[at][None].clone())
                # Rounding decides the token of a quantile that lies on a border.
                lowest, highest = draws.draw(theirs, torch.tensor([[quantile - 1e-5, quantile + 1e-5]]), sampling)[0][0]
                assert lowest <= token <= highest
            unpenalised = (logits / sampling.temperature).log_softmax(-1)[range(len(logits)), completion.ids]
            assert completion.logprobs == pytest.approx(unpenalised.tolist(), abs=1e-4)


@pytest.mark.parametrize("more", [{"repetition_penalty": 0.1}, {"generation_kwargs": {"repetition_penalty": 0.1}}])
def test_a_run_with_a_penalty(model, tmp_path, more):
    """So far below 1, it makes rows repeat their prompts' tokens."""
    ours = make(model, tmp_path / "ours", **SGD | more)
    calls = record_turns(ours)
    assert_same_run(ours, lambda kind: make(model, tmp_path / "theirs", kind, **SGD | more))
    assert fmean(token in each.prompt for call in calls for each in call for token in each.tokens) > 0.3
    assert max(line.get("sampler_gap", 0) for line in read_records(tmp_path / "ours" / "metrics.jsonl")) < 1e-4


def test_unsloths_sampling_params_override_only_what_they_set(tmp_path):
    @dataclass
    class Params:
        top_p: float = 1.0
        top_k: int = 0
        repetition_penalty: float = 1.0

    args = arguments(tmp_path, top_p=0.9, repetition_penalty=1.1, generation_kwargs={"top_k": 5})
    args.vllm_sampling_params = Params(top_k=7)
    expected = {"top_p": 0.9, "top_k": 7, "min_p": 0.0, "repetition_penalty": 1.1}
    assert generation.filters(generation.settings(args)) == expected


# rollout_func.


class Scripted:
    """Writes rows whatever the weights, and notes what it and its reward are given."""

    def __init__(self, logprobs="close", env_mask=True):
        self.logprobs, self.env_mask, self.seen = logprobs, env_mask, []
        self.chooser = random.Random(0)

    def __call__(self, prompts, trainer):
        self.seen.append((repr(prompts), trainer.model.training, trainer.use_vllm))
        chooser = self.chooser
        completions = [chooser.choices(range(256), k=chooser.randint(2, 20)) for _ in prompts]
        for ids in completions[::2]:
            ids[-1] = trainer.processing_class.eos_token_id
        result = {"prompt_ids": trainer._tokenize_prompts(prompts)[0], "completion_ids": completions}
        close = [[chooser.choice([None, -5.3, -5.6, -5.9]) for _ in ids] for ids in completions]
        zeros = [[0.0] * len(ids) for ids in completions]
        result["logprobs"] = {"close": close, "zeros": zeros, "none": None}[self.logprobs]
        if self.env_mask:  # a row may begin with the environment's tokens, or hold nothing else
            result["env_mask"] = [[int(token % 3 > 0 and len(ids) != 4) for token in ids] for ids in completions]
        if isinstance(prompts[0], list):
            prompts[0].append({"role": "user", "content": "This must not reach the rewards."})
        return result | {"won": [chooser.random() for _ in prompts], "arena": "north", "number": [9] * len(prompts)}

    def reward(self, won, trainer_state, log_extra, log_metric, **given):
        self.seen.append((won, given))
        return won


def compare_scripted(model, tmp_path, options, **more):
    functions = []

    def build(kind=None):
        function = Scripted(**options)
        functions.append(function)
        given = {"rollout_func": function, "reward_funcs": function.reward, "eval_dataset": dataset().select([1] * 8)}
        settings = SGD | more | {"use_vllm": False} if kind else SGD | more
        trainer = make(model, tmp_path / str(bool(kind)), kind, trainer=given, **settings)
        if kind and more.get("use_vllm"):  # as if its engine, which this function never asks, were up to date
            trainer.use_vllm, trainer._last_loaded_step = True, -1
            trainer.vllm_generation = type("Idle", (), {"sync_weights": lambda self: None})()
        return trainer

    assert_same_run(build(), build)
    assert functions[0].seen == functions[1].seen


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({}, {"chat": True, "beta": 0.1, "num_iterations": 2, "max_steps": 4}),
        ({"logprobs": "none", "env_mask": False}, {"loss_type": "grpo", **EVALUATED}),
        ({"logprobs": "zeros"}, {"loss_type": "dr_grpo", "mask_truncated_completions": True}),
        ({}, {"use_vllm": True}),
        ({}, {"use_vllm": True, "vllm_importance_sampling_mode": "token_truncate", "steps_per_generation": 2}),
        ({}, {"off_policy_mask_threshold": 0.05}),
    ],
    ids=["chat", "no log-probs", "dummy log-probs", "corrected rows", "corrected tokens", "off-policy mask"],
)
def test_a_rollout_func(model, tmp_path, options, more):
    compare_scripted(model, tmp_path, options, **more)
    for line in read_records(tmp_path / "False" / "metrics.jsonl"):
        assert line.get("entropy", 5) > 4  # a random model's, whatever stood in for the log-probs


def test_the_router_loss_counts_an_environments_tokens_unless_their_row_is_masked(model, tmp_path):
    experts = make_experts(tmp_path / "experts", model)

    def build(kind=None):
        if kind:
            del kind._get_per_token_logps_and_entropies
        function = Scripted()
        given = ON_ATTENTION | {"rollout_func": function, "reward_funcs": function.reward}
        settings = SGD | {"mask_truncated_completions": True, "learning_rate": 0.2, "per_device_train_batch_size": 24}
        return make(experts, tmp_path / str(bool(kind)), kind, trainer=given, **settings)

    with patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", PlainHead):
        assert_same_run(build(), build)


def with_generate(prompts, trainer):
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    outputs = trainer.model.generate(torch.tensor(prompt_ids), generation_config=trainer.generation_config)
    return {"prompt_ids": prompt_ids, "completion_ids": outputs[:, len(prompt_ids[0]) :], "logprobs": None}


def with_single_turn(prompts, trainer):
    prompt_ids, images, fields = trainer._tokenize_prompts(prompts)
    trainer.generation_config.max_new_tokens = 5
    ids, logprobs = trainer._generate_single_turn(prompt_ids, images, fields, trainer.num_generations)
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": logprobs}


def with_vllm_generation(prompts, trainer):
    """Two turns, with a reply between them."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    result = {name: [[] for _ in prompts] for name in ("completion_ids", "logprobs", "env_mask")}
    trainer.vllm_generation.max_completion_length = 2
    for reply in ([33], []):
        contexts = [prompt + ids for prompt, ids in zip(prompt_ids, result["completion_ids"], strict=True)]
        _, turns, logprobs, _ = trainer.vllm_generation.generate(prompts=contexts, images=None, num_generations=1)
        for row, (ids, own) in enumerate(zip(turns, logprobs, strict=True)):
            result["completion_ids"][row] += ids + reply
            result["logprobs"][row] += [each[0] for each in own] + [0.0] * len(reply)
            result["env_mask"][row] += [1] * len(ids) + [0] * len(reply)
    return result | {"prompt_ids": prompt_ids}


@pytest.mark.parametrize(("function", "most"), [(with_generate, 12), (with_single_turn, 5), (with_vllm_generation, 4)])
def test_a_rollout_func_samples_the_current_weights_and_resumes_exactly(model, tmp_path, function, most):
    def trained(name, checkpoint=None):
        settings = {"temperature": 0.8, "save_steps": 1, "use_vllm": function is with_vllm_generation}
        trainer = make(model, tmp_path / name, trainer={"rollout_func": function}, **settings)
        trainer.train(resume_from_checkpoint=checkpoint)
        return weights(trainer)

    assert torch.equal(trained("whole"), trained("resumed", str(tmp_path / "whole" / "checkpoint-1")))
    assert max(line["sampler_gap"] for line in read_records(tmp_path / "whole" / "metrics.jsonl")) < 1e-4
    rollouts = read_records(tmp_path / "whole" / "rollouts.jsonl")
    assert max(line["tokens"] for line in rollouts) == most
    assert len({line["completion"] for line in rollouts}) > 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda result: result.pop("logprobs"), "a dict with prompt_ids"),
        (lambda result: result["completion_ids"].append([1]), "each of its 8 prompts, not 9"),
        (lambda result: result["completion_ids"][2].append(-100), r"completion_ids\[2\] should be a list of token"),
        (lambda result: result["prompt_ids"][1].clear(), r"prompt_ids\[1\] is empty"),
        (lambda result: result["prompt_ids"][1].extend([1] * 200_000), "and the context is"),
        (lambda result: result["env_mask"][3].pop(), r"env_mask\[3\]"),
        (lambda result: result["logprobs"][4].pop(), r"logprobs\[4\]"),
    ],
)
def test_a_result_that_breaks_the_contract_is_named(model, tmp_path, change, message):
    def broken(prompts, trainer):
        change(result := Scripted()(prompts, trainer))
        return result

    with pytest.raises(fastgrpo.UserError, match=message):
        make(model, tmp_path, trainer={"rollout_func": broken}, use_vllm=True).train()


def test_what_our_sampler_cannot_do_for_a_rollout_func_is_named(model, tmp_path):
    sampler = make(model, tmp_path).vllm_generation
    with pytest.raises(AttributeError, match="has no llm"):
        sampler.llm.generate()
    with pytest.raises(AttributeError, match="structured_outputs_regex"):
        sampler.structured_outputs_regex = "[0-9]+"
    sampler.generation_kwargs["bad_words"] = ["no"]
    with pytest.raises(fastgrpo.UserError, match="has bad_words"):
        sampler.generate([[1]], None, 1)
