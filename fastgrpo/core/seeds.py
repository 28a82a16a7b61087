"""Randomness: independent seeds from one seed, and the states of the global generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

GENERATORS = RLock()
"""Held by whoever uses the global generators while a game may be played on another thread."""


def derive_seed(*parts: object) -> int:
    """Return a 31-bit number that depends on every part, and is the same in every process."""
    digest = hashlib.sha256(ascii(parts).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


class OwnGenerators:
    """States of Python's and numpy's global generators, for code that must neither disturb others nor be disturbed."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, Any] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        import numpy as np

        def swap(python: Any, numpy: Any) -> tuple[Any, Any]:
            before = random.getstate(), np.random.get_state()
            random.setstate(python)
            np.random.set_state(numpy)
            return before

        own = self._states or (random.Random(self._seed).getstate(), np.random.RandomState(self._seed).get_state())
        with GENERATORS:
            others = swap(*own)
            try:
                yield
            finally:
                self._states = swap(*others)


def generator_states() -> dict[str, Any]:
    """Return the states of Python's, numpy's and torch's generators, in types that load without unpickling."""
    import numpy as np
    import torch

    with GENERATORS:
        python_state = random.getstate()
        numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    return {
        "python": python_state,
        "numpy": (name, keys.tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
    }


def set_generator_states(states: dict[str, Any]) -> None:
    import numpy as np
    import torch

    with GENERATORS:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
