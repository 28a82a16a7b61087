"""The run folder and its files."""

import filecmp
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from itertools import chain, count
from pathlib import Path
from typing import Any

from fastgrpo.config import Config, Reference, load_config, yaml_files
from fastgrpo.config.earlier import migrated
from fastgrpo.config.layers import FORMAT_VERSION
from fastgrpo.config.references import anchored
from fastgrpo.config.secrets import keep_secrets, without_secrets
from fastgrpo.core import UserError, hardware, manifest
from fastgrpo.core.disk import PARTIAL, check_writable, delete, discard, scratch_folder, staged
from fastgrpo.core.secrets import map_text
from fastgrpo.core.textfiles import read_records, write_text
from fastgrpo.runs import signatures
from fastgrpo.runs.digests import Digests

log = logging.getLogger(__name__)

_LIBRARIES = ("fastgrpo", "torch", "transformers", "trl", "peft", "reasoning_gym", "bitsandbytes", "unsloth", "vllm")
MARKERS = ("adapter_config.json", "config.json")  # they make a folder loadable, as an adapter or as a whole model
STEP = "step.txt"
_SAVED = ("README.md", STEP, *manifest.ADAPTER_FILES, *manifest.MODEL_FILES, *manifest.TOKENIZER_FILES)
SET_ASIDE = "set-aside-"
PUBLISHED = ".published"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.rollouts = path / "rollouts.jsonl"
        self.validation = path / "validation.jsonl"
        self.alerts = path / "alerts.jsonl"
        self.logs = [self.metrics, self.rollouts, self.validation, self.alerts]
        self.warm_metrics = path / "warm_start.jsonl"
        self.examples = path / "examples.jsonl"
        self.prompt = path / "prompt.json"
        self.clock = path / "clock.json"
        self.evaluation = path / "eval.json"
        self.eval_problems = path / "eval_problems.jsonl"
        self.suite = path / "suite.json"
        self.eval_settings = path / "settings.yaml"  # what a stand-alone evaluation has in place of a config
        self.report = path / "report.html"
        self.evals = path / "evals"
        self.checkpoints = path / "checkpoints"
        self.published = path / PUBLISHED  # the weights that replicas read, while a command runs
        self.best = self.checkpoints / "best"

    @property
    def is_run(self) -> bool:
        """Whether there is a run's config to read. It may be only a copy."""
        return self.config.is_file() and "format_version:" in self.config.read_text("utf-8", "replace")

    @property
    def was_started(self) -> bool:
        """Whether a run was started in this very folder, so that files with a run's names are that run's."""
        has_logged = manifest.is_our_log(self.metrics) or manifest.is_our_log(self.alerts)
        is_new = self.metrics.is_file() and not self.metrics.stat().st_size
        return self.is_run and (has_logged or is_new or any(self.checkpoints.glob("checkpoint-*/place.json")))

    @property
    def has_steps(self) -> bool:
        return any(file.is_file() and file.stat().st_size for file in (self.metrics, self.warm_metrics))

    @property
    def last_step(self) -> int | None:
        """The last step of GRPO that the run has logged."""
        return max((line["step"] for line in read_records(self.metrics)), default=None)

    def replica_log(self, number: int) -> Path:
        return self.path / "replicas" / f"replica-{number}.log"

    def stored(self) -> dict[str, Any]:
        """Return the content of config.yaml, with the keys that its release lacked. Paths follow a moved project."""
        content = without_secrets(self.path, migrated(yaml_files.read_mapping(self.config)))
        origin = content.get("provenance", {}).get("folder")
        if origin:
            for section in ("model", "task", "teacher"):
                content[section] = map_text(content[section], lambda text: _relocate(text, origin, self.path))
        return content

    def provenance(self) -> dict[str, Any]:
        return self.stored().get("provenance", {})

    def digests(self) -> Digests | None:
        """Return the run's digests, or None for a run from before they were recorded."""
        recorded = self.provenance().get("digests")
        return Digests(**recorded) if recorded else None

    def load_config(self, task: Reference | None = None, settings: Mapping[str, Any] | None = None) -> Config:
        """Load the run's config, with a `task` and `settings` that override it."""
        content = self.stored()
        origin = content.pop("provenance", {}).get("folder")
        if not origin or content.pop("format_version") != FORMAT_VERSION:
            return load_config(self.config, task, settings)  # no path was relocated, or the version is to be refused
        return load_config(anchored(content, self.path), task, settings)

    def own_files(self) -> list[Path]:
        """Return what exists under the names that a run writes, other than its config."""
        paths = [*self.logs, self.warm_metrics, self.examples, self.prompt, *self.checkpoints.glob("warm-*")]
        paths += [self.evaluation, self.eval_problems, self.suite, self.report, self.best, self.clock]
        for pattern in _SAVED:
            paths += sorted(self.path.glob(pattern.partition("/")[0]))
        paths += self.checkpoints.glob("checkpoint-*")
        return [path for path in paths if os.path.lexists(path)]

    def check_available(self) -> None:
        """Refuse a folder where a run would write over files that are not a run's own."""
        check_writable(self.path)
        if self.was_started:
            return
        taken = [path for path in self.own_files() if path != self.metrics or path.stat().st_size]
        if self.config.exists() and not self.is_run:
            taken.insert(0, self.config)
        if taken:
            name = taken[0].relative_to(self.path)
            raise UserError(f"{self.path} is not a fastgrpo run, and already holds {name}. Choose another --output.")

    def start(self, config: Config, provenance: Mapping[str, Any], digests: Digests) -> None:
        """Write config.yaml, with what `provenance` and `digests` say of the run."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.config.exists() and not self.was_started:
            self.keep([self.config])
        self.metrics.touch()
        versions = {name: metadata.version(name) for name in _LIBRARIES if hardware.is_installed(name)}
        record = dict(provenance, versions=versions, folder=str(self.path.resolve()), digests=asdict(digests))
        record["signatures"] = signatures.sign(config)
        stored = config.updated("rollout", servers=[])  # they serve one command, and --gpus gives them new ports
        content = {"format_version": FORMAT_VERSION, **stored.resolved(), "provenance": record}
        write_text(self.config, yaml_files.dump(content))
        keep_secrets(self.path, config)

    def adopt(self, config: Config) -> None:
        """Take a finished run as this user's, with the code and secrets of `config`, as if it had been trained now."""
        keep_secrets(self.path, config)
        content = yaml_files.read_mapping(self.config)
        known = content.setdefault("provenance", {}).setdefault("signatures", [])
        new = signatures.sign(config, known)
        if new:
            known += new
            write_text(self.config, yaml_files.dump(content))

    def save_weights(self, save: Callable[[Path], None], step: int) -> None:
        """Save the final weights at the top of the folder. Their config arrives last, so it marks them as whole."""
        with scratch_folder(self.path) as scratch:
            save(scratch)
            (scratch / STEP).write_text(f"{step}\n")
            if os.path.lexists(self.path / "README.md"):  # whatever it says, PEFT's blank card says less
                (scratch / "README.md").unlink(missing_ok=True)
            moves = {file: self.path / file.name for file in sorted(scratch.iterdir(), key=_is_marker)}
            self.keep([old for new, old in moves.items() if old.exists() and not filecmp.cmp(new, old, shallow=False)])
            for file, target in moves.items():
                with staged(target, large=True) as new:
                    file.rename(new)

    def withdraw_result(self, checkpoints: Sequence[Mapping[str, str]]) -> None:
        """Move the final weights and their evaluation to `set-aside-N`, before the run trains further.

        `checkpoints` has the checksums of those that the weights could have come from.
        """
        names = {*_SAVED, *chain(*checkpoints)} - {"README.md"}
        saved = set(chain.from_iterable(self.path.glob(name) for name in names))
        files = [*self._evaluation_files(), *sorted(saved, key=_is_marker, reverse=True)]
        if has_weights(self.path):
            self.archive(files)
            return
        # A kill may have left a part of the weights. Any other file may be the user's.
        ours = {STEP}.union(*(manifest.unchanged(self.path, checksums) for checksums in checkpoints))
        for file in saved & {self.path / name for name in ours}:
            discard(file)
        if is_report(self.report):  # of the run so far, which will write it again
            files.remove(self.report)
        self.keep([file for file in files if file.exists()])

    def withdraw_evaluation(self) -> None:
        if self.evaluation.exists():
            self.archive(self._evaluation_files())

    def _evaluation_files(self) -> list[Path]:
        """Return the evaluation's files. eval.json is last: without it, the others count as unfinished."""
        return [path for path in (self.report, self.suite, self.eval_problems, self.evaluation) if path.exists()]

    def archive(self, files: Sequence[Path]) -> None:
        """Set the files aside with a copy of the config. They are copied first, so a kill cannot part them."""
        archive = self._unused_set_aside()
        with staged(archive) as folder:
            folder.mkdir()
            write_text(folder / self.config.name, yaml_files.dump(self.stored()))  # which holds no secret
            for file in filter(Path.exists, [*files, self.prompt]):
                target = folder / file.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
        for file in files:
            discard(file)
        log.info("The earlier result is now in %s.", archive)

    def _unused_set_aside(self) -> Path:
        folders = (self.path / f"{SET_ASIDE}{number}" for number in count(1))
        return next(folder for folder in folders if not os.path.lexists(folder))

    def keep(self, paths: Sequence[Path]) -> None:
        """Set aside, with a warning, files that the run did not write or that have been edited since."""
        if paths:
            names = ", ".join(str(path.relative_to(self.path)) for path in paths)
            folder = self.set_aside(paths)
            log.warning("Moved %s to %s: the run needs the place, and did not write that.", names, folder)

    def set_aside(self, paths: Iterable[Path]) -> Path:
        """Move these files into a new folder `set-aside-N`, and return it."""
        folder = self._unused_set_aside()
        for path in paths:
            target = folder / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return folder

    def remove_leftovers(self) -> None:
        """Delete the partial files of writes that a kill cut short."""
        for path in (*self.path.glob(f"{PARTIAL}*"), *self.checkpoints.glob(f"{PARTIAL}*")):
            delete(path)


def in_stored_precision(config: Config) -> Config:
    """Read `auto` as float32 on a CPU, since a run that takes bfloat16 there says so in its config."""
    if config.model.dtype == "auto" and not hardware.has_nvidia_gpu():
        return config.updated("model", dtype="float32")
    return config


def has_weights(path: Path) -> bool:
    return any((path / marker).is_file() for marker in MARKERS)


def is_report(path: Path) -> bool:
    return path.is_file() and b" &middot; fastgrpo</title>" in path.read_bytes()


def _is_marker(file: Path) -> bool:
    return file.name in MARKERS


def _relocate(text: str, origin: str, folder: Path) -> str:
    """Point a path that is gone to where it would be, had it moved with the run from `origin` to `folder`."""
    if not text.startswith("/"):
        return text
    path = text.rpartition(":")[0] if ".py:" in text else text
    moved = os.path.normpath(folder.resolve() / os.path.relpath(path, origin))
    has_moved = not os.path.lexists(path) and os.path.lexists(moved)
    return text.replace(path, moved, 1) if has_moved else text
