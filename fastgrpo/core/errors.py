"""The ways fastgrpo fails on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

from fastgrpo.core.secrets import redacted


class _Redacted(Exception):
    """An error that hides secrets, since a message often quotes a setting or an error from the user's code."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*redacted(arguments))


class UserError(_Redacted, ValueError):
    """A mistake in the input. The command line prints the message and exits with 2."""


class RunError(_Redacted, RuntimeError):
    """Valid work that could not be finished. The command line prints the message and exits with 1."""


class DivergedError(RunError):
    """The gradient or the weights are no longer finite."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid name, or all of them when none is near and they are few."""
    names = sorted(valid)
    nearest = get_close_matches(name.lower(), names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    if len(names) <= 20:
        return f"Choose from: {', '.join(names)}."
    return f"The nearest is '{get_close_matches(name.lower(), names, n=1, cutoff=0)[0]}'."
