import pytest
import yaml

from fastgrpo import UserError
from fastgrpo.config import load_config

A, B = "http://a:8000", "https://b/replica"


@pytest.mark.parametrize("typed", [[A, B], f"{A},{B}", f" {A}/, {B}/v1/ ", f"{A} {B} {A}/v1", (A, B)])
def test_servers_are_read_as_people_write_them(typed):
    assert load_config("cpu", None, {"rollout.servers": typed}).rollout.servers == [A, B]


@pytest.mark.parametrize(
    "typed", ["localhost:8000", "http://", [8000], {"a": 1}, "ftp://a", "http://a:port", "http://[::1"]
)
def test_what_is_no_url_is_refused(typed):
    with pytest.raises(UserError, match=r"rollout\.servers"):
        load_config("cpu", None, {"rollout.servers": typed})


@pytest.mark.parametrize(("stored", "servers"), [(None, []), (A, [A])])
def test_a_config_with_the_earlier_key_opens(tmp_path, stored, servers):
    content = load_config("cpu").resolved()
    content["model"]["vllm_server"] = stored
    del content["rollout"]["servers"]
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(content))
    assert load_config(tmp_path / "run.yaml").rollout.servers == servers


def test_replicas_change_a_gpu_recipes_defaults_but_not_the_users_values():
    def chosen(**settings):
        config = load_config("gpu", None, {key.replace("__", "."): value for key, value in settings.items()})
        return config.model.load_in_4bit, config.rollout.max_lag, config.rollout.steps_ahead

    assert chosen(rollout__servers=A) == (False, 1, 1)
    assert chosen(rollout__servers=A, task__tools=["calculator"]) == (False, 1, 1)
    assert chosen(rollout__servers=A, task__tools=["calculator"], task__tool_workers=0) == (False, 0, 2)
    assert chosen(rollout__servers=A, model__load_in_4bit=True, rollout__max_lag=3) == (True, 3, 1)
