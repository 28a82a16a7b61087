"""A GGUF file comes back as the model that went in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer

from fastgrpo import UserError
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.export import export_model
from fastgrpo.gguf.files import GgufFile
from fastgrpo.gguf.lora import unpack_adapter
from fastgrpo.gguf.model import unpack, unpacked
from fastgrpo.gguf.vocabulary import SPLITTING_RULES, rule_name
from tests.export.models import FAMILIES, TEXT, distance, encode, llama3_rope, load, logits, make_adapter, make_model


@pytest.mark.parametrize("name", FAMILIES)
def test_model_and_tokenizer_come_back(family, name, tmp_path):
    base, _ = family(name)
    file = export_model(base, format="gguf", output=tmp_path / "model.gguf").output
    ids = encode(base)
    assert distance(logits(load(unpacked(file)), ids), logits(load(base), ids)) < 1e-4
    assert GgufFile(file).get("tokenizer.ggml.pre", "sentencepiece") == FAMILIES[name][1]
    original, reread = AutoTokenizer.from_pretrained(base), Tokenizer(str(unpacked(file)))
    assert reread.pretrained.chat_template == original.chat_template
    assert (reread.pretrained.bos_token, reread.pretrained.eos_token) == ("<s>", "<|im_end|>")
    assert reread.stop_ids == set(original.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))
    assert reread.decode(ids).removeprefix("<s>").lstrip() == TEXT

    @given(st.lists(st.sampled_from([*TEXT.split(" "), " ", "<think>", "<|im_end|>"]) | st.text()).map("".join))
    def same_tokens(text):
        if name != "llama2" or "<think>" not in text:  # which llama.cpp follows with a space
            assert reread.pretrained(text).input_ids == original(text).input_ids

    same_tokens()


def test_llama3_scaling_is_recognised_for_the_backends_that_know_it_by_name(tmp_path):
    base = make_model(tmp_path / "base", "llama3", rope_parameters=llama3_rope(8192), max_position_embeddings=2**17)
    file = export_model(base, format="gguf", output=tmp_path / "model.gguf").output
    assert AutoConfig.from_pretrained(unpacked(file)).rope_parameters == llama3_rope(8192)


def test_every_splitting_rule_is_told_from_the_others():
    assert [rule_name(rule) for rule in SPLITTING_RULES.values()] == list(SPLITTING_RULES)


@pytest.mark.parametrize(
    "settings", [{"layers_to_transform": [1]}, {"target_modules": ["0.self_attn.k_proj", "1.mlp.up_proj"]}]
)
def test_a_partial_adapter_comes_back(family, settings, tmp_path):
    base, _ = family("llama3")
    adapter = make_adapter(tmp_path / "adapter", base, **settings)
    file = export_model(adapter, format="gguf-lora", output=tmp_path / "lora.gguf").output
    unpack_adapter(file, AutoConfig.from_pretrained(base), tmp_path / "back")
    ids = encode(base)
    assert distance(logits(load(base, tmp_path / "back"), ids), logits(load(base, adapter), ids)) < 1e-6


def test_files_of_the_wrong_kind_are_named(family, tmp_path):
    base, adapter = family()
    model = export_model(base, format="gguf", output=tmp_path / "model.gguf").output
    lora = export_model(adapter, format="gguf-lora", output=tmp_path / "lora.gguf").output
    with pytest.raises(UserError, match="is an adapter, not a model"):
        unpack(lora, tmp_path)
    with pytest.raises(UserError, match="not a LoRA adapter"):
        unpack_adapter(model, AutoConfig.from_pretrained(base), tmp_path)
    with pytest.raises(UserError, match="adapter for qwen2, and the model is llama"):
        unpack_adapter(lora, AutoConfig.from_pretrained(family("llama3")[0]), tmp_path)
    whole = model.read_bytes()
    for content in (b"", b"not a model at all", whole[:20], whole[:2000], whole[:-1000]):
        (tmp_path / "cut.gguf").write_bytes(content)
        with pytest.raises(UserError, match="as a GGUF file"):
            unpack(tmp_path / "cut.gguf", tmp_path)
