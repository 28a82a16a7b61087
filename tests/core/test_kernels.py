"""The C++ kernels give what torch gives, as built for this processor and for older ones."""

import logging
import platform
import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from fastgrpo import backends
from fastgrpo.backends import kernels
from fastgrpo.backends.kernels import attention
from fastgrpo.backends.kernels.linear import Adapter, Frozen, Product
from fastgrpo.backends.portable import fused
from fastgrpo.backends.portable.cache import Cache
from fastgrpo.backends.portable.tree import Prefix, Tree, _mask
from fastgrpo.config import load_config
from fastgrpo.core import hardware
from tests import gradients
from tests.core.test_sampling import SAMPLING, assert_follows_the_model, make_prompts
from tests.tiny import make_model, quick_settings

HAS_AVX2 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"
WIDE = {"head_dim": 32, "hidden_size": 128}
SHAPES = {
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.1, "embedding_multiplier": 2.0, "mlp_bias": True},
    "granitemoehybrid": {
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.1,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
    },
}


@pytest.fixture
def compiler(monkeypatch):
    """Call it to build the kernels with another command."""

    def forget():
        kernels.library.cache_clear()
        kernels.panel_width.cache_clear()

    yield lambda *command: (monkeypatch.setattr(kernels, "_COMPILE", command), forget())
    forget()


@pytest.fixture(params=["native", "haswell", "x86-64"] if HAS_AVX2 else ["native"])
def processor(request, compiler):
    compiler(*(flag.replace("native", request.param) for flag in kernels._COMPILE))
    assert kernels.library(), "these tests need g++"
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def assert_same(found, expected, inputs, tolerance):
    """Compare two results, and their gradients."""
    slope = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(each, inputs, slope.to(each.dtype)) for each in (found, expected))
    for own, other in zip((found, *ours), (expected, *theirs), strict=True):
        assert gradients.relative_error(own.detach(), other.detach()) < tolerance


@pytest.mark.parametrize(("rounds", "tolerance"), [(False, 1e-5), (True, 0.01)])
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (13, 64), (401, 1101)])
def test_a_product_and_its_gradients(processor, rounds, tolerance, rows, width):
    linears = [torch.nn.Linear(width, outputs, bias=outputs == 33) for outputs in (70, 33, 64)]
    linears = [linear.bfloat16().float().requires_grad_(False) for linear in linears]
    inputs, *factors = [
        torch.randn(size).requires_grad_() for size in [(rows, width), (5, width), (70, 5), (40, width), (64, 40)]
    ]
    adapters = [Adapter(*factors[:2], 0.01), None, Adapter(*factors[2:], 0.002)]
    expected = []
    for linear, each in zip(linears, adapters, strict=True):
        expected.append(linear(inputs) + (inputs @ each.down.T @ each.up.T * each.scale if each else 0))
    product = Product(Frozen(linears, rounds), adapters)
    assert_same(product(inputs), torch.cat(expected, 1), [inputs, *factors], tolerance)
    assert torch.equal(product(inputs[-1:]), product(inputs)[-1:]), "a row should not depend on its batch"
    assert product(inputs[:0]).shape == (0, 167)


def random_tree(seed):
    """Sequences that share a prefix, or of which a cache knows some tokens."""
    rng = random.Random(seed)
    prefix = Prefix(rng.choice([0, 45]), {})
    parts = [tuple(rng.randrange(3) for _ in range(rng.randint(1, 30))) for _ in range(4)]
    sequences = [(9,) * prefix.length + sum(rng.choices(parts, k=rng.randint(1, 3)), ()) for _ in range(9)]
    cache = Cache(1000, torch.float32)
    earlier = Tree([each[: rng.randint(1, len(each))] for each in rng.sample(sequences, 3)])
    earlier.key_values = {0: (torch.zeros(1, 1, len(earlier.tokens), 1),) * 2}
    cache.add(earlier)
    return Tree(sequences, prefix) if prefix.length else Tree(sequences, history=cache)


@pytest.mark.parametrize("seed", range(30))
def test_a_node_sees_its_ancestors_and_nothing_else(seed):
    tree = random_tree(seed)
    known = len(tree.recalled)
    mask = _mask(torch.tensor(tree._seen_by()), len(tree.tokens))
    assert mask[:, : tree.prefix.length].all()
    for path in tree.paths:
        for depth, node in enumerate(path):
            if node >= known:
                assert mask[node - known, tree.prefix.length :].nonzero()[:, 0].tolist() == sorted(path[: depth + 1])


@pytest.mark.parametrize("seed", range(4))
def test_attention_over_a_tree_and_its_gradients(processor, seed):
    tree = random_tree(seed)
    seen_by, count = torch.tensor(tree._seen_by()), len(tree.tokens)
    sizes = [(1, 6, count, 96), *[(1, 2, seen_by.shape[1], 96)] * 2]
    inputs = [torch.randn(size).requires_grad_() for size in sizes]
    exact = [each.double() for each in inputs]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *exact, _mask(seen_by, count), scale=0.9, enable_gqa=True
    )
    assert_same(attention.over_tree(*inputs, seen_by, 0.9), expected.transpose(1, 2), inputs, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [32, 64])
def test_attention_over_the_cache(processor, dtype, size):
    lengths = torch.tensor([1, 16, 17, 100], dtype=torch.int32)
    paths = torch.randperm(400, dtype=torch.int32).view(4, 100)
    cache = torch.full((2, 400, 2, size), torch.nan, dtype=dtype)
    for path, length in zip(paths, lengths, strict=True):
        cache[:, path[: length - 1]] = torch.randn(2, length - 1, 2, size).to(dtype)
    query, key, value = torch.randn(1, 10, 4, size).split([6, 2, 2], 1)
    found = attention.over_cache(query, key, value, cache, paths, lengths, 0.3)
    for row, (path, length) in enumerate(zip(paths, lengths, strict=True)):
        keys, values = cache[:, path[:length]].double().repeat_interleave(3, 0).unbind(2)
        assert torch.equal(keys[::3, -1], key[0, :, row].to(dtype).double())
        expected = (0.3 * query[0, :, row, None].double() @ keys.mT).softmax(-1) @ values
        assert gradients.relative_error(found[0, row], expected[:, 0]) < 1e-5


def check_against_the_model(model, folder, **settings):
    """Compare sampling and the gradient with the model's own, and return whether whole layers were fused."""
    config = load_config("cpu", None, quick_settings(model, train__micro_batch_tokens=30, **settings))
    with gradients.open_trainer(config, folder) as trainer:
        backend, prompts = trainer.backend, make_prompts(5)
        for name, weight in backend.model.named_parameters():
            if "norm" in name or "bias" in name:  # they start as ones and zeros, which would hide a mistake
                gradients.nudge([weight], 0.2, seed=len(name))
        found, expected, _ = gradients.compare_gradients(trainer, gradients.make_groups(gradients.SIGNAL))
        assert gradients.relative_error(found, expected) < 1e-4
        assert_follows_the_model(backend, prompts, backend.sample(prompts, SAMPLING), SAMPLING)
        base = backend.sample(prompts, replace(SAMPLING, trained=False))
        with backend.model.disable_adapter():
            assert_follows_the_model(backend, prompts, base, SAMPLING)
        with backend.projections.for_decoding():
            return all(isinstance(layer.forward, fused.FusedLayer) for layer in backend.decoder.layers)


@pytest.fixture
def called(monkeypatch):
    """The names of the kernels that Python has called."""
    names, call = set(), kernels.call
    monkeypatch.setattr(kernels, "call", lambda name, *arguments: (names.add(name), call(name, *arguments)))
    return names


@pytest.mark.parametrize("family", fused.FAMILIES)
def test_a_fused_layer_is_the_familys_own(tmp_path, family, called):
    model = make_model(tmp_path / "model", family, **WIDE, **SHAPES.get(family, {}))
    assert check_against_the_model(model, tmp_path)
    assert "decode_layer" in called and "cached_attention" not in called


@pytest.mark.parametrize(("width", "is_one_call"), [(32, True), (256, True), (100, False)])
def test_a_layer_need_not_be_as_wide_as_its_heads(tiny, tmp_path, called, width, is_one_call):
    assert check_against_the_model(tiny("qwen3", head_dim=32, hidden_size=width), tmp_path)
    assert ("decode_layer" in called) == is_one_call


@pytest.mark.parametrize(
    "settings", [{"lora__targets": ["v_proj", "up_proj"]}, {"model__gradient_checkpointing": True}]
)
def test_a_fused_layer_on_each_processor(processor, tiny, tmp_path, settings):
    assert check_against_the_model(tiny(**WIDE), tmp_path, **settings)


@pytest.mark.parametrize(
    ("family", "shape"), [("llama", {"hidden_act": "gelu"}), ("gemma", {}), ("llama", {"intermediate_size": 100})]
)
def test_other_layers_keep_their_own_code(tiny, tmp_path, family, shape):
    assert not check_against_the_model(tiny(family, **WIDE, **shape), tmp_path)


def test_a_saved_adapter_is_fused_too(tiny, tmp_path):
    config = load_config("cpu", None, quick_settings(tiny(**WIDE)))
    with gradients.open_trainer(config, tmp_path) as trainer:
        gradients.nudge(trainer.backend.trainable_parameters, 0.05)
        trainer.backend.save(tmp_path / "adapter")
    backend = backends.load_backend(config, backends.load_tokenizer(config.model), adapter=tmp_path / "adapter")
    prompts = make_prompts(3)
    assert_follows_the_model(backend, prompts, backend.sample(prompts, SAMPLING), SAMPLING)
    with backend.projections.for_decoding():
        assert isinstance(backend.decoder.layers[0].forward, fused.FusedLayer)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_scripts_autocast_keeps_clear_of_the_kernels(tiny, precision):
    config = load_config("cpu", None, quick_settings(tiny(**WIDE)))
    own = backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True)
    backend, prompt = backends.adopt_backend(config, own.tokenizer, own.model, precision), (5, 6, 7)
    [[completion]] = backend.sample([prompt], replace(SAMPLING, samples=1, temperature=1.0))
    [(_, logprobs)] = backend.logprobs([gradients.row_of(prompt, completion.ids)], 1.0)
    assert logprobs[0].tolist() == pytest.approx(completion.logprobs, abs=0.1)


def test_without_a_compiler_torch_gives_the_same(tiny, tmp_path, compiler, caplog):
    compiler("no-such-compiler")
    with caplog.at_level(logging.WARNING):
        assert not check_against_the_model(tiny(**WIDE), tmp_path)
    assert caplog.text.count("need g++") == 1


@pytest.mark.parametrize("has_amx", [False, True])
def test_in_bfloat16_sampling_and_the_update_agree(tiny, monkeypatch, has_amx):
    monkeypatch.setattr(hardware, "has_amx", lambda: has_amx)
    config = load_config("cpu", None, quick_settings(tiny(**WIDE), model__dtype="bfloat16-mixed"))
    with closing(backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True)) as backend:
        gradients.nudge(backend.trainable_parameters, 0.05)
        prompt = (5, 6, 7)
        [group] = backend.sample([prompt], replace(SAMPLING, temperature=1.0, stop_ids=frozenset()))
        for rows, logprobs in backend.logprobs([gradients.row_of(prompt, each.ids) for each in group], 1.0):
            sampled = torch.tensor([group[row].logprobs for row in rows])
            assert 0 < (logprobs - sampled).abs().mean() < 0.03
