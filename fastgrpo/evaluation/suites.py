"""Evaluation suites. The format is reasoning-gym's own, with two keys of ours."""

from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from fastgrpo.config import TaskConfig, presets, validate, yaml_files
from fastgrpo.config.fields import Integer, Number, Section, Seed
from fastgrpo.errors import UserError, suggest
from fastgrpo.evaluation.harness import Exam
from fastgrpo.gym import Gym
from fastgrpo.problems.gym_task import GymTask
from fastgrpo.problems.prompts import gym_instructions

# reasoning-gym's keys for API providers and for its own output.
_IGNORED = {
    "model",
    "provider",
    "output_dir",
    "max_concurrent",
    "save_metadata",
    "save_full_results",
    "eval_dir",
}


class _Dataset(Section):
    dataset: str
    size: Integer | None = Field(None, ge=1)
    seed: Seed | None = None
    params: dict[str, Any] | None = None


class _Category(Section):
    category: str
    datasets: list[_Dataset] = Field(min_length=1)


class Suite(Section):
    model_config = ConfigDict(validate_by_name=True)

    categories: list[_Category] = Field(min_length=1)
    default_size: Integer = Field(500, ge=1)
    default_seed: Seed | None = None
    max_tokens: Integer | None = Field(None, ge=1)
    temperature: Number | None = None
    top_p: Number | None = None
    developer_prompt: str | None = Field(
        None, validation_alias=AliasChoices("developer_prompt", "system_prompt")
    )
    system_prompt_id: str | None = None
    developer_role: str | None = Field(None, validation_alias=AliasChoices("developer_role", "system_role"))
    eval_repeats: Integer | None = Field(
        None, validation_alias=AliasChoices("eval_repeats", "completions_per_prompt")
    )
    held_out: bool = False
    """Take only questions that fastgrpo never trains on, instead of each seed's first items."""
    max_prompt_tokens: Integer = Field(4096, ge=1)
    """The room for prompts; the context is this plus max_tokens."""

    def settings(self) -> dict[str, Any]:
        """The config keys that the suite sets."""
        prompt = self.developer_prompt or self.system_prompt_id
        # reasoning-gym's files give a prompt either by name or in full.
        named = gym_instructions() if prompt else {}
        if self.system_prompt_id and self.system_prompt_id not in named:
            raise UserError(
                f"Unknown system_prompt_id '{self.system_prompt_id}'. {suggest(self.system_prompt_id, named)}"
            )
        settings = {
            "rollout.max_tokens": self.max_tokens,
            "eval.temperature": self.temperature,
            "eval.top_p": self.top_p,
            "eval.samples": self.eval_repeats,
            "prompt.system": named.get(prompt or "", prompt),
            "prompt.style": "think" if prompt else None,
            "prompt.role": self.developer_role,
        }
        return {key: value for key, value in settings.items() if value is not None}

    def open(self, gym: Gym, size: int | None) -> tuple[list[GymTask], list[Exam]]:
        entries = [(category.category, entry) for category in self.categories for entry in category.datasets]
        seen: Counter[str] = Counter()
        tasks = []
        for _, entry in entries:
            seen[entry.dataset] += 1
            label = f"{entry.dataset}#{seen[entry.dataset]}" if seen[entry.dataset] > 1 else None
            params = dict(entry.params or {})
            params.pop("size", None)
            seeds = [params.pop("seed", None), entry.seed, self.default_seed, 42]
            seed = next(seed for seed in seeds if seed is not None)
            config = validate(
                TaskConfig, {"name": entry.dataset, "label": label, "params": params, "seed": seed}
            )
            tasks.append(GymTask(config, gym, run_seed=0))
        exams = []
        for task, (category, entry) in zip(tasks, entries, strict=True):
            count = size or entry.size or self.default_size
            problems = task.held_out("eval", count) if self.held_out else task.first_items(count)
            if not problems:
                raise UserError(f"{task.name} made no problems. Change its params in the suite.")
            exams.append(Exam(task.name, problems, category))
        return tasks, exams


def load_suite(reference: str | Path) -> Suite:
    path = presets.find("eval", reference)
    content = {key: value for key, value in yaml_files.read_mapping(path).items() if key not in _IGNORED}
    return validate(Suite, content, str(path))
