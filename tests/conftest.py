import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from fastgrpo.core import hardware

# Unless asked, tests see a CPU on every machine, never the network, and share the cores between processes.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("XDG_STATE_HOME", str(Path(__file__).parents[1] / ".pytest_cache/state"))
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or a test on two threads crawls while another worker has the second core
if "--real-gpu" not in sys.argv:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Most tests compare more closely than bfloat16 rounds. Some ask for it, and a new process sees the real processor.
hardware.has_bfloat16_units = lambda: False

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run tests/device or tests/gpu_stack on this GPU")


def pytest_make_parametrize_id(val, argname):
    # Packed files hold the time of their making, and parallel workers must collect the same names.
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("--real-gpu"):
        # In another process: Unsloth sets up CUDA's allocator before torch first uses it.
        question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        if subprocess.run([sys.executable, "-c", question], check=False).returncode:
            raise pytest.UsageError("--real-gpu needs a GPU that torch can use. `fastgrpo doctor` says what is wrong.")


@pytest.fixture(autouse=True)
def own_import_path(tmp_path_factory):
    """Loading a user's file puts its folder on the path, where a later test would find modules that are not its own."""
    before = set(sys.path)
    yield
    for folder in set(sys.path) - before:
        if Path(folder).resolve().is_relative_to(tmp_path_factory.getbasetemp()):
            sys.path.remove(folder)


@pytest.fixture(scope="session")
def real_gpu(pytestconfig):
    return pytestconfig.getoption("--real-gpu")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama", hidden_size=32) gives the folder of a small random model."""
    from tests.tiny import make_model

    @cache
    def folder(architecture="qwen2", **shape):
        return make_model(tmp_path_factory.mktemp(architecture), architecture, **shape)

    return folder


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """vlm("gemma3") gives the folder of a small random vision-language model."""
    from tests.vlms import make_vlm

    return cache(lambda name="idefics3", **text: make_vlm(tmp_path_factory.mktemp(name), name, **text))


@pytest.fixture(scope="session")
def trained_run(tiny, tmp_path_factory):
    """A finished run, to read from and never to change."""
    import fastgrpo
    from tests.tiny import quick_settings

    settings = quick_settings(tiny(), train__steps=6, train__save_every=3, train__kl_every=2, eval__every=3)
    return fastgrpo.train("cpu", output=tmp_path_factory.mktemp("outputs") / "chain_sum", settings=settings)


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the command line in this process, which saves importing torch again."""
    from fastgrpo.cli import main

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["fastgrpo", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capfd.readouterr())

    return run
