"""The real notebooks in a real kernel."""

import json

import pytest
from nbclient.exceptions import CellExecutionError

from tests.notebooks.kernel import kernel, text
from tests.tiny import quick_settings

pytestmark = pytest.mark.slow

# Counted without a collection of our own, and by type: isinstance would wake lazy modules.
COUNT_WEIGHTS = "import gc, torch; print(sum(type(o) is torch.nn.Parameter for o in gc.get_objects()))"
PRESS_STOP = """
import os, signal
from fastgrpo.notebook import LiveCurves

def press_stop(self, args, state, control, **_):
    if state.global_step == 2:
        os.kill(os.getpid(), signal.SIGINT)

LiveCurves.on_step_end = press_stop
"""


def steps(run):
    return [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def small(tiny):
    settings = quick_settings(tiny())
    return {"MODEL": settings.pop("model.name"), "STEPS": settings.pop("train.steps"), "SETTINGS": settings}


def test_the_gym_notebook_runs_twice_and_trains_twice_in_one_kernel(small, tmp_path):
    run = tmp_path / "outputs" / "chain_sum"
    with kernel("reasoning_gym.ipynb", tmp_path) as session:
        first = session.run_all(**small)
        assert "Ready." in text(first["doctor"])
        assert text(first["train"]).count('class="point"') >= 3
        assert "lenient accuracy" in text(first["result.evaluation"])
        assert "trained" in text(first["show_samples(output)"])
        assert "leg_counting" in text(first["other_task"])
        assert (tmp_path / "exports" / "chain_sum" / "config.json").is_file()
        adapter = (run / "adapter_model.safetensors").stat().st_mtime_ns

        second = session.run_all(skip=["doctor"], **small)
        assert "already finished" in text(second["train"])
        assert text(second["train"]).count('class="point"') == text(first["train"]).count('class="point"')
        assert text(second["result.evaluation"]) == text(first["result.evaluation"])
        assert (run / "adapter_model.safetensors").stat().st_mtime_ns == adapter

        session.run("fastgrpo.train('cpu', task=TASK, model=MODEL, output='another', steps=2, settings=SETTINGS)")
        assert (steps(run), steps(tmp_path / "another")) == ([1, 2, 3], [1, 2])
        assert text(session.run(COUNT_WEIGHTS)) == "0\n"


def test_the_own_data_notebook_resumes_on_a_new_machine(small, tmp_path):
    small["RUNS"] = str(tmp_path / "drive")
    run = tmp_path / "drive" / "minutes"
    with kernel("own_data.ipynb", tmp_path) as session:
        session.run(PRESS_STOP)
        with pytest.raises(CellExecutionError, match="KeyboardInterrupt"):
            session.run_all(skip=["doctor"], **small)
        assert steps(run) == [1, 2]
        assert text(session.run(COUNT_WEIGHTS)) == "0\n"

    with kernel("own_data.ipynb", tmp_path) as session:
        outputs = session.run_all(skip=["doctor"], **small)
        assert "Resuming from step 2" in text(outputs["train"])
        assert steps(run) == [1, 2, 3]
        assert "closeness" in text(outputs["result.evaluation"])
        assert "closeness" in text(session.run("fastgrpo.evaluate(output, size=4)"))
        guesses = "['<answer>30</answer>', '<answer>40</answer>', '30']"
        assert text(session.run(f"print(closeness({guesses}, ['30'] * 3))")) == "[1.0, 0.5, 0.0]\n"
        assert (tmp_path / "exports" / "minutes" / "config.json").is_file()

        train = {"only": ["parameters", "train"], **small}
        session.run("def closeness(completions):\n    return [7] * len(completions)")
        session.run("task['rewards'][0]['function'] = closeness")
        with pytest.raises(CellExecutionError, match=r"code of closeness has changed.*restart=True"):
            session.run_all(**train)
        session.run_all(**train, RESTART=True)
        assert text(session.run("print(result.metrics[0]['reward/closeness'])")) == "7.0\n"
        assert steps(run) == steps(run / "set-aside-1") == [1, 2, 3]
        session.run("def closeness(completions):\n    # A comment.\n    return [7] * len(completions)")
        session.run("task['rewards'][0]['function'] = closeness")
        assert "already finished" in text(session.run_all(**train)["train"])


def test_the_episodes_notebook_trains_with_a_tool_and_on_a_game(small, tmp_path):
    with kernel("episodes.ipynb", tmp_path) as session:
        outputs = session.run_all(skip=["doctor"], **small | {"STEPS": 1})
        assert "tool_calls" in text(outputs["train"])
        assert "none of these seeds" in text(outputs["game"])
        assert "'turns':" in outputs["generate"][-1]["data"]["text/plain"]


def test_the_images_notebook_trains_shows_pictures_and_exports(vlm, tmp_path):
    settings = quick_settings(vlm(), model__image_size=32, rollout__num_generations=4, eval__size=3)
    small = {"MODEL": settings.pop("model.name"), "STEPS": settings.pop("train.steps"), "SETTINGS": settings}
    with kernel("images.ipynb", tmp_path) as session:
        outputs = session.run_all(skip=["doctor"], **small)
        assert steps(tmp_path / "outputs" / "count_shapes") == [1, 2, 3]
        assert text(outputs["show_samples(output)"]).count('<img src="data:image/jpeg') == 3
        assert "trained: " in text(outputs["generate"])
        assert (tmp_path / "exports" / "count_shapes" / "preprocessor_config.json").is_file()
