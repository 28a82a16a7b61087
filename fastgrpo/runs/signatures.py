"""Lists the code that a config would run, and signs it, so that a user's own runs can be told from received ones."""

import hmac
import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fastgrpo.config import Config, TaskConfig, objects, presets
from fastgrpo.core import secrets
from fastgrpo.core.disk import file_digest

MODEL_CODE = "model.trust_remote_code"
_HARMLESS = ("calculator", "fastgrpo.rewards.xml:XMLReward")


@dataclass(frozen=True)
class Code:
    key: str  # the config key that names it
    reference: str
    arguments: str = ""  # they count as code, since a judge's can send a key anywhere

    @property
    def file(self) -> Path | None:
        place = self.reference.rpartition(":")[0]
        return Path(place) if place.endswith(".py") else None

    @property
    def name(self) -> str:
        return self.reference.rpartition(":")[2]


def code_of(config: Config) -> list[Code]:
    """Return all that the config would run beyond fastgrpo's own code, in the sandbox too."""
    found = []
    for task in (config.task, *config.task.mix):
        found += _task_code(task)
    if config.eval.suite and config.eval.suite not in presets.shipped("eval"):  # its tasks may be files
        found.append(Code("eval.suite", config.eval.suite))
    if config.model.trust_remote_code:
        found.append(Code(MODEL_CODE, config.model.name, config.teacher.model or ""))
    found = [replace(code, reference=_without_secrets(code.reference)) for code in found]
    # An object from Python is this process's own, and no file can bring one.
    return [code for code in found if code.reference not in _HARMLESS and not objects.is_object(code.reference)]


def sign(config: Config, known: Collection[str] = ()) -> list[str]:
    """Return this user's signatures of the config's code, where `known` has none and a key can be stored."""
    signatures = set()
    with suppress(OSError):
        for code in code_of(config):
            _make_key()
            own = signatures_of(code)
            if own.isdisjoint(known):
                signatures |= own
    return sorted(signatures)


def signatures_of(code: Code) -> set[str]:
    """Return one signature of the code's place, which survives an edit, and one of its files, which survives a move."""
    if not _key_file().is_file():
        return set()
    identities = [code.reference]
    if code.file and code.file.is_file():
        # The file may import the modules and packages beside it.
        files = [code.file, *sorted(code.file.parent.glob("*.py")), *sorted(code.file.parent.glob("*/*.py"))]
        digests = [file_digest(file) for file in files if file.is_file() and os.access(file, os.R_OK)]
        identities.append(f"{digests}:{code.name}")
    key = _key_file().read_bytes()
    messages = [json.dumps([code.key, identity, code.arguments]).encode() for identity in identities]
    return {hmac.digest(key, message, "sha256").hex()[:32] for message in messages}


def _task_code(task: TaskConfig) -> list[Code]:
    found = [Code("task.rewards", reward.function, _arguments(reward.args)) for reward in task.rewards]
    for key, reference in task.functions:
        if key == "environment":
            found.append(Code("task.environment", reference, _arguments(task.params)))
        elif key == "tools" or (key != "rewards" and _may_be_code(reference)):
            found.append(Code(f"task.{key}", reference))
    if task.solution_writer:
        found.append(Code("task.solution_writer", task.solution_writer))
    if ":" in task.name or _may_be_code(task.name):
        found.append(Code("task.name", task.name))
    if task.tests_column:
        found.append(Code("task.tests_column", task.tests_column))
    return found


def _may_be_code(text: str) -> bool:
    # A placeholder can be filled with anything.
    return objects.names_function(text) or bool(secrets.PLACEHOLDER.search(text))


def _arguments(arguments: object) -> str:
    return _without_secrets(json.dumps(secrets.withheld(arguments), default=str)) if arguments else ""


def _without_secrets(text: str) -> str:
    """Return the same text whether a secret or its placeholder stands in it."""
    return secrets.PLACEHOLDER.sub("...", secrets.withheld(text))


def _key_file() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fastgrpo/signing-key").expanduser()


def _make_key() -> None:
    _key_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError), _key_file().open("xb") as file:
        file.write(os.urandom(32))
