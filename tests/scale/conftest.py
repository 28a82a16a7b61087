from contextlib import ExitStack, closing

import pytest

import fastgrpo
from fastgrpo.backends.replicas import pool
from tests.resume.conftest import _quick_collections  # noqa: F401
from tests.resume.rig import table_settings
from tests.scale.stand_in import StandIn


@pytest.fixture
def new_replica(tiny, monkeypatch):
    monkeypatch.setattr(pool, "_RETRY_SECONDS", 0.05)
    with ExitStack() as stack:
        yield lambda model=None, **options: stack.enter_context(closing(StandIn(model or tiny(), **options)))


@pytest.fixture
def replicas(new_replica):
    return [new_replica(), new_replica()]


@pytest.fixture
def train(tiny, replicas, tmp_path):
    def run(*callbacks, output="run", on=replicas, **more):
        own = {"rollout__servers": [each.url for each in on], "rollout__max_lag": 1, "rollout__prompts_per_step": 3}
        settings = table_settings(tiny(), **own | more)
        return fastgrpo.train(output=tmp_path / output, settings=settings, callbacks=callbacks)

    return run
