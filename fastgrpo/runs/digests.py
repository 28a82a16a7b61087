"""Hashes of what a config only names: its data, functions and weights. They show a later change."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fastgrpo.core.disk import file_digest

log = logging.getLogger(__name__)

_TOKENIZER = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja")
_SETTINGS = ("config.json", "generation_config.json", *_TOKENIZER)
_IGNORED_KEYS = ("transformers_version", "_name_or_path")  # they say who saved the model, and not what it is
_CUSTOM_DATASET_LENGTH = 64  # only the digest of a user's own ProceduralDataset is this long, and only it covers code
_OTHER_SCHEME = "The code of %s may have changed since the run began: another version of fastgrpo hashed it."


@dataclass(frozen=True)
class Digests:
    data: dict[str, str]  # by task, as DATA@SCHEME:WRITER: the data's digest, how code is hashed, the writer's digest
    rewards: dict[str, str]  # by function, the task's other functions included
    start: str | None = None  # of the trained weights that the run started from
    teacher: str | None = None  # of the teacher's weights, if a run trained them
    base: str | None = None  # of the base model's weights, config and tokenizer, if they are local files

    def changed_data(self, now: "Digests") -> list[str]:
        """Return the tasks whose data has changed. Code that was hashed by another scheme only gets a warning."""
        changed = []
        for name in _different(self.data, now.data):
            data, _, code = now.data[name].partition("@")
            is_custom = len(data) == _CUSTOM_DATASET_LENGTH
            has_other_rows = not is_custom and not self.data[name].startswith(data)
            has_code = is_custom or not code.endswith(":")
            if has_other_rows or self._scheme() == now._scheme():
                changed.append(name)
            elif has_code:
                log.warning(_OTHER_SCHEME, name)
        return changed

    def changed_rewards(self, now: "Digests") -> list[str]:
        """Return the functions whose code has changed. Those that were hashed by another scheme only get a warning."""
        names = _different(self.rewards, now.rewards)
        if self._scheme() == now._scheme():
            return names
        for name in names:
            log.warning(_OTHER_SCHEME, name)
        return []

    def _scheme(self) -> str:
        """Return the number of the scheme by which code was hashed. The first one was stored without a number."""
        found = re.search(r"@(\d+):", "".join(self.data.values()))
        return found[1] if found else "1"


def _different(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name, digest in now.items() if before.get(name, digest) != digest]


def base_digest(model: str) -> str | None:
    """Hash a local model's weights and settings. Return None for a model on the Hub, whose revision says as much."""
    path = Path(model)
    if path.is_file():
        return files_digest([path])
    files = list(path.glob("*.safetensors")) or list(path.glob("pytorch_model*.bin"))
    settings = [path / name for name in _SETTINGS if (path / name).is_file()]
    return files_digest([*files, *settings]) if files else None


def files_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        status = file.stat()
        digest.update(_file_digest(file.resolve(), status.st_size, status.st_ctime_ns).encode())
    return digest.hexdigest()[:16]


@cache
def _file_digest(file: Path, size: int, changed_at: int) -> str:
    """Hash a file once for each `size` and `changed_at`, since reading a model takes seconds."""
    if file.name.endswith("config.json"):  # it counts by its values, whatever their layout
        with suppress(ValueError, AttributeError):  # loading the model will say what is wrong with it
            values = json.loads(file.read_bytes())
            if file.name == "generation_config.json":  # of which a run reads only where to stop
                return json.dumps([values.get("eos_token_id"), values.get("stop_strings")])
            return json.dumps({key: value for key, value in values.items() if key not in _IGNORED_KEYS}, sort_keys=True)
    return file_digest(file)
