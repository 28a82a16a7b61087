"""The ways to sample. A new one is a file here that implements `Sampler`, and a branch in `choose_sampler`."""

from fastgrpo.backends.base import Backend
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.backends.sampler import Sampler
from fastgrpo.backends.samplers.decode import DecodeSampler
from fastgrpo.backends.samplers.engine import EngineSampler
from fastgrpo.backends.samplers.generate import GenerateSampler


def choose_sampler(backend: Backend) -> Sampler:
    """Return the quickest that runs in this process."""
    if backend.engine:
        return EngineSampler(backend, backend.engine)
    if isinstance(backend, PortableBackend) and backend.shares_prefixes:
        return DecodeSampler(backend)
    return GenerateSampler(backend)
