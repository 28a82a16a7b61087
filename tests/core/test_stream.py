"""A stream keeps its slots full, stays within its cache, and can be paused at any token."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fastgrpo.backends.portable import cache
from fastgrpo.backends.sampler import requests_for
from fastgrpo.backends.samplers import GenerateSampler, decode
from tests.core.test_sampling import SAMPLING, assert_follows_the_model, load, make_prompts, tokens_of
from tests.gradients import nudge, row_of


def start(prompts, sampling=SAMPLING):
    return [requests_for(prompt, number, sampling) for number, prompt in enumerate(prompts)]


def decode_some(sampler, groups, sampling=SAMPLING, polls=10_000):
    with sampler.stream(sampling) as stream:
        stream.submit(chain(*groups))
        for _ in range(polls):
            if stream.unfinished:
                stream.poll()
    return [[request.written for request in group] for group in groups]


@pytest.mark.parametrize("passes", [1, 5])
@pytest.mark.parametrize("polls", [1, 2])
def test_pausing_changes_no_sample(tiny, monkeypatch, passes, polls):
    backend, prompts = load(tiny()), make_prompts(5)
    whole = backend.sample(prompts, SAMPLING)
    monkeypatch.setitem(decode.SLOTS, "cpu", 7)
    monkeypatch.setitem(decode.PASSES_PER_POLL, "cpu", passes)
    groups = start(prompts)
    for _ in range(4):
        decode_some(backend, groups, polls=polls)
    assert any(each.written.ids and not each.is_finished for each in chain(*groups))
    carried = decode_some(GenerateSampler(backend) if polls == 1 else backend, groups)
    assert tokens_of(carried) == tokens_of(whole)
    assert_follows_the_model(backend, prompts, carried, SAMPLING)


def test_a_carried_row_goes_on_under_the_new_weights_and_each_token_keeps_its_own(tiny):
    backend, prompt = load(tiny()), (5, 6, 7)
    sampling = replace(SAMPLING, samples=1, stop_ids=frozenset())
    groups = start([prompt], sampling)
    expected = []
    for version in (3, 4, 5):
        [[written]] = decode_some(backend, groups, replace(sampling, version=version), polls=4)
        with torch.no_grad():
            logits = backend.model(input_ids=torch.tensor([prompt + written.ids])).logits[0, -5:-1]
        expected += (logits / sampling.temperature).log_softmax(-1)[range(4), written.ids[-4:]].tolist()
        nudge(backend.trainable_parameters, 0.05, seed=version)
    assert written.logprobs == pytest.approx(expected, abs=1e-4)
    assert written.versions == (3,) * 4 + (4,) * 4 + (5,) * 4


def test_slots_stay_in_use_while_rows_wait(tiny, monkeypatch):
    monkeypatch.setitem(decode.SLOTS, "cpu", 16)
    sampling = replace(SAMPLING, max_tokens=60, temperature=2.0)
    requests, busy = list(chain(*start(make_prompts(30), sampling))), []
    with load(tiny()).stream(sampling) as stream:
        stream.submit(requests)
        while stream.is_full and not requests[-1].written.ids:
            before = sum(len(each.written.ids) for each in requests)
            stream.poll()
            busy.append(sum(len(each.written.ids) for each in requests) - before)
    assert len(busy) > 30
    assert set(busy) <= {15, 16}


@pytest.mark.parametrize("budget", [1, 32, 64])
@pytest.mark.parametrize("passes", [1, 5])
def test_a_small_token_budget_changes_no_sample(tiny, monkeypatch, budget, passes):
    backend, prompts = load(tiny()), make_prompts(9)
    whole = backend.sample(prompts, SAMPLING)
    monkeypatch.setattr(decode, "token_budget", lambda *_: budget)
    monkeypatch.setitem(decode.PASSES_PER_POLL, "cpu", passes)
    tight = backend.sample(prompts, SAMPLING)
    assert tokens_of(tight) == tokens_of(whole)
    assert_follows_the_model(backend, prompts, tight, SAMPLING)


@pytest.mark.parametrize("stem", [(), (5, 6, 7) * 20])
def test_16_bit_rows_are_gathered_in_parts_with_or_without_their_stem(tiny, monkeypatch, stem):
    monkeypatch.setattr(cache, "_MOST_GATHERED", 50)
    backend, prompts = load(tiny(), model__dtype="float16"), make_prompts(3, stem)
    for prompt, group in zip(prompts, backend.sample(prompts, SAMPLING), strict=True):
        for each in group:
            [(_, logprobs)] = backend.logprobs([row_of(prompt, each.ids)], SAMPLING.temperature)
            assert logprobs[0].tolist() == pytest.approx(each.logprobs, abs=0.03)


def test_where_rows_are_carried_the_budget_does_not_depend_on_free_memory(tiny, monkeypatch):
    backend, carrying = load(tiny()), replace(SAMPLING, carries=True)
    before = decode.token_budget(backend, carrying)
    monkeypatch.setattr(backend, "free_bytes", lambda: 0)
    assert decode.token_budget(backend, carrying) == before > decode.token_budget(backend, SAMPLING) == 0


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU: those that read its values, and copies from the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = ("tolist", "item", "numpy", "cpu", "nonzero", "tensor", "__bool__", "__int__", "__float__", "__index__")
        self.count += getattr(function, "__name__", "") in waits
        return function(*args, **(kwargs or {}))


def test_in_16_bits_the_cache_is_too_and_only_a_poll_waits_for_the_device(tiny, monkeypatch):
    backend, counts = load(tiny(), model__dtype="bfloat16"), []
    sampling = replace(SAMPLING, max_tokens=20, stop_ids=frozenset(), top_p=0.9, top_k=50)
    for passes in (2, 16):
        monkeypatch.setitem(decode.PASSES_PER_POLL, "cpu", passes)
        groups = start(make_prompts(3), sampling)
        with backend.stream(sampling) as stream:
            stream.submit(chain(*groups))
            stream.poll()
            with Reads() as reads:
                stream.poll()
        assert {len(each.written.ids) for each in chain(*groups)} == {1 + passes}
        assert stream._cache._store.dtype == torch.bfloat16
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]
