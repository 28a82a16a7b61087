"""The trainer's gradient equals the plain computation's, however the work is shared, split or skipped."""

import random
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from fastgrpo import RunError
from fastgrpo.backends import matmul
from fastgrpo.config import algorithms, load_config
from fastgrpo.training.batches import make_batch
from tests import gradients
from tests.gradients import NO_SIGNAL, SIGNAL, compare_gradients, make_groups, relative_error
from tests.tiny import quick_settings


@pytest.fixture
def open_trainer(tiny, tmp_path):
    def opened(model=None, **settings):
        settings = quick_settings(model or tiny(), rollout__temperature=0.8, **settings)
        return gradients.open_trainer(load_config(settings=settings), tmp_path)

    return opened


@contextmanager
def counting_tokens(module):
    """How many positions enter the module, per call."""
    counts = []

    def count(_, inputs):
        counts.append(inputs[0].shape[:-1].numel() if inputs[0].is_floating_point() else inputs[0].numel())

    handle = module.register_forward_pre_hook(count)
    yield counts
    handle.remove()


def batch_of(trainer, groups):
    return make_batch(groups, trainer.run_config)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("beta", [0, 0.3])
@pytest.mark.parametrize("budget", [1, 30, 512])
def test_shared_path(open_trainer, tiny, architecture, beta, budget):
    with open_trainer(tiny(architecture), train__beta=beta, train__micro_batch_tokens=budget) as trainer:
        assert trainer.backend.shares_prefixes
        found, expected, _ = compare_gradients(trainer, make_groups(SIGNAL))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("algorithm", algorithms.PRESETS)
@pytest.mark.parametrize("corrects", [False, True])
def test_a_batch_sampled_ahead_takes_its_ratio_against_the_sampler(open_trainer, algorithm, corrects):
    groups = make_groups(SIGNAL, holes=True)
    cap = {"train__epsilon_high": 1.2} if algorithm == "cispo" else {}
    with open_trainer(train__algorithm=algorithm, train__sampler_correction=corrects, **cap) as trainer:
        gradients.nudge(trainer.backend.trainable_parameters, 0.03)
        metrics = trainer.learner.compute_gradient(replace(batch_of(trainer, groups), policy_version=-1))
        found = gradients.gradient(trainer.backend)
        is_only_corrected = algorithm == "gspo" and corrects  # its bounds are narrower than a sampler's rounding
        old = None if is_only_corrected else gradients.sampled_table(groups, found)
        expected = gradients.gradient_of(trainer.backend, gradients.plain_loss(trainer, groups, old=old))
    assert (0 < metrics["clip_fraction"] < 1) != is_only_corrected
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "shape", "settings"),
    [
        ("mistral", {"sliding_window": 4}, {}),
        ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 2.0}, {}),
        ("qwen2", {}, {"model__attention": "eager"}),
    ],
)
def test_plain_path(open_trainer, tiny, architecture, shape, settings):
    model = tiny(architecture, **shape)
    with open_trainer(model, train__beta=0.3, train__micro_batch_tokens=60, **settings) as trainer:
        assert not trainer.backend.shares_prefixes
        found, expected, _ = compare_gradients(trainer, make_groups(SIGNAL))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"model__gradient_checkpointing": True},
        {"model__full_finetuning": True},
        {"model__full_finetuning": True, "model__gradient_checkpointing": True},
        {"model__load_in_4bit": True},
        {"lora__freeze_layers": 1, "lora__targets": ["q_proj", "down_proj"]},
        {"train__scale_rewards": "batch"},
    ],
    ids=str,
)
def test_other_ways_to_train(open_trainer, settings):
    with open_trainer(train__beta=0.3, train__micro_batch_tokens=20, **settings) as trainer:
        assert {parameter.dtype for parameter in trainer.backend.trainable_parameters} == {torch.float32}
        found, expected, _ = compare_gradients(trainer, make_groups(SIGNAL))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("algorithm", "budget"), [("grpo", 1), ("gspo", 30), ("dapo", 512)])
def test_masks_with_holes(open_trainer, attention, algorithm, budget):
    groups = make_groups(SIGNAL, holes=True)
    first, second, *_ = groups[0].trajectories
    assert first.ids == second.ids and first.mask != second.mask
    settings = {"train__algorithm": algorithm, "train__micro_batch_tokens": budget, "train__sampler_correction": True}
    with open_trainer(model__attention=attention, train__beta=0.3, **settings) as trainer:
        assert trainer.backend.shares_prefixes == (attention == "sdpa")
        found, expected, _ = compare_gradients(trainer, groups, off_policy=True)
    assert relative_error(found, expected) < 1e-4


def test_another_loss_needs_nothing_but_a_function(open_trainer):
    def cross_entropy(logprobs, inputs, algorithm):
        surprise = -logprobs * inputs.mask
        return (surprise * inputs.weights).sum(), {"surprise": surprise}

    groups = make_groups(SIGNAL[:1], holes=True)
    with open_trainer(train__algorithm="dapo", train__micro_batch_tokens=20) as trainer:
        trainer.learner.loss = cross_entropy
        metrics = trainer.learner.compute_gradient(batch_of(trainer, groups))
        found, logprobs = gradients.gradient(trainer.backend), gradients.plain_logprobs(trainer.backend, groups, 0.8)
        loss = -logprobs.sum() / logprobs.count_nonzero()
        assert relative_error(found, gradients.gradient_of(trainer.backend, loss)) < 1e-4
    assert metrics["surprise"] == pytest.approx(loss.item(), rel=1e-5)


def test_each_token_has_its_own_advantage(open_trainer):
    groups = make_groups(SIGNAL[:1], holes=True)
    with open_trainer() as trainer:
        batch = batch_of(trainer, groups)
        batch.rows = [replace(row, advantages=tuple(float(token % 5 - 2) for token in row.ids)) for row in batch.rows]
        trainer.learner.compute_gradient(batch)
        found, logprobs = gradients.gradient(trainer.backend), gradients.plain_logprobs(trainer.backend, groups, 0.8)
        terms = [
            row.weight * (token % 5 - 2) * logprob
            for row, line in zip(batch.rows, logprobs, strict=True)
            for token, logprob in zip(row.targets, line, strict=False)
        ]
        assert relative_error(found, gradients.gradient_of(trainer.backend, -sum(terms))) < 1e-4


@pytest.mark.parametrize("algorithm", algorithms.PRESETS)
@pytest.mark.parametrize("beta", [0, 0.3])
def test_every_preset_off_policy(open_trainer, algorithm, beta):
    with open_trainer(train__algorithm=algorithm, train__beta=beta, train__micro_batch_tokens=30) as trainer:
        found, expected, metrics = compare_gradients(trainer, make_groups(SIGNAL), off_policy=True)
    assert 0 < metrics["clip_fraction"] < 1
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("algorithm", algorithms.PRESETS)
@pytest.mark.parametrize("off_policy", [False, True])
def test_the_sampler_correction(open_trainer, algorithm, off_policy):
    settings = {"train__algorithm": algorithm, "train__beta": 0.3, "train__micro_batch_tokens": 30}
    gradient = {}
    for corrected in (True, None):
        with open_trainer(train__sampler_correction=corrected, **settings) as trainer:
            gradient[corrected], expected, _ = compare_gradients(trainer, make_groups(SIGNAL), off_policy=off_policy)
        assert relative_error(gradient[corrected], expected) < 1e-4
    assert relative_error(gradient[True], gradient[None]) > 0.1


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("algorithm", algorithms.PRESETS)
def test_our_objective_is_trls(open_trainer, algorithm, corrected):
    """TRL's own loss, under the arguments that we give it, on the same log-probs."""
    groups = make_groups(SIGNAL)
    with open_trainer(train__algorithm=algorithm, train__beta=0.3, train__sampler_correction=corrected) as trainer:
        backend = trainer.backend
        with torch.no_grad():
            reference = gradients.plain_logprobs(backend, groups, 0.8)
        old = reference + 0.6 * torch.sin(5 * reference)
        gradients.nudge(backend.trainable_parameters, 0.05)
        ours = gradients.gradient_of(backend, gradients.plain_loss(trainer, groups, old, reference))

        current = gradients.plain_logprobs(backend, groups, 0.8)
        truncated = torch.tensor([each.truncated for each in gradients.trajectories_of(groups)])
        mask = (current != 0) & ~(truncated[:, None] & trainer.args.mask_truncated_completions)
        inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask.long())
        inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference, "num_items_in_batch": mask.sum()}
        credited = gradients.trajectories_of(batch_of(trainer, groups).groups)
        inputs["advantages"] = old.new_tensor([each.advantage for each in credited])
        if corrected:
            ratio = (old - gradients.sampled_table(groups, old)).exp()
            inputs["importance_sampling_ratio"] = ratio.clamp(max=trainer.args.vllm_importance_sampling_clip_max)
            trainer.use_vllm = trainer.vllm_importance_sampling_correction = True
        trainer._get_per_token_logps_and_entropies = lambda *_, **__: (current, torch.zeros_like(old), None)
        trainer.current_gradient_accumulation_steps = 1
        trainer.model.train()
        theirs = gradients.gradient_of(backend, trainer._compute_loss(trainer.model, inputs))
    assert relative_error(ours, theirs) < 1e-5


def test_without_signal_nothing_runs_and_the_gradient_is_zero(open_trainer):
    with open_trainer() as trainer:
        found, expected, _ = compare_gradients(trainer, make_groups(NO_SIGNAL))
        with counting_tokens(trainer.model.get_input_embeddings()) as tokens:
            trainer.learner.compute_gradient(batch_of(trainer, make_groups(NO_SIGNAL)), measure_kl=True)
    assert tokens == []
    assert not found.any()
    assert not expected.any()


def test_without_signal_the_kl_penalty_still_pulls(open_trainer):
    with open_trainer(train__beta=0.3) as trainer:
        found, expected, _ = compare_gradients(trainer, make_groups(NO_SIGNAL))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("budget", [20, 512])
def test_shared_tokens_run_once_and_idle_rows_not_at_all(open_trainer, budget):
    groups = make_groups(SIGNAL)
    useful = [(groups[0], [0, 1, 2, 3]), (groups[2], [0, 1]), (groups[3], [0, 2, 3])]
    kept = [group.trajectories[at] for group, own in useful for at in own]
    rows = [(each.ids[: each.mask.index(True)], each.sampled_ids) for each in kept]
    read = {(prompt + ids)[:end] for prompt, ids in rows for end in range(1, len(prompt + ids))}
    predicting = {prompt + ids[:end] for prompt, ids in rows for end in range(len(ids))}
    with open_trainer(train__micro_batch_tokens=budget) as trainer:
        model = trainer.model
        with (
            counting_tokens(model.get_input_embeddings()) as tokens,
            counting_tokens(model.get_output_embeddings()) as head,
        ):
            trainer.learner.compute_gradient(batch_of(trainer, groups))
    assert max(tokens) <= budget
    assert sum(tokens) == len(read)
    assert sum(head) == len(predicting)


def test_kl_is_zero_at_the_start(open_trainer):
    with open_trainer(train__beta=0.3) as trainer:
        assert trainer.learner.compute_gradient(batch_of(trainer, make_groups(SIGNAL)))["kl"] < 1e-10


@pytest.mark.parametrize("limit", [30, 2])
def test_out_of_memory_is_retried_in_smaller_pieces(open_trainer, limit):
    def run_out(_, inputs):
        if inputs[0].numel() > limit and torch.is_grad_enabled():
            raise torch.OutOfMemoryError

    with open_trainer() as trainer:
        trainer.model.get_input_embeddings().register_forward_pre_hook(run_out)
        if limit == 2:
            with pytest.raises(RunError, match=r"rollout\.max_tokens"):
                trainer.learner.compute_gradient(batch_of(trainer, make_groups(SIGNAL)))
        else:
            assert relative_error(*compare_gradients(trainer, make_groups(SIGNAL))[:2]) < 1e-4
            assert trainer.backend.micro_batch_tokens < 64


@pytest.mark.parametrize("corrected", [None, False])
def test_16_bit_weights(open_trainer, corrected):
    settings = {"train__sampler_correction": corrected, "train__micro_batch_tokens": 30}
    with open_trainer(model__dtype="bfloat16", **settings) as trainer:
        assert relative_error(*compare_gradients(trainer, make_groups(SIGNAL))[:2]) < 0.05


def test_dropout_is_off(open_trainer, tiny):
    with open_trainer(tiny("gpt2", resid_pdrop=0.5), train__beta=0.3) as trainer:
        assert trainer.learner.compute_gradient(batch_of(trainer, make_groups(SIGNAL)))["kl"] < 1e-10


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("settings", [{}, {"model__attention": "eager"}, {"model__full_finetuning": True}], ids=str)
def test_threads_give_the_same_gradient_bit_for_bit(open_trainer, settings):
    """With thousands of rows that repeat each other, for torch splits only large sums between threads."""
    rng = random.Random(0)
    (group,) = make_groups(SIGNAL[:1])
    copies = [replace(a, score=replace(a.score, reward=rng.random())) for a in group.trajectories * 1500]
    groups = [replace(group, trajectories=tuple(copies))]
    with open_trainer(**settings) as trainer:
        found = set()
        for _ in range(4):
            trainer.model.zero_grad()
            trainer.learner.compute_gradient(batch_of(trainer, groups))
            assert gradients.gradient(trainer.backend).any()
            found.add(gradients.gradient(trainer.backend).numpy().tobytes())
    assert len(found) == 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_bias", [False, True])
def test_onednns_product_and_its_gradient_are_torchs(monkeypatch, has_bias):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(2, 7, 24, requires_grad=True), torch.randn(40, 24), torch.randn(40)
    ours, torchs = (
        f(inputs, weight, bias if has_bias else None) for f in (matmul.frozen_linear, torch.nn.functional.linear)
    )
    assert "OneDnn" in type(ours.grad_fn).__name__
    torch.testing.assert_close(ours, torchs)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), inputs) for each in (ours, torchs)), atol=1e-4, rtol=0
    )
