"""Refuses to run the code of a run that came from someone else."""

import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from fastgrpo.config import Config, Reference, TaskConfig, presets
from fastgrpo.core import UserError
from fastgrpo.core.secrets import map_text
from fastgrpo.runs.folder import SET_ASIDE, RunFolder, has_weights
from fastgrpo.runs.signatures import MODEL_CODE, Code, code_of, signatures_of
from fastgrpo.runs.weights import Weights

TASK_KEYS = tuple(f"task.{key}" for key in TaskConfig.model_fields)
SCORING_KEYS = ("task.rewards", "task.tests_column", "task.environment", "eval.suite")  # answering runs none of these


def check_run(run: RunFolder, config: Config, exempt: Collection[str] = ()) -> None:
    """Refuse `config` if it takes code from `run` that this user did not train with, but for the `exempt` keys."""
    wanted = {(code.key, code.reference) for code in code_of(config)}
    for code in code_of(run.load_config()):
        # A permission for the model's code would also hold for another model.
        is_used = config.model.trust_remote_code if code.key == MODEL_CODE else (code.key, code.reference) in wanted
        if is_used and code.key not in exempt and not _is_own(code, run):
            raise UserError(
                f"{run.config} would run code that you are not known to have trained with: "
                f"{code.key} ({code.reference}). If you trust it, add --trust-remote-code "
                "(trust_remote_code=True in Python)."
            )


def check_sources(sources: Iterable[Reference | None], config: Config, settings: Mapping[str, Any]) -> None:
    """Call `check_run` for each source of `config` that is a run's config.yaml or its weights."""
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | Path)]
    for path in paths:
        run = RunFolder(path.parent) if path.name == "config.yaml" else Weights(path).run
        if run and (run.was_started or (run.is_run and has_weights(run.path))):
            check_run(run, config, keys_given(config, settings))


def keys_given(config: Config, settings: Mapping[str, Any], task: Reference | None = None) -> set[str]:
    """Return the keys whose values the user gave. The parts of a mix keep their own."""
    keys = set(settings)
    if isinstance(task, Mapping):
        keys |= {f"task.{key}" for key in task}
    return keys & {MODEL_CODE} if config.task.mix else keys


def _is_own(code: Code, run: RunFolder) -> bool:
    if code.file and code.name.isidentifier() and code.file.parent == presets.folder("tasks"):
        return True
    provenance = run.provenance()
    if provenance.get("signatures"):
        return not signatures_of(code).isdisjoint(provenance["signatures"])
    return _is_unmoved_project_code(code, run)


def _is_unmoved_project_code(code: Code, run: RunFolder) -> bool:
    """Return whether an unsigned run's code is a file of the project around it, and nothing has moved."""
    here = run.path.resolve()
    if here.name.startswith(SET_ASIDE):
        here = here.parent
    origin = run.provenance().get("folder")
    if origin not in (None, str(here)):
        return False
    is_sandboxed = code.reference == "python" or code.key == "task.tests_column"
    if is_sandboxed or code.reference.startswith("textarena:"):
        return origin is not None
    if code.file:
        # Only a path that was stored as an absolute one counts. A relative one follows the folder to any machine.
        stored_texts: list[str] = []
        map_text(run.stored()["task"], stored_texts.append)
        file = code.file if code.reference in stored_texts else None
    else:
        file = _local_module(code.reference) if origin else None
    if file is None or file != file.resolve() or not code.name.isidentifier():
        return False
    is_elsewhere = any(file.is_relative_to(Path(folder).resolve()) for folder in (here, sys.prefix, sys.base_prefix))
    return not is_elsewhere and file.parts[:2] == here.parts[:2]


def _local_module(reference: str) -> Path | None:
    """Return the file or package in the working folder that holds `module:name`."""
    top = reference.partition(":")[0].partition(".")[0]
    return next((path for path in (Path.cwd() / f"{top}.py", Path.cwd() / top) if path.exists()), None)
