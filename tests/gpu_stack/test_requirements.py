"""Settings that a backend would ignore, or could not run, are refused before anything loads."""

import pytest

from fastgrpo import UserError, backends
from fastgrpo.config import load_config
from fastgrpo.core import hardware

URL = "http://localhost:8000"


def config_of(**model):
    return load_config("gpu", None, {f"model.{key}": value for key, value in model.items()})


@pytest.mark.parametrize(
    ("model", "has_gpu", "missing", "message"),
    [
        ({"attention": "eager"}, True, None, "Unset model.attention"),
        ({"liger": True}, True, None, "Unsloth has its own kernels"),
        ({"dtype": "float32"}, True, None, "cannot run in float32"),
        ({"backend": "unsloth"}, True, "unsloth", "Install the gpu extra"),
        ({"backend": "portable", "liger": True}, False, None, "Liger's kernels need an NVIDIA GPU"),
        ({"backend": "portable", "liger": True}, True, "liger_kernel", "Install the liger extra"),
        ({}, True, "bitsandbytes", "model.load_in_4bit=false and train.optimizer=adamw"),
    ],
)
def test_refusals(monkeypatch, model, has_gpu, missing, message):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: has_gpu)
    monkeypatch.setattr(hardware, "is_installed", lambda package: package != missing)
    with pytest.raises(UserError, match=message):
        backends.check_requirements(config_of(**model), training=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rollout.servers": URL}, "its own vLLM engine"), ({"train.shard": True}, "cannot be split")],
)
def test_with_a_gpu_auto_is_unsloth_unless_replicas_sample_or_weights_are_split(monkeypatch, settings, message):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    assert backends.uses_unsloth(config_of().model)
    assert not backends.uses_unsloth(load_config("gpu", None, settings).model)
    with pytest.raises(UserError, match=message):
        backends.check_requirements(load_config("gpu", None, settings | {"model.backend": "unsloth"}), training=True)
