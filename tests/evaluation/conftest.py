from contextlib import nullcontext
from importlib import import_module

import pytest

from fastgrpo.gym import Gym


@pytest.fixture(scope="session")
def gym():
    with Gym() as gym:
        yield gym


@pytest.fixture
def shared_gym(gym, monkeypatch):
    """Lends the commands one running Gym, since starting its workers is most of a tiny evaluation's cost."""
    names = ("fastgrpo.gym", "fastgrpo.evaluation.plan", "fastgrpo.problems.mix")
    for module in [import_module(name) for name in names]:  # all imported before any is patched
        monkeypatch.setattr(module, "Gym", lambda: nullcontext(gym))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
