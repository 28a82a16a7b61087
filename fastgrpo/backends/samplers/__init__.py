"""The ways to sample. A new one is a file here that implements `Sampler`, and a branch in `choose_sampler`."""

from fastgrpo.backends.base import Backend
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.backends.sampler import Sampler
from fastgrpo.backends.samplers.decode import DecodeSampler
from fastgrpo.backends.samplers.engine import EngineSampler
from fastgrpo.backends.samplers.generate import GenerateSampler
from fastgrpo.backends.samplers.server import Server, ServerSampler


def choose_sampler(backend: Backend, server: Server | None = None) -> Sampler:
    if server:
        return ServerSampler(backend, server)
    if backend.engine:
        return EngineSampler(backend, backend.engine)
    if isinstance(backend, PortableBackend) and backend.shares_prefixes:
        return DecodeSampler(backend)
    return GenerateSampler(backend)
