"""llama.cpp runs what we write as transformers runs the original."""

import gguf
import pytest
from transformers import AutoTokenizer

from fastgrpo import UserError
from fastgrpo.core.manifest import GGUF_MARK
from fastgrpo.export import export_model
from fastgrpo.gguf.model import unpacked
from tests.export.llama_cpp import llama_server, needs_llama_cpp
from tests.export.models import FAMILIES, TEXT, encode, greedy, load, make_adapter, make_model

pytestmark = needs_llama_cpp


def expected_tokens(base, adapter):
    """Prompts, each with the trained model's continuation."""
    ids, trained = encode(base), load(base, adapter)
    cases = [(ids[:length], greedy(trained, ids[:length], 8)) for length in (12, 25, None)]
    assert sum(len(tokens) for _, tokens in cases) >= 8
    return [ids for ids, _ in cases], [tokens for _, tokens in cases]


def continuations(server, prompts, expected, **options):
    return [server.greedy(ids, len(tokens), **options) for ids, tokens in zip(prompts, expected, strict=True)]


@pytest.mark.parametrize("name", FAMILIES)
def test_adapter_and_merged_model_give_the_trained_tokens(family, name, tmp_path):
    base, adapter = family(name)
    prompts, expected = expected_tokens(base, adapter)
    plain = export_model(base, format="gguf", output=tmp_path / "base.gguf").output
    lora = export_model(adapter, format="gguf-lora", output=tmp_path / "lora.gguf").output
    merged = export_model(adapter, format="gguf", output=tmp_path / "merged.gguf").output
    with llama_server(plain, lora) as server:
        assert continuations(server, prompts, expected) == expected
        assert continuations(server, prompts, expected, lora=[{"id": 0, "scale": 0}]) != expected
    with llama_server(merged) as server:
        assert continuations(server, prompts, expected) == expected

        original, reread = (AutoTokenizer.from_pretrained(folder) for folder in (base, unpacked(merged)))
        for text in (TEXT, TEXT[::-1], "<|im_start|>user\n<think>12345<|im_end|>"):
            assert server.tokenize(text) == reread(text).input_ids
        assert server.tokenize(TEXT) == original(TEXT).input_ids
        messages = [{"role": "user", "content": "Hi"}]
        chat = original.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert server.call("/apply-template", messages=messages)["prompt"] == chat.removeprefix("<s>")


@pytest.mark.parametrize("architecture", ["granite", "granitemoehybrid"])
def test_a_dense_granite_runs_as_a_llama(architecture, tmp_path, monkeypatch):
    own = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.0}
    if architecture == "granitemoehybrid":
        own |= {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 96}
        own |= {"position_embedding_type": "rope", "tie_word_embeddings": True, "mamba_n_heads": 8}
    monkeypatch.setitem(FAMILIES, "granite", (architecture, "llama-bpe", own))
    base = make_model(tmp_path / "base", "granite")
    adapter = make_adapter(tmp_path / "adapter", base)
    prompts, expected = expected_tokens(base, adapter)
    with llama_server(export_model(adapter, format="gguf", output=tmp_path / "model.gguf").output) as server:
        assert continuations(server, prompts, expected) == expected
    with pytest.raises(UserError, match="only as a whole"):
        export_model(adapter, format="gguf-lora", output=tmp_path / "lora.gguf")


def test_rslora_and_mixed_ranks_keep_their_scale(family, tmp_path):
    base, _ = family("llama3")
    settings = {"use_rslora": True, "rank_pattern": {"q_proj": 8}, "alpha_pattern": {"down_proj": 3}}
    adapter = make_adapter(tmp_path / "adapter", base, **settings)
    prompts, expected = expected_tokens(base, adapter)
    plain = export_model(base, format="gguf", output=tmp_path / "base.gguf").output
    lora = export_model(adapter, format="gguf-lora", output=tmp_path / "lora.gguf").output
    with llama_server(plain, lora) as server:
        assert continuations(server, prompts, expected) == expected


@pytest.mark.parametrize(("precision", "kind"), [("bf16", "BF16"), ("q8_0", "Q8_0"), ("Q4_K_M", "Q4_K")])
def test_other_precisions_run_as_we_read_them(precision, kind, tmp_path):
    base = make_model(tmp_path / "base", "qwen2", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    result = export_model(base, format="gguf", precision=precision, output=tmp_path / "model.gguf")
    assert kind in {tensor.tensor_type.name for tensor in gguf.GGUFReader(result.output).tensors}
    assert result.error < 0.3
    assert GGUF_MARK.encode() in result.output.read_bytes()[:1024]
    ids, reread = encode(base), load(unpacked(result.output))
    prompts = [ids[:length] for length in range(5, 25)]
    with llama_server(result.output) as server:
        # llama.cpp rounds activations too, so a close call may differ.
        assert sum(server.greedy(ids, 1) == greedy(reread, ids, 1) for ids in prompts) >= 13


def test_a_run_with_a_vocabulary_without_merges_loads(trained_run, tmp_path):
    result = export_model(trained_run.output, format="gguf", output=tmp_path / "run.gguf")
    with llama_server(result.output) as server:
        assert server.tokenize("12 + 3") == encode(trained_run.output, "12 + 3")
