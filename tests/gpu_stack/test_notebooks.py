"""Both notebooks, as a new user on a T4 runs them: each in a kernel of its own, from the first cell to the export."""

import json

import pytest
import yaml
from nbclient.exceptions import CellExecutionError

from fastgrpo.gguf.files import GgufFile
from tests.gpu_stack import runs
from tests.notebooks.kernel import kernel, text

# The rig keeps Unsloth's rotary tables on the CPU, where a model that is being exported could use them.
# On a card it cannot, and `meta` is as foreign to it as CUDA.
MOVE_TO_THE_CARD = """
from unsloth.models.llama import LlamaRotaryEmbedding as Rotary

on_cpu = Rotary._slice_rope_cache
Rotary._slice_rope_cache = lambda *given: tuple(table.to("meta") for table in on_cpu(*given))
"""
STAY_IN_THE_KERNEL = "import fastgrpo.export.run as run; run._must_leave_the_process = lambda: False"


@pytest.fixture
def small(qwen):
    """The notebook picks the recipe and the backend itself."""
    settings = runs.settings(qwen, train__steps=2)
    del settings["model.backend"], settings["rollout.max_lag"]
    return {"MODEL": settings.pop("model.name"), "STEPS": settings.pop("train.steps"), "SETTINGS": settings}


def export(session, real_gpu):
    if not real_gpu:
        session.run(MOVE_TO_THE_CARD)
    return text(session.run_all(only=["export"])["export"])


def assert_trained_by_unsloth_and_vllm(run, session):
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["load_in_4bit"]
    assert text(session.run("print('fastgrpo.backends.unsloth' in sys.modules)")) == "True\n"
    assert len(runs.series(run, "sampler_gap")) == 1, "the second step was sampled ahead"
    assert max(runs.series(run, "sampler_gap")) < runs.ROUNDING


@runs.on("t4")
def test_the_gym_notebook(small, card_environment, real_gpu, tmp_path):
    with kernel("reasoning_gym.ipynb", tmp_path, card_environment) as session:
        outputs = session.run_all(skip=["export"], **small)
        assert "compute capability 7." in text(outputs["doctor"])
        assert text(outputs["train"]).count('class="point"') >= 2
        assert "lenient accuracy" in text(outputs["result.evaluation"])
        assert "leg_counting" in text(outputs["other_task"])
        assert_trained_by_unsloth_and_vllm(tmp_path / "outputs" / "chain_sum", session)
        assert "training moved them" in export(session, real_gpu)
        saved = json.loads((tmp_path / "exports" / "chain_sum" / "config.json").read_text())
        assert (saved["architectures"], saved.get("quantization_config")) == (["Qwen2ForCausalLM"], None)

        session.run(STAY_IN_THE_KERNEL)
        with pytest.raises(CellExecutionError, match="device"):
            session.run_all(only=["export"])


@runs.on("t4")
def test_the_own_data_notebook(small, card_environment, real_gpu, tmp_path):
    with kernel("own_data.ipynb", tmp_path, card_environment) as session:
        outputs = session.run_all(skip=["doctor", "export"], EXPORT_FORMAT="gguf", **small)
        assert "closeness" in text(outputs["result.evaluation"])
        assert_trained_by_unsloth_and_vllm(tmp_path / "outputs" / "minutes", session)
        assert "The base was in 4-bit" in export(session, real_gpu)
    assert GgufFile(tmp_path / "exports" / "minutes.gguf.gguf").architecture == "qwen2"
    assert (tmp_path / "exports" / "minutes.gguf.Modelfile").is_file()
