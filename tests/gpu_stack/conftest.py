"""These tests run the real Unsloth and vLLM: on a CPU through the rig, or on a GPU with --real-gpu."""

import os
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.gpu_stack import rig

_PLAIN_ENVIRONMENT = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run on this machine's GPU, without the rig")


def pytest_configure(config):
    """Unsloth must be imported before the test modules import transformers."""
    from fastgrpo import backends, hardware
    from fastgrpo.config.schema import ModelConfig

    on_gpu = config.getoption("--real-gpu")
    if on_gpu and not hardware.has_nvidia_gpu():
        raise pytest.UsageError("--real-gpu needs an NVIDIA GPU, and none is visible. Run `make test-gpu-stack`.")
    if not hardware.is_installed("unsloth"):
        raise pytest.UsageError("These tests need the gpu extra. Run `make test-gpu-stack`.")
    scratch = TemporaryDirectory(prefix="fastgrpo-stack-")
    config.add_cleanup(scratch.cleanup)
    rig.keep_to(Path(scratch.name))
    config.stash[_PLAIN_ENVIRONMENT] = dict(os.environ)
    if on_gpu:
        backends.import_libraries(ModelConfig(name="any", backend="unsloth", load_in_4bit=True))
    else:
        rig.install()


@pytest.fixture(scope="session", autouse=True)
def outside_the_checkout(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(scope="session")
def real_gpu(pytestconfig):
    return pytestconfig.getoption("--real-gpu")


@pytest.fixture(scope="session")
def plain_environment(pytestconfig):
    """The variables as they were before Unsloth and vLLM added theirs."""
    return pytestconfig.stash[_PLAIN_ENVIRONMENT]


@pytest.fixture(scope="session")
def qwen(tiny):
    """Shaped like Qwen2.5: tied embeddings, more of them than tokens, and heads that GPU kernels accept."""
    from safetensors.torch import load_file, save_file

    from tests.tiny import make_tokenizer

    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    folder = tiny("qwen2", **shape, vocab_size=300, tie_word_embeddings=True, initializer_range=0.05)
    # With this, some completions close their answer and some do not, which gives the groups signal.
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][make_tokenizer().convert_tokens_to_ids("</answer>")] *= 4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
