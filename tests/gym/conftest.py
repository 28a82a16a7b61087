import pytest

from fastgrpo.gym import Gym


@pytest.fixture(scope="session")
def gym():
    with Gym() as shared:
        yield shared
