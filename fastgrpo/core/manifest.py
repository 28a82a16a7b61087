"""Tells the files that fastgrpo wrote from a user's own, before anything is replaced or published.

A folder that is written whole holds a manifest: a JSON file with the name and SHA-256 of each of its files.
A file that travels alone, or that keeps growing, cannot be listed in one, so it carries a mark instead.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from fastgrpo.core.disk import file_digest

# A manifest's name says what kind of folder it lists, so that an export never replaces a checkpoint.
CHECKPOINT = "checksums.json"
EXPORT = "fastgrpo_export.json"

GGUF_MARK = "general.written_by_fastgrpo"  # a key near the start of the file
_COMMENTS = {".md": "<!-- {} -->", ".Modelfile": "# {}"}
_LOG_MARKS = {"metrics.jsonl": b'"rollout_seconds"', "alerts.jsonl": b'"kind": "start"'}
# A file on the Hub is ours if its last commit has such a title. The client numbers the parts of a long push.
OUR_COMMIT = re.compile(r"(Train on .* for \d+ steps|Add checkpoint-\d+)( \(part \d+\))?")

# What transformers and PEFT save. Files are named one by one, because a folder may also hold a user's own.
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
MODEL_FILES = ("config.json", *_WEIGHT_FILES, *PROCESSOR_FILES)
_CORE_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json")
_VOCABULARY_FILES = ("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json")
_CHAT_FILES = ("generation_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (*_CORE_FILES, *_VOCABULARY_FILES, *_CHAT_FILES)


def write(manifest: Path) -> None:
    """Write a manifest of the files in the folder that is to hold it."""
    checksums = {name: file_digest(manifest.parent / name) for name in list_files(manifest.parent)}
    manifest.write_text(json.dumps(checksums, indent=2) + "\n")


def read(manifest: Path) -> dict[str, str]:
    """Return the SHA-256 of each listed file, or an empty dict if the manifest is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(manifest.read_bytes()))
    return {}


def unchanged(folder: Path, checksums: Mapping[str, str]) -> set[str]:
    """Return the listed files that are in the folder, just as they were written."""
    present = [name for name in checksums if (folder / name).is_file()]
    return {name for name in present if file_digest(folder / name) == checksums[name]}


def list_files(folder: Path) -> list[str]:
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def sign(text: str, suffix: str) -> str:
    """Return `text` with its digest on a last line, as a comment in a file of that suffix."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return text + _COMMENTS[suffix].format(f"Written by fastgrpo, {digest}") + "\n"


def is_replaceable(path: Path) -> bool:
    """Return whether `path` is a GGUF file of ours, or an export, card or Modelfile that nobody has edited."""
    if path.is_dir():
        checksums = read(path / EXPORT)
        return bool(checksums) and set(list_files(path)) <= {EXPORT, *unchanged(path, checksums)}
    if path.suffix in _COMMENTS:
        text = path.read_bytes().decode(errors="replace")
        last_line_start = text.rfind("\n", 0, -1) + 1
        return text == sign(text[:last_line_start], path.suffix) or _is_blank_card(path)
    with path.open("rb") as file:
        header = file.read(1024)
    return header.startswith(b"GGUF") and GGUF_MARK.encode() in header


def is_our_log(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as lines:
        return _LOG_MARKS[path.name] in lines.readline()
    return False


def _is_blank_card(path: Path) -> bool:
    """Return whether the file is what PEFT saves with an adapter: a header, the Hub's empty form and a version."""
    from huggingface_hub import ModelCard, ModelCardData

    form = ModelCard.from_template(ModelCardData()).text.strip()
    rest = path.read_text("utf-8", "replace").replace(form, "", 1)
    return bool(re.fullmatch(r"---\n.*\n---\s+### Framework versions(\s+- PEFT \S+)+\s*", rest, re.DOTALL))
