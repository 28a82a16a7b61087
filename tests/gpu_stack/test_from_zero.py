"""A warm start, hints and a teacher on the Unsloth backend."""

import json

import pytest
from transformers import TrainerCallback

import fastgrpo
from fastgrpo.core.textfiles import read_records
from tests.gpu_stack import runs
from tests.gpu_stack.runs import ROUNDING, completions, series


class Crash(TrainerCallback):
    def on_step_begin(self, *_, **__):
        raise KeyboardInterrupt


def test_grpo_goes_on_from_the_warm_start_with_hints_and_a_teacher(qwen, tmp_path):
    """The teacher is the base model, so its distance is how far the warm start has moved the student."""
    rows = [{"question": f"{n} + {n}?", "answer": str(2 * n), "how": "so"} for n in range(20)]
    task = {"data": rows, "solution_column": "how"}
    aids = {
        "warm_start__steps": 10,
        "warm_start__learning_rate": 1e-3,
        "rollout__hints": True,
        "teacher__model": str(qwen),
    }
    settings = runs.settings(qwen, prompt__style="think", train__steps=2, train__learning_rate=1e-3, **aids)
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train("gpu", task=task, output=tmp_path, settings=settings, callbacks=[Crash()])
    warm = read_records(tmp_path / "warm_start.jsonl")
    fastgrpo.train("gpu", task=task, output=tmp_path, settings=settings)

    assert read_records(tmp_path / "warm_start.jsonl") == warm
    assert warm[-1]["loss"] < warm[0]["loss"]
    assert max(series(tmp_path, "sampler_gap")) < ROUNDING
    assert series(tmp_path, "kl")[0] < 1e-3 < ROUNDING < series(tmp_path, "teacher_kl")[0]
    assert min(series(tmp_path, "hinted_groups")) > 0
    assert any(series(tmp_path, "grad_norm"))  # float16's loss scale may still cost a step
    base, warmed = (completions(tmp_path / "eval_problems.jsonl", policy) for policy in ("base", "warm"))
    assert base != warmed


@runs.on("l4")
def test_the_probe_samples_from_the_weights_that_its_warm_start_trained(card, qwen, cli, tmp_path):
    rows = [{"text": f"Pet {n}", "label": ("cat", "dog")[n % 2]} for n in range(40)]
    (tmp_path / "pets.json").write_text(json.dumps(rows))
    flags = runs.flags(qwen, prompt__style="think", rollout__max_tokens=24, warm_start__learning_rate=0.01)
    probed = cli("probe", *flags, "--task", tmp_path / "pets.json", "--size", 2, "--json")
    result = json.loads(probed.stdout.splitlines()[-1])  # pytest also gives it what Unsloth prints
    assert result["levels"][0]["accuracy"] == 0 < result["trials"][-1]["tasks"][0]["accuracy"]
    assert "--set prompt.style=answer --set warm_start.steps=30" in result["command"]
