"""Records where a config's values came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Kind(Enum):
    DEFAULTS = auto()
    """The device's defaults, or a recipe for a kind of hardware. These are made for no task in particular."""
    RECIPE = auto()
    """Any other recipe in configs/."""
    PRESET = auto()
    """A file in tasks/."""
    DERIVED = auto()
    RUN = auto()
    """The stored config of the run that is being resumed."""
    USER = auto()
    """Whatever the user typed or wrote."""


@dataclass(frozen=True)
class Source:
    name: str
    """What `--dry-run` shows: a file's name, a flag or a rule."""
    kind: Kind


@dataclass(frozen=True)
class Origin:
    """How a config was made. Configs with equal values are equal, so no field here is compared."""

    recipe: str | None = field(default=None, compare=False)
    sources: Mapping[str, Source] = field(default_factory=dict, compare=False)
    """By dotted key. A key without a source has the schema's default."""
    kept: tuple[str, ...] = field(default=(), compare=False)
    """The keys in which a resumed run differs from a new run of the same command."""


def sources_of(sources: Mapping[str, Source], key: str) -> dict[str, Source]:
    """Return the source of a key, and of each entry that was set on its own, such as `task.params.max_terms`."""
    return {name: source for name, source in sources.items() if name == key or name.startswith(f"{key}.")}
