"""The lab's arguments. They are checked without importing torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from fastgrpo.config.algorithms import PRESETS, Algorithm
from fastgrpo.config.fields import Integer, Number, Section, Seed
from fastgrpo.config.schema import AlgorithmName
from fastgrpo.core import UserError

_MAX_UPDATES = 200_000


class LabSettings(Section):
    seeds: tuple[Seed, ...] = Field((0, 1, 2), min_length=1)
    betas: tuple[Annotated[Number, Field(ge=0)], ...] = Field((0.0, 1.0), min_length=1)
    algorithm: tuple[AlgorithmName, ...] | None = Field(None, min_length=1)
    rounds: Integer = Field(20, ge=1)
    groups: Integer = Field(8, ge=1, le=1024)
    group_size: Integer = Field(8, ge=2, le=1024)
    updates: Integer = Field(3, ge=1)
    learning_rate: Number = Field(0.5, gt=0)
    epsilon: Number | None = Field(None, gt=0, lt=1)

    @field_validator("seeds", "betas", "algorithm")
    @classmethod
    def _refuse_repeats(cls, values: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        if values and len(set(values)) < len(values):
            raise ValueError("should not repeat a value")
        return values

    def algorithms(self) -> dict[str, Algorithm]:
        """Return the chosen presets as they are, or else GSPO at 0.2. An epsilon replaces both clip bounds."""
        epsilon = self.epsilon or (None if self.algorithm else 0.2)
        algorithms: dict[str, Algorithm] = {name: PRESETS[name] for name in self.algorithm or ("gspo",)}
        for name, preset in algorithms.items():
            if epsilon and preset.clip == "objective":
                algorithms[name] = replace(preset, epsilon=epsilon, epsilon_high=epsilon)
        return algorithms


def parse(arguments: Mapping[str, Any]) -> LabSettings:
    try:
        settings = LabSettings(**{name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        problem = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        if first["type"] == "too_short":
            raise UserError(f"{flag} needs at least one value.") from None
        raise UserError(f"{flag} {problem}, but is {first['input']!r:.80}.") from None
    runs = len(settings.seeds) * len(settings.betas) * len(settings.algorithms())
    updates = runs * settings.rounds * settings.updates
    if updates > _MAX_UPDATES:
        raise UserError(f"That makes {updates:,} updates; the limit is {_MAX_UPDATES:,}. Lower --rounds or --updates.")
    return settings
