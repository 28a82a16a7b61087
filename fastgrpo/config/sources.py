"""Records where a config's values came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Kind(Enum):
    DEFAULTS = auto()  # the device's defaults, or a recipe for a kind of hardware: made for no task in particular
    RECIPE = auto()  # any other recipe in configs/
    PRESET = auto()  # a file in tasks/
    DERIVED = auto()
    RUN = auto()  # the stored config of the run that is being resumed
    USER = auto()  # whatever the user typed or wrote


@dataclass(frozen=True)
class Source:
    name: str  # what `--dry-run` shows: a file's name, a flag or a rule
    kind: Kind


@dataclass(frozen=True)
class Origin:
    """How a config was made. Configs with equal values are equal, so no field here is compared."""

    recipe: str | None = field(default=None, compare=False)
    sources: Mapping[str, Source] = field(default_factory=dict, compare=False)  # by dotted key; none for a default
    kept: tuple[str, ...] = field(default=(), compare=False)  # the keys in which a resumed run differs from a new one


def sources_of(sources: Mapping[str, Source], key: str) -> dict[str, Source]:
    """Return the source of a key, and of each entry that was set on its own, such as `task.params.max_terms`."""
    return {name: source for name, source in sources.items() if name == key or name.startswith(f"{key}.")}
