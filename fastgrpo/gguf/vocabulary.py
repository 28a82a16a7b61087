"""A tokenizer, to GGUF and back: byte-level BPE, or the SentencePiece kind that Llama 2 has."""

import json
import re
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from fastgrpo.core import UserError
from fastgrpo.gguf.files import GgufFile

_KEY = "tokenizer.ggml"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# llama.cpp ends a text at these too, whatever the file says.
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
# llama.cpp refuses an empty list of merges. No byte is spelt with these characters.
_IDLE_MERGE = ("␀", "␀")
_SPACE = "▁"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "falcon3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
# Every two rules split this differently.
_PROBE = "We'LL pay  1234567 (or $89.5)?!\n\n\tnaïve camelCase 日本語 a/b  \r\n x"
_ADDED_KINDS = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_GPT2 = ByteLevel(add_prefix_space=False)
_BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
# How byte-level tokenizers split text before merging, under llama.cpp's name for each rule.
SPLITTING_RULES = {
    "gpt-2": _GPT2,
    "smollm": Sequence([Digits(individual_digits=True), _GPT2]),
    "qwen2": Sequence([Split(Regex(_WORDS.replace("DIGITS", r"\p{N}")), "isolated"), _BYTES]),
    "llama-bpe": Sequence([Split(Regex(_WORDS.replace("DIGITS", r"\p{N}{1,3}")), "isolated"), _BYTES]),
}


def check_supported(pretrained: Any) -> None:
    core = getattr(pretrained, "backend_tokenizer", None)
    is_bpe = core is not None and isinstance(core.model, models.BPE)
    if not (core and is_bpe and (rule_name(core.pre_tokenizer) or core.model.byte_fallback)):
        raise UserError(
            "This model's tokenizer cannot be written as GGUF: it is not of the Llama, SmolLM, Qwen or GPT-2 kind."
        )


def adds_bos(pretrained: Any) -> bool:
    return pretrained("")["input_ids"][:1] == [pretrained.bos_token_id]


def write(writer: gguf.GGUFWriter, pretrained: Any, stop_ids: frozenset[int], size: int) -> None:
    """Write the tokenizer. `size` is the number of embeddings, which many models pad beyond their last token."""
    core = pretrained.backend_tokenizer
    rule = rule_name(core.pre_tokenizer)
    merges = json.loads(core.to_str())["model"]["merges"]
    tokens = [f"[PAD{number}]" for number in range(size)]
    kinds = [TokenType.UNUSED] * size
    added = core.get_added_tokens_decoder()
    for token, number in core.get_vocab().items():
        if number < size:
            tokens[number] = token
            kinds[number] = _kind(token, added.get(number), has_bytes=rule is None)
    if rule:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([" ".join(pair) for pair in merges or [_IDLE_MERGE]])
    else:
        # SentencePiece joins the pair whose result scores highest, where BPE takes the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(pretrained.tokenize("a")[0].startswith(_SPACE))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    for role, key in _ROLES.items():
        number = getattr(pretrained, f"{role}_token_id")
        if number is not None and number < size:
            writer.add_uint32(f"{_KEY}.{key}_token_id", number)
    other_stops = sorted(stop_ids - {pretrained.eos_token_id}, reverse=True)
    for key, number in zip(("eot", "eom"), other_stops, strict=False):
        writer.add_uint32(f"{_KEY}.{key}_token_id", number)
    writer.add_add_bos_token(adds_bos(pretrained))
    if pretrained.chat_template:
        writer.add_chat_template(pretrained.get_chat_template())


def read(file: GgufFile) -> Any:
    tokens, family = file[f"{_KEY}.tokens"], file[f"{_KEY}.model"]
    if family not in ("gpt2", "llama"):
        raise UserError(f"{file.path} has a tokenizer of the {family} kind, which cannot be read.")
    kinds = dict(zip(tokens, file[f"{_KEY}.token_type"], strict=True))
    vocabulary = {token: number for number, token in enumerate(tokens) if kinds[token] != TokenType.UNUSED}
    is_special = {token: kind != TokenType.USER_DEFINED for token, kind in kinds.items() if kind in _ADDED_KINDS}
    rule = file[f"{_KEY}.pre"] if family == "gpt2" else ""
    rule = _ALIASES.get(rule, rule)
    core = _byte_level(file, vocabulary, rule) if family == "gpt2" else _sentencepiece(file, vocabulary)
    core.add_tokens([AddedToken(token, normalized=False, special=special) for token, special in is_special.items()])
    numbers = {role: file.get(f"{_KEY}.{key}_token_id") for role, key in _ROLES.items()}
    named = {f"{role}_token": tokens[n] for role, n in numbers.items() if n is not None and n < len(tokens)}
    usually_has_bos = family == "llama" or rule == "llama-bpe"
    if "bos_token" in named and file.get(f"{_KEY}.add_bos_token", usually_has_bos):
        bos = named["bos_token"]
        core.post_processor = processors.TemplateProcessing([bos, "$A"], None, [(bos, numbers["bos"])])
    template = file.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)


def stop_ids(file: GgufFile, pretrained: Any) -> list[int]:
    declared = [file.get(f"{_KEY}.{key}_token_id") for key in ("eos", "eot", "eom")]
    by_name = map(pretrained.backend_tokenizer.token_to_id, _ENDINGS)
    return sorted({*declared, *by_name} - {None})


def rule_name(splitter: Any) -> str | None:
    """Return the name of the rule that splits as this pre-tokenizer does. One rule can be written in many ways."""
    pieces = _pieces(splitter) if splitter else None
    return next((name for name, rule in SPLITTING_RULES.items() if _pieces(rule) == pieces), None)


def _pieces(splitter: Any) -> list[str]:
    return [piece for piece, _ in splitter.pre_tokenize_str(_PROBE)]


def _kind(token: str, added: AddedToken | None, has_bytes: bool) -> TokenType:
    if added:
        return TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return TokenType.BYTE if has_bytes and re.fullmatch(r"<0x[0-9A-F]{2}>", token) else TokenType.NORMAL


def _byte_level(file: GgufFile, vocabulary: dict[str, int], rule: str) -> tokenizers.Tokenizer:
    if rule not in SPLITTING_RULES:
        raise UserError(f"{file.path} splits text by the rule '{rule}'; only {', '.join(SPLITTING_RULES)} can be read.")
    pairs = [merge.partition(" ") for merge in file[f"{_KEY}.merges"]]
    merges = [(left, right) for left, _, right in pairs if {left, right, left + right} <= vocabulary.keys()]
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule == "llama-bpe"))
    core.pre_tokenizer = SPLITTING_RULES[rule]
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    scores = file[f"{_KEY}.scores"]
    merges = generate_merges(vocabulary, {token: scores[number] for token, number in vocabulary.items()})
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if file.get(f"{_KEY}.add_space_prefix", True) else []
    core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    core.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return core
