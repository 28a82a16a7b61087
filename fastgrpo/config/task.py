"""The `task` section: what to train on, and what to reward."""

from typing import Any, Self

from pydantic import Field, model_validator

from fastgrpo.config.fields import Integer, Number, Section, Seed


class TaskConfig(Section):
    name: str = Field(min_length=1)
    """A reasoning-gym task. For a mix, a name of your choice."""
    label: str | None = None
    """The name in metrics and results, for when one task appears twice."""
    params: dict[str, Any] = {}
    """The task's own settings; `fastgrpo tasks NAME` shows them."""
    size: Integer | None = Field(None, ge=1)
    """How many training problems to cycle through. Unset: fresh ones at every step."""
    seed: Seed = 42
    """Chooses the problems, held-out ones included."""
    accuracy_weight: Number = Field(1.0, ge=0)
    """The reward for a right answer."""
    format_weight: Number = Field(0.2, ge=0)
    """The reward for perfect tags; imperfect ones earn a part of it."""
    partial_credit: bool = False
    """Reward a wrong answer with half of reasoning-gym's partial score."""
    curriculum: bool = False
    """Move through the task's levels, to where groups still have signal."""
    weight: Number = Field(1.0, gt=0)
    """In a mix: this task's share of the prompts, relative to the others."""
    mix: list["TaskConfig"] = []
    """Tasks to train on together, each with the keys of this section."""

    @property
    def title(self) -> str:
        return self.label or self.name

    @property
    def parts(self) -> list["TaskConfig"]:
        """The tasks of a mix, or this task alone. A part inherits the settings that it does not give."""
        own = {"name", "label", "weight", "mix"}
        inherited = {key: getattr(self, key) for key in type(self).model_fields.keys() - own}
        return [
            part.model_copy(update={k: v for k, v in inherited.items() if k not in part.model_fields_set})
            for part in self.mix
        ] or [self]

    @model_validator(mode="after")
    def _check(self) -> Self:
        titles = [part.title for part in self.mix]
        if twice := [title for title in titles if titles.count(title) > 1]:
            raise ValueError(f"'{twice[0]}' is in the mix twice: give each its own label")
        if any(part.mix for part in self.mix):
            raise ValueError("a mix cannot hold another mix")
        for key in {"seed", "size"} & self.params.keys():
            raise ValueError(f"{key} is not a param: set task.{key}")
        return self
