"""Evaluation suites. The format is reasoning-gym's own, with one key of ours."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from fastgrpo.config import TaskConfig, presets, validate, yaml_files
from fastgrpo.config.fields import Integer, Number, Section, Seed
from fastgrpo.core import UserError, suggest
from fastgrpo.evaluation.summary import EvalSet
from fastgrpo.gym import Gym
from fastgrpo.problems import GymTask
from fastgrpo.problems.gym_task import GeneratorError
from fastgrpo.rollouts.prompts import gym_instructions

log = logging.getLogger(__name__)

# reasoning-gym's keys for the model that it runs, for API providers and for its own output.
_IGNORED = {
    *("model", "model_path", "dtype", "provider", "max_concurrent"),
    *("output_dir", "eval_dir", "save_metadata", "save_full_results"),
}
# Their generators take from 10 ms to a second for a problem, so a dry run makes just one.
SLOW_TASKS = {
    *("advanced_geometry", "countdown", "futoshiki", "game_of_life", "game_of_life_halting", "jugs"),
    *("intermediate_integration", "knight_swap", "number_sequence", "polynomial_equations", "puzzle24"),
    *("polynomial_multiplication", "quantum_lock", "rearc", "rubiks_cube", "simple_integration"),
    *("sokoban", "sudoku", "word_ladder", "zebra_puzzles"),
}


class _Dataset(Section):
    dataset: str = Field(min_length=1)
    size: Integer | None = Field(None, ge=1)
    seed: Seed | None = None
    params: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _gather_params(cls, entry: Any) -> Any:
        """Accept a bare name, params that stand beside the name, and a size and seed among the params."""
        if not isinstance(entry, dict):
            return {"dataset": entry} if isinstance(entry, str) else entry
        params = entry.get("params") or {}
        if not isinstance(params, dict):
            return entry  # validation refuses it
        flat = params | {key: value for key, value in entry.items() if key != "params"}
        own = {key: flat.pop(key) for key in ("dataset", "size", "seed") if key in flat}
        return own | {"params": flat}


class _Category(Section):
    category: str = Field(min_length=1)
    datasets: list[_Dataset] = Field(min_length=1)


def _either(name: str, other: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(name, other), **limits)


class Suite(Section):
    categories: list[_Category] = Field(min_length=1)
    default_size: Integer = _either("default_size", "dataset_size", 500, ge=1)
    default_seed: Seed | None = _either("default_seed", "dataset_seed")
    max_tokens: Integer | None = Field(None, ge=1)
    temperature: Number | None = Field(None, ge=0)
    top_p: Number | None = Field(None, gt=0, le=1)
    developer_prompt: str | None = _either("developer_prompt", "system_prompt")
    system_prompt_id: str | None = None
    developer_role: Literal["system", "developer", "user"] | None = _either("developer_role", "system_role")
    eval_repeats: Integer | None = _either("eval_repeats", "completions_per_prompt", ge=1)
    held_out: bool = False  # take only questions that fastgrpo never trains on, instead of each seed's first items

    def settings(self) -> dict[str, Any]:
        """Return the config keys that the suite sets."""
        prompt = self.developer_prompt or self.system_prompt_id
        # reasoning-gym's files give a prompt either by name or in full.
        named = gym_instructions() if prompt else {}
        if self.system_prompt_id and self.system_prompt_id not in named:
            advice = suggest(self.system_prompt_id, named)
            raise UserError(f"Unknown system_prompt_id '{self.system_prompt_id}'. {advice}")
        settings = {
            "rollout.max_tokens": self.max_tokens,
            "eval.temperature": self.temperature,
            "eval.top_p": self.top_p,
            "eval.samples": self.eval_repeats,
            "prompt.system": named.get(prompt or "", prompt),
            "prompt.style": "think" if prompt else None,
            "prompt.role": self.developer_role,
            "task.extract": "tags" if prompt else None,
        }
        return {key: value for key, value in settings.items() if value is not None}

    def resized(self, size: int) -> "Suite":
        """Return this suite with `size` problems for every task."""
        content = self.model_dump(exclude={"categories": {"__all__": {"datasets": {"__all__": {"size"}}}}})
        return validate(Suite, content | {"default_size": size})

    def open(self, gym: Gym, extract: str | None = None) -> tuple[dict[str, GymTask], list[EvalSet]]:
        """Return the tasks and their problems. `extract` is the `task.extract` that suits the prompt."""
        entries = self._entries(gym, extract)  # every name and param is checked before any problem is made
        log.info("Making the problems of %d tasks.", len(entries))
        eval_sets = []
        for category, task, size in entries:
            problems = task.held_out("eval", size) if self.held_out else task.first_items(size)
            eval_sets.append(EvalSet(task.name, problems, category))
        return {task.name: task for _, task, _ in entries}, eval_sets

    def check(self) -> None:
        """Refuse a wrong name or param."""
        with Gym() as gym:
            self._entries(gym)

    def counts(self) -> dict[str, tuple[str | None, int]]:
        """Return each task's category and size. Only held-out problems can run short, so only they are all made."""
        with Gym() as gym:
            entries = self._entries(gym)
            for _, task, size in entries:
                if self.held_out and task.config.name not in SLOW_TASKS:
                    task.held_out("eval", size)
                    continue
                try:
                    task.first_items(1)
                except GeneratorError:  # one failure may be bad luck
                    task.first_items(min(size, 8))
        return {task.name: (category, size) for category, task, size in entries}

    def _entries(self, gym: Gym, extract: str | None = None) -> list[tuple[str, GymTask, int]]:
        """Return each task with its category and size."""
        entries = []
        seen: Counter[str] = Counter()
        for category in self.categories:
            for entry in category.datasets:
                name = entry.dataset.rpartition(":")[2]
                seen[name] += 1
                label = f"{name}#{seen[name]}" if seen[name] > 1 else None
                seed = next(seed for seed in (entry.seed, self.default_seed, 42) if seed is not None)
                size = entry.size or self.default_size
                content = {"name": entry.dataset, "label": label, "params": entry.params, "seed": seed}
                config = validate(TaskConfig, content | {"extract": extract})
                if entry.dataset == "acre" and not self.held_out:  # its items depend on the dataset's size
                    config = config.model_copy(update={"params": config.params | {"size": size}})
                entries.append((category.category, GymTask(config, gym, run_seed=0), size))
        return entries


def load_suite(reference: str | Path) -> Suite:
    path = presets.find("eval", reference)
    content = {key: value for key, value in yaml_files.read_mapping(path).items() if key not in _IGNORED}
    if "category" in content and "categories" not in content:  # reasoning-gym's older files hold just one
        content["categories"] = [{key: content.pop(key, None) for key in ("category", "datasets")}]
    content = validate(Suite, content, str(path)).model_dump()  # every entry is then a mapping
    for category in content["categories"]:
        for entry in category["datasets"]:
            if ".py:" in entry["dataset"]:  # a `file.py:Class` is relative to the suite's folder
                entry["dataset"] = str(path.parent.absolute() / Path(entry["dataset"]).expanduser())
    return validate(Suite, content)
