"""The shared decoder samples what the model's own forward pass says, token for token."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from fastgrpo import RunError, backends
from fastgrpo.backends import draws
from fastgrpo.backends.sampler import requests_for
from fastgrpo.backends.samplers import DecodeSampler, GenerateSampler, decode
from fastgrpo.config import load_config
from fastgrpo.core.records import Sampling
from tests.core.test_gradient import counting_tokens
from tests.gradients import nudge, row_of
from tests.tiny import quick_settings

# One token in ten stops a row, so lengths are ragged.
SAMPLING = Sampling(samples=4, max_tokens=12, temperature=0.5, seed=1, stop_ids=frozenset(range(0, 260, 10)))


def load(model, **settings):
    config = load_config(settings=quick_settings(model, **settings))
    backend = backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True)
    nudge(backend.trainable_parameters, 0.05)
    return backend


def make_prompts(count, stem=(5, 6, 7)):
    rng = random.Random(0)
    return [stem + tuple(rng.randrange(4) for _ in range(rng.randint(1, 7))) for _ in range(count)]


def tokens_of(groups):
    return [[(completion.ids, completion.truncated) for completion in group] for group in groups]


def assert_follows_the_model(backend, prompts, groups, sampling):
    for number, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
        for completion, request in zip(group, requests_for(prompt, number, sampling), strict=True):
            quantiles = draws.uniforms(request, sampling)
            with torch.no_grad():
                logits = backend.model(input_ids=torch.tensor([prompt + completion.ids[:-1]])).logits[0]
            used = torch.tensor(quantiles[: len(completion.ids)])[:, None]
            logits, ids = logits[len(prompt) - 1 :], torch.tensor(completion.ids)
            # Rounding decides the token of a quantile that lies on a border.
            lowest, highest = draws.draw(logits, used + torch.tensor([-1e-5, 1e-5]), sampling)[0].T
            assert ((lowest <= ids) & (ids <= highest)).all()
            expected = (logits / sampling.temperature).log_softmax(-1)[range(len(ids)), ids]
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert not sampling.stop_ids & set(completion.ids[:-1])
            assert completion.truncated == (completion.ids[-1] not in sampling.stop_ids)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("stem", [(), (5, 6, 7)])
@pytest.mark.parametrize("rows", [9, 64])
def test_shared_path_equals_plain_generate(tiny, monkeypatch, architecture, stem, rows):
    monkeypatch.setitem(decode.SLOTS, "cpu", rows)
    backend, prompts = load(tiny(architecture), train__micro_batch_tokens=10), make_prompts(7, stem)
    shared = backend.sample(prompts, SAMPLING)
    assert isinstance(backend.sampler, DecodeSampler)
    assert_follows_the_model(backend, prompts, shared, SAMPLING)
    assert tokens_of(shared) == tokens_of(GenerateSampler(backend).sample(prompts, SAMPLING))
    assert len({len(completion.ids) for group in shared for completion in group}) > 3


@pytest.mark.parametrize(
    ("architecture", "shape", "settings"),
    [
        ("mistral", {"sliding_window": 4}, {}),
        ("gpt2", {}, {}),
        ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.1}, {}),
        ("qwen2", {}, {"model__load_in_4bit": True}),
        ("qwen2", {}, {"model__full_finetuning": True}),
    ],
)
def test_other_models_sample_their_own_distribution(tiny, architecture, shape, settings):
    backend, prompts = load(tiny(architecture, **shape), **settings), make_prompts(3)
    assert_follows_the_model(backend, prompts, backend.sample(prompts, SAMPLING), SAMPLING)


def test_each_distinct_token_is_computed_once(tiny):
    backend, prompts = load(tiny()), make_prompts(5)
    with counting_tokens(backend.model.get_input_embeddings()) as tokens:
        groups = backend.sample(prompts, replace(SAMPLING, temperature=0.1))
    prompt_nodes = {prompt[:end] for prompt in prompts for end in range(1, len(prompt) + 1)}
    decoded = {(n, c.ids[:end]) for n, group in enumerate(groups) for c in group for end in range(1, len(c.ids))}
    assert sum(tokens) == len(prompt_nodes) + len(decoded)
    assert len(decoded) < sum(len(completion.ids) - 1 for group in groups for completion in group)


def test_sampling_follows_new_weights_and_leaves_them_alone(tiny):
    backend, prompts = load(tiny()), make_prompts(3)
    first, base = backend.sample(prompts, SAMPLING), backend.sample(prompts, replace(SAMPLING, trained=False))
    nudge(backend.trainable_parameters, 0.05, seed=3)
    weights = {name: tensor.clone() for name, tensor in backend.model.state_dict().items()}
    second = backend.sample(prompts, SAMPLING)

    assert tokens_of(first) != tokens_of(second) != tokens_of(base)
    assert_follows_the_model(backend, prompts, second, SAMPLING)
    with backend.model.disable_adapter():
        assert_follows_the_model(backend, prompts, base, SAMPLING)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in backend.model.state_dict().items())


def test_weights_that_need_32_bits_are_not_rounded(tiny):
    backend, prompts = load(tiny()), make_prompts(3)
    nudge([parameter for parameter in backend.model.parameters() if not parameter.requires_grad], 0.1)
    assert_follows_the_model(backend, prompts, backend.sample(prompts, SAMPLING), SAMPLING)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generation_config_gives_stop_tokens_and_nothing_else(tiny, tmp_path, attention):
    model = shutil.copytree(tiny(), tmp_path / "model")
    opinions = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0, "eos_token_id": [7, 258]}
    (model / "generation_config.json").write_text(json.dumps(opinions))
    backend, prompts = load(model, model__attention=attention), make_prompts(3)
    assert backend.tokenizer.stop_ids == {7, 258}
    assert_follows_the_model(backend, prompts, backend.sample(prompts, SAMPLING), SAMPLING)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_stop_text_ends_a_row_without_truncating_it(tiny, attention):
    backend = load(tiny(), model__attention=attention)
    free = replace(SAMPLING, samples=1, temperature=0, stop_ids=frozenset(), max_tokens=40)
    for prompt in make_prompts(20):
        [[whole]] = backend.sample([prompt], free)
        pieces = [backend.tokenizer.decode([token]) for token in whole.ids]
        if pairs := [at for at in range(2, 39) if (pieces[at - 1] + pieces[at]).isascii()]:
            break
    stop_text = pieces[pairs[0] - 1] + pieces[pairs[0]]
    for max_tokens in (40, pairs[0] + 1):
        [[cut]] = backend.sample(
            [prompt], replace(free, stop_texts=("never written", stop_text), max_tokens=max_tokens)
        )
        assert backend.tokenizer.decode(cut.ids).endswith(stop_text)
        assert cut.ids == whole.ids[: len(cut.ids)]
        assert whole.truncated and not cut.truncated


@pytest.mark.parametrize(("top_p", "kept"), [(1.0, 5), (0.8, 2)])
def test_draws_have_the_right_distribution(top_p, kept):
    logits = torch.tensor([[-torch.inf, 2.0, 1.5, 0.5, 0.0, -1.0, -torch.inf]])
    sampling = replace(SAMPLING, max_tokens=40_000, temperature=0.7, top_p=top_p)
    quantiles = torch.tensor(draws.uniforms(requests_for((), 0, sampling)[0], sampling))[None]
    quantiles[0, :2] = torch.tensor([0.0, 1.0])
    counts = draws.draw(logits, quantiles, sampling)[0][0].bincount(minlength=7)[1 : 1 + kept]
    assert counts.sum() == 40_000
    assert chisquare(counts, 40_000 * (logits[0, 1 : 1 + kept].double() / 0.7).softmax(0)).pvalue > 0.01


@pytest.mark.parametrize("vocabulary", [255, 512, 1000])
def test_a_draw_is_the_quantile_of_the_whole_vocabulary(vocabulary):
    generator = torch.Generator().manual_seed(vocabulary)
    logits = 3 * torch.randn(5, vocabulary, generator=generator, dtype=torch.float64)
    logits[:, 250:] = logits[:, 250:].where(torch.rand(vocabulary - 250, generator=generator) < 0.1, -torch.inf)
    quantiles = torch.rand(5, 300, generator=generator, dtype=torch.float64)
    expected = torch.searchsorted((logits / SAMPLING.temperature).softmax(-1).cumsum(-1), quantiles)
    assert torch.equal(draws.draw(logits, quantiles, SAMPLING)[0], expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16-mixed"])
def test_nan_logits_are_reported(tiny, attention, dtype):
    backend = load(tiny(), model__attention=attention, model__dtype=dtype)
    backend.trainable_parameters[0].data[0, 0] = torch.nan
    with pytest.raises(RunError, match="not a number"):
        backend.sample(make_prompts(2), SAMPLING)


def test_16_bit_decoding_keeps_its_attention_scores_exact(tiny):
    """Qwen2's large query and key biases give scores that bfloat16 cannot tell apart."""
    backend, prompts = load(tiny(), model__dtype="bfloat16"), make_prompts(4)
    for name, parameter in backend.model.named_parameters():
        if name.endswith(("q_proj.base_layer.bias", "k_proj.base_layer.bias")):
            parameter.data[7::8] = 20
    groups = backend.sample(prompts, SAMPLING)
    samples = [
        (row_of(prompt, c.ids), c.logprobs) for prompt, group in zip(prompts, groups, strict=True) for c in group
    ]
    gaps = [
        (logprobs[: len(samples[row][1])] - torch.tensor(samples[row][1])).abs().mean()
        for rows, batch in backend.logprobs([row for row, _ in samples], SAMPLING.temperature)
        for row, logprobs in zip(rows, batch.detach(), strict=True)
    ]
    assert sum(gaps) / len(gaps) < 0.03
