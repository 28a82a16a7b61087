"""Tells the files that fastgrpo wrote from a user's own, before anything is replaced or published."""

import hashlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

# What transformers and PEFT save. Files are named one by one, because a folder may also hold a user's own.
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MODEL_FILES = (
    *("config.json", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def signed(text: str, comment: str) -> str:
    """`text` with a last line that holds its digest. `comment` is the form of that line, such as "# {}"."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return text + comment.format(f"Written by fastgrpo, {digest}") + "\n"


def is_signed(path: Path, comment: str) -> bool:
    """Whether the file holds a text from `signed` that nobody has edited."""
    content = path.read_bytes().decode(errors="replace")
    return content == signed(content[: content.rfind("\n", 0, -1) + 1], comment)
