"""What a run trained on: digests that show a later change, and the prompts that an evaluation must not repeat."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from fastgrpo.config import Config, TaskConfig
from fastgrpo.core.records import Problem
from fastgrpo.evaluation.lines import PromptLine, read_lines
from fastgrpo.problems import Task
from fastgrpo.rewards.loading import loaded_digest, loaded_digests
from fastgrpo.runs import Digests, RunFolder, Weights
from fastgrpo.runs.digests import base_digest

log = logging.getLogger(__name__)

_NAMED = 3  # overlapping problems
_PROMPT_KEYS = ("prompt_column", "prompt_template", "transform")


def digests_of(config: Config, tasks: Mapping[str, Task]) -> Digests:
    """Return the digests of the tasks' data and functions, and of the weights that `config` starts from."""
    start = _starting_weights(config.model.adapter, config.model.name)
    teacher = Weights(Path(config.teacher.model)) if config.teacher.model else None
    return Digests(
        data={name: task.digest() + loaded_digest(task.config.solution_writer) for name, task in tasks.items()},
        rewards=loaded_digests(task.config for task in tasks.values()),
        start=start.digest() if start else None,
        teacher=teacher.digest() if teacher and teacher.run else None,
        base=base_digest(config.model.name),
    )


class TrainingPrompts:
    """The prompts that some weights trained on, as far as they are known."""

    def __init__(self, rollouts: Iterable[Mapping[str, str]], *, is_complete: bool = True) -> None:
        self.is_complete = is_complete
        self.starts_from_adapter = False
        self.reworded: set[str] = set()  # tasks whose rows were trained on in other words, so a comparison misses them
        self._texts: dict[str, str] = {}  # by their words
        self._by_answer: dict[str | None, set[tuple[str | None, str]]] = defaultdict(set)
        for task, prompt, answer in {(each.get("task"), each["prompt"], each.get("answer")) for each in rollouts}:
            words = _words(prompt)
            self._texts[words] = prompt or words
            self._by_answer[answer].add((task, words))

    @classmethod
    def of_run(cls, run: RunFolder, evaluated: Mapping[str, Task]) -> "TrainingPrompts":
        """Read the prompts of the run, and of each earlier run whose weights it started from."""
        lineage = list(_lineage(run))
        known = [each for each in lineage if each and _prompt_files(each) is not None]
        files = chain.from_iterable(_prompt_files(each) or () for each in known)
        lines = chain.from_iterable(read_lines(file, PromptLine) for file in files)
        prompts = cls(lines, is_complete=len(known) == len(lineage))
        prompts.starts_from_adapter = bool(run.stored()["model"].get("adapter"))
        for trained in chain.from_iterable(each.load_config().task.parts for each in known):
            prompts.reworded |= {name for name, task in evaluated.items() if _rewords(trained, task.config)}
        return prompts

    def overlap(self, problems: Sequence[Problem]) -> int | None:
        """Count the problems that were trained on. Return None if none is known to have been, but some may have."""
        pairs = [(problem.question, self._twin(problem)) for problem in problems]
        found = [(question, twin) for question, twin in pairs if twin]
        count = len(found)
        for question, twin in found[:_NAMED]:
            log.info("Held out: %.120r. Trained on: %.120r.", question, twin)
        is_sure = self.is_complete and not any(problem.task in self.reworded for problem in problems)
        return count if count or is_sure else None

    def _twin(self, problem: Problem) -> str | None:
        """Return a prompt that was this question, or had its answer and differed only by a hint."""
        words = _words(problem.question)
        if words in self._texts:
            return self._texts[words]
        for task, other in self._by_answer.get(problem.answer, ()):
            may_be_twin = problem.answer is not None or task != problem.task
            if may_be_twin and (_adds_words(words, other) or _adds_words(other, words)):
                return self._texts[other]
        return None


def _lineage(run: RunFolder) -> Iterator[RunFolder | None]:
    """Yield the run and its ancestors, and then None if starting weights are foreign, gone or changed."""
    seen = set()
    while run.path.resolve() not in seen:
        yield run
        seen.add(run.path.resolve())
        model = run.stored()["model"]
        recorded = run.digests()
        start = _starting_weights(model.get("adapter"), model["name"])
        digest = recorded.start if recorded else None
        if not (start or digest):
            return
        if not (start and start.run) or (digest and digest != start.digest()):
            break
        run = start.run
    yield None


def _starting_weights(adapter: str | None, model: str) -> Weights | None:
    """Return the starting adapter, or else the model if a run of ours trained it."""
    if adapter:
        return Weights(Path(adapter))
    return Weights(Path(model)) if Weights(Path(model)).run else None


def _prompt_files(run: RunFolder) -> list[Path] | None:
    """Return the files that list what the run trained on, or None if any has been deleted."""
    stored = run.stored()
    ended_at_start = not run.last_step and Weights(run.path).step == 0  # as eval.target can make it
    grpo_steps = 0 if ended_at_start else stored["train"]["steps"]
    steps = {run.rollouts: grpo_steps, run.examples: stored["warm_start"]["steps"]}
    files = [file for file, count in steps.items() if count]
    return files if all(file.is_file() for file in files) else None


def _rewords(trained: TaskConfig, evaluated: TaskConfig) -> bool:
    """Return whether both read the same rows but make other prompts of them, and so hold out other rows."""
    source = evaluated.eval_data or (None if evaluated.eval_split else evaluated.data)
    if not (source and trained.data and Path(source).name == Path(trained.data).name):
        return False
    return any(getattr(trained, key) != getattr(evaluated, key) for key in _PROMPT_KEYS)


def _words(text: str) -> str:
    """Return the text's words and signs, each between spaces, so that `2 + 3` is no part of `12 + 3`."""
    return " ".join(["", *re.findall(r"\w+|\S", text), ""])


def _adds_words(short: str, long: str) -> bool:
    """Return whether `long` is `short` with prose around it. `1 + 2 + 0` is another problem than `1 + 2`."""
    return short in long and bool(re.search(r"[^\W\d]{2}", long.replace(short, " ", 1)))
