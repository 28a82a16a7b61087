"""Finds the harness's tasks, refuses those that run a model's output, and loads their data."""

import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from fastgrpo.core import UserError, suggest

# Not every task that runs an answer says so. sympy's parser, which math-verify calls, gives its text to `eval`.
_RUNS_TEXT = re.compile(r"(?<![\w.])(eval|exec)\(|\b(subprocess|code_eval|math_verify|math_grader|parse_expr)\b")
_ONLY_SCORES_TEXT = ("multiple_choice", "loglikelihood", "loglikelihood_rolling")

TaskConfig = Mapping[str, Any]  # a task's or a group's YAML, in which each function is still only a path


class Tasks:
    """The tasks, groups, tags, YAML files and folders that the user named, checked and with their data loaded."""

    def __init__(self, wanted: Sequence[str], metadata: dict[str, Any]) -> None:
        self.names = [name for name in wanted if not _is_local(name)]
        files = [file for name in wanted if _is_local(name) for file in _yaml_files(Path(name).expanduser())]
        local = {file: _read(file) for file in files}
        # The harness takes a task as a file, but a group only by its name and folder.
        groups = {file: local.pop(file)["group"] for file in list(local) if "group" in local[file]}
        if len({file.parent for file in groups}) > 1:
            raise UserError("--lm-eval: the harness takes local groups from one folder only.")
        self.names += groups.values()
        self.include_path = next((file.parent for file in groups), None)
        needs_index = bool(self.names)  # of the harness's own tasks, which is slow to build
        self.manager = TaskManager(include_path=self.include_path, include_defaults=needs_index, metadata=metadata)

        for name in self.names:
            if name not in self.manager.task_index:
                hint = suggest(name, self.manager.all_tasks)
                raise UserError(f"--lm-eval: the harness has no task {name}. {hint} `lm_eval ls tasks` lists them.")
        items: list[str | TaskConfig] = [*self.names, *local.values()]
        for item in items:
            _check_safe(self._configs(item))
        members = [_name(config) for group in groups.values() for config in islice(self._configs(group), 1, None)]
        # A folder holds a group beside its members, and the harness refuses a task that is named twice.
        self.files = [file for file, config in local.items() if config["task"] not in members]
        self.names = [name for name in self.names if name not in members]
        self.loaded = self._load()

    def specs(self) -> list[Any]:
        """Return the tasks as the harness's own command hands them to its evaluator."""
        return [*self.names, *(load_yaml(file) for file in self.files)]

    def counts(self, limit: int | None) -> dict[str, int]:
        sizes = {name: len(task.eval_docs) for name, task in self.loaded.items()}
        return {name: min(size, limit or size) for name, size in sizes.items()}

    def generation_settings(self) -> list[Mapping[str, Any]]:
        """Return the decoding settings of each task that has the model write."""
        writing = [task for task in self.loaded.values() if task.OUTPUT_TYPE not in _ONLY_SCORES_TEXT]
        return [task.config.generation_kwargs or {} for task in writing]

    def _configs(self, item: str | TaskConfig) -> Iterator[TaskConfig]:
        """Yield the config of a task, group or tag, and those of all that it holds. No task's code is imported."""
        if isinstance(item, str):
            entry = self.manager.task_index.get(item)
            if entry and entry.cfg:
                yield from self._configs(entry.cfg)
            elif entry:
                for name in sorted(entry.tags):
                    yield from self._configs(name)
            return
        yield item
        members = item.get("task")
        for member in members if isinstance(members, list) else ():
            if isinstance(member, Mapping) and not isinstance(member.get("task"), list):  # a name, with overrides
                yield from self._configs(_name(member))
            yield from self._configs(member)

    def _load(self) -> dict[str, Any]:
        # As the harness does: a task may shuffle its choices, and `datasets` keeps the first outcome in its cache.
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        with _explaining("the tasks"):
            tasks = self.manager.load(self.specs())["tasks"]
        for name, task in tasks.items():
            if getattr(task, "MULTIMODAL", False):
                raise UserError(f"--lm-eval: {name} has pictures or sound, and only tasks of text are supported.")
        return tasks


def _name(config: TaskConfig) -> str:
    return str(config.get("group") or config.get("task"))


def _is_local(name: str) -> bool:
    """Return whether the name is a path. As in the harness, a folder never hides a task: write ./NAME for it."""
    return "/" in name or name.endswith((".yaml", ".yml")) or name in (".", "..")


def _yaml_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"--lm-eval: there is no {path}.")
    files = sorted(path.glob("*.yaml")) if path.is_dir() else [path]
    if not files or files[0].suffix != ".yaml":
        raise UserError(f"--lm-eval: {path} is neither a .yaml file nor a folder with one.")
    return [file.resolve() for file in files]


def _read(file: Path) -> TaskConfig:
    with _explaining(str(file)):
        config = load_yaml(file, resolve_func=False)
    if "task" not in config:
        raise UserError(f"--lm-eval: {file} is not a task of the harness: it has no key `task`.")
    return config


def _check_safe(configs: Iterable[TaskConfig]) -> None:
    for config in configs:
        can_run = config.get("output_type") not in _ONLY_SCORES_TEXT and any(map(_RUNS_TEXT.search, _code_of(config)))
        if can_run or config.get("unsafe_code", False) is not False:
            raise UserError(
                f"--lm-eval: {_name(config)} may run the model's output as code, outside "
                "fastgrpo's sandbox. Export the model, and run the harness on it in a container."
            )


def _code_of(config: TaskConfig) -> Iterator[str]:
    """Yield the names of the task's metrics, and the source of each file that scores or filters its answers."""
    for text in _texts([config.get(key) for key in ("class", "process_results", "filter_list", "metric_list")]):
        folder, _, function = text.rpartition("/")
        module = Path(folder, function.rpartition(".")[0].replace(".", "/") + ".py")
        yield module.read_text("utf-8", "replace") if Path(text).is_absolute() and module.is_file() else text


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each task's code, and each source of data, has errors of its own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(".")
        remedy = "Check the task's file, and that its data can be reached; gated data needs `hf auth login`."
        if isinstance(error, ImportError):
            remedy = "Install what the task needs."
        raise UserError(f"--lm-eval: cannot load {what} ({cause}). {remedy}") from error
