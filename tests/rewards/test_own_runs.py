"""Whole runs on the user's own data and rewards."""

import datasets
import pytest

import fastgrpo
from fastgrpo.textfiles import read_records
from tests.tiny import quick_settings


def test_a_yaml_task_trains_and_its_run_folder_works_from_anywhere(tiny, tmp_path, monkeypatch):
    (tmp_path / "sums.csv").write_text("Q;A\n" + "".join(f"{n}+1;{n + 1}\n" for n in range(20)))
    (tmp_path / "rewards.py").write_text("def variety(completions, **_): return [len({*c}) for c in completions]")
    (tmp_path / "task.yaml").write_text(
        "task: {data: sums.csv, prompt_column: q, answer_column: a, rewards: ['rewards.py:variety']}"
    )
    monkeypatch.chdir(tmp_path)
    settings = quick_settings(tiny(), train__epochs=1, eval__size=200)
    run = fastgrpo.train(task="task.yaml", settings=settings)
    assert run.output.absolute() == tmp_path / "outputs/sums"
    assert [line["step"] for line in run.metrics if "reward/variety" in line] == [1, 2, 3, 4]
    folder = run.output.absolute()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    again = fastgrpo.train(folder / "config.yaml")
    assert [line["reward"] for line in again.metrics] == [line["reward"] for line in run.metrics]
    result = fastgrpo.evaluate(folder, size=50).tasks["sums"]
    assert result.n == 4
    assert result.trained["reward/variety"] == pytest.approx(run.evaluation.tasks["sums"].trained["reward/variety"])


def test_a_dataset_and_a_function_from_python_train_and_evaluate_in_one_process(tiny, tmp_path):
    steps = []

    def variety(completions, trainer_state, log_metric, log_extra, **_):
        steps.append(trainer_state.global_step)
        log_metric("rows", len(completions))
        log_extra("role", [completion[0]["role"] for completion in completions])
        return [len(set(completion[0]["content"])) for completion in completions]

    data = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n}"}]} for n in range(20)])
    run = fastgrpo.train(task={"data": data, "rewards": [variety]}, output=tmp_path, settings=quick_settings(tiny()))
    assert steps == [0, 0, 1, 2, 3, 3]  # the trial, three steps, and the base and trained evaluations
    assert run.metrics[0]["extra/rows"] == 32
    assert read_records(tmp_path / "rollouts.jsonl")[0]["extra"] == {"role": "assistant"}
    assert fastgrpo.evaluate(tmp_path).tasks["dataset"].trained["reward/variety"] > 0


def test_own_rewards_join_the_verdict_of_a_gym_task(tiny, tmp_path):
    def is_even(answer, **_):
        return [int(value) % 2 == 0 for value in answer]

    fastgrpo.train(task={"rewards": [is_even]}, output=tmp_path, settings=quick_settings(tiny(), eval__size=0))
    for rollout in read_records(tmp_path / "rollouts.jsonl"):
        assert rollout["rewards"].keys() == {"accuracy", "format", "is_even"}
        assert rollout["rewards"]["is_even"] == (int(rollout["answer"]) % 2 == 0)
