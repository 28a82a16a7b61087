import shutil
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastgrpo import UserError, backends
from fastgrpo.config import algorithms, load_config
from fastgrpo.core.textfiles import read_records
from fastgrpo.objectives import token_objectives
from fastgrpo.problems.mix import open_mix
from fastgrpo.rollouts.worker import RolloutWorker
from fastgrpo.training.options.assembly import open_batches
from tests.from_zero.conftest import settings_for
from tests.resume.rig import Crash, During, crash, outcome


@pytest.mark.parametrize("alone", [False, True])
def test_a_tokens_advantage_is_the_gap_to_the_teacher(tiny, alone):
    settings = settings_for(tiny(), teacher__model=str(tiny("llama")), teacher__weight=0.5, teacher__alone=alone)
    config = load_config(settings=settings | {"rollout.temperature": 0.8})
    student = backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True)
    with open_mix(config) as mix:
        worker = RolloutWorker.for_tasks(config, mix.tasks, student)
        with open_batches(config, mix, {}, worker, student.tokenizer) as batches:
            batch = batches.next(1)
    models = [AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (tiny("llama"), tiny())]
    trajectories, gaps = [each for group in batch.groups for each in group.trajectories], []
    assert any(each.advantage for each in trajectories) != alone
    for row, trajectory in zip(batch.rows, trajectories, strict=True):
        ids, mask = torch.tensor(row.ids), torch.tensor(row.mask)
        theirs, own = (
            (each(ids[None]).logits[0, :-1] / 0.8).log_softmax(-1).gather(1, ids[1:, None]) for each in models
        )
        gaps += (gap := (theirs - own)[mask[1:], 0]).tolist()
        torch.testing.assert_close(
            torch.tensor(row.advantages)[mask], trajectory.advantage + 0.5 * gap, atol=1e-4, rtol=0
        )
    assert batch.metrics["teacher_kl"] == pytest.approx(-fmean(gaps), abs=1e-4)


@pytest.fixture
def taught(train):
    """A run whose model always answers 7, in the layout."""
    rows = [{"question": f"{n}?", "answer": "7", "how": "so"} for n in range(20)]
    settings = {"task__data": rows, "task__rewards": []}
    run = train(output="teacher", warm_start__steps=60, train__steps=0, model__full_finetuning=True, **settings)
    return settings | {"teacher__model": str(run.output)}


def test_distillation_alone_moves_the_student_to_the_teacher(train, taught):
    """The student starts out answering 7 or 8 by chance, and its own rewards are for either."""
    rows = [{"question": f"{n // 2}?", "answer": "78"[n % 2], "how": "so"} for n in range(40)]
    settings = taught | {"task__data": rows, "warm_start__steps": 30, "model__full_finetuning": True}
    run = train(
        teacher__alone=True, train__steps=20, train__learning_rate=0.002, rollout__num_generations=8, **settings
    )
    sevens = ["<answer>7</answer>" in each["completion"] for each in read_records(run.output / "rollouts.jsonl")]
    assert fmean(sevens[:32]) < 0.6 < 0.8 < fmean(sevens[-32:])
    assert run.metrics[-1]["teacher_kl"] < run.metrics[0]["teacher_kl"] / 2


def test_only_the_teachers_right_completions_become_examples(train, taught, capfd):
    rows = [{"question": f"{n}?", "answer": "78"[n % 2]} for n in range(20)]
    settings = taught | {"task__data": rows, "task__solution_column": None, "task__held_out": 0, "teacher__weight": 0}
    run = train(warm_start__steps=5, **settings)
    examples = read_records(run.output / "examples.jsonl")
    assert sorted(int(each["prompt"][:-1]) for each in examples) == list(range(0, 20, 2))
    assert all(each["completion"].endswith("<answer>7</answer>") for each in examples)
    assert "Left out: 10 with no right solution" in capfd.readouterr().err
    assert "teacher_kl" not in run.metrics[0]


def test_an_adapter_can_teach_and_the_run_resumes_bit_for_bit(train):
    settings = {"teacher__model": str(train(output="teacher").output), "train__steps": 4}
    with pytest.raises(Crash):
        train(During(4, crash), **settings)
    resumed = train(**settings)
    assert abs(resumed.metrics[0]["teacher_kl"]) > 1e-3
    assert outcome(resumed.output) == outcome(train(output="undisturbed", **settings).output)


def test_another_tokenizer_is_refused_before_any_model_loads(train, tiny, tmp_path, monkeypatch):
    other = shutil.copytree(tiny(), tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<think>", "<ponder>"))
    assert "<think>" not in AutoTokenizer.from_pretrained(other).get_vocab()
    monkeypatch.delattr(backends, "load_backend")
    with pytest.raises(UserError, match=r"another tokenizer.*'<think>'"):
        train(teacher__model=str(other))


@pytest.mark.parametrize("choosing", [{"rollout__oversample": 2}, {"rollout__dynamic_sampling": 1}])
def test_a_teacher_alone_refuses_to_choose_groups_by_their_rewards(train, tiny, choosing):
    with pytest.raises(UserError, match="ignores rewards"):
        train(teacher__model=str(tiny()), teacher__alone=True, **choosing)


def test_the_memory_estimate_holds_the_teacher(tiny):
    from fastgrpo.commands.doctor.memory import Target, count_parameters, estimate

    plain = load_config(settings=settings_for(tiny()))
    configs = plain, plain.updated("teacher", model=str(larger := tiny("llama", hidden_size=128)))
    without, taught = (estimate(each, count_parameters(each), Target(False, False, None), 10) for each in configs)
    assert taught.parts["teacher"] == 4 * AutoModelForCausalLM.from_pretrained(larger).num_parameters()
    assert taught.peak - without.peak == taught.parts["teacher"]


@pytest.mark.parametrize("name", ["grpo", "gspo", "cispo"])
def test_each_token_keeps_its_own_advantage(name):
    algorithm = algorithms.resolve(load_config(settings={"train.algorithm": name}).train)
    current, advantages = torch.full((1, 3), -1.0, requires_grad=True), torch.tensor([[1.0, -2.0, 0.5]])
    token_objectives(current, current, torch.ones(1, 3).bool(), advantages, algorithm)[0].sum().backward()
    torch.testing.assert_close(current.grad, advantages)
