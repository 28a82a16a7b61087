"""Writes each version of the weights once, to a folder whose name the replicas then know it by."""

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import gettempdir
from weakref import ref

from fastgrpo.backends.base import Backend
from fastgrpo.backends.replicas.replica import PREFIX
from fastgrpo.core.records import Published


class Versions:
    def __init__(self, backend: Backend, shared: Path | None, release: Callable[[str], None]) -> None:
        """`shared` is a folder of our own that the replicas can read. `release` takes a version off them."""
        # Names must be new, to replicas that other runs use too: the prefix cache is keyed by them.
        self._stem = f"{PREFIX}{secrets.token_hex(4)}"
        self._folder = (shared or Path(gettempdir(), self._stem)).resolve()
        self._backend = backend
        self._release = release
        self._count = 0
        self._written: dict[Path, ref[Published]] = {}
        self._current: tuple[list[int], Published] | None = None

    def current(self) -> Published:
        """Return the weights as they are now."""
        fingerprint = self._backend.fingerprint()
        if not self._current or self._current[0] != fingerprint:
            self._current = None
            self._current = fingerprint, self._add(self._backend.save_for_sampling)
        return self._current[1]

    def copy_of(self, saved: Path) -> Published:
        return self._add(lambda folder: shutil.copytree(saved, folder))

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _add(self, write: Callable[[Path], object]) -> Published:
        for folder in [folder for folder, holder in self._written.items() if not holder()]:
            del self._written[folder]
            self._release(folder.name)
            shutil.rmtree(folder, ignore_errors=True)
        published = Published(self._folder / f"{self._stem}-{self._count}")
        self._count += 1
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write(published.folder)
        self._written[published.folder] = ref(published)
        return published
