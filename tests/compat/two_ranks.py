"""What each rank does for test_ranks.py. Usage: torchrun ... -m tests.compat.two_ranks MODEL FOLDER CHECK..."""

import random
import sys
from pathlib import Path

import pytest
import torch
import trl
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import fastgrpo
from fastgrpo.core import ranks
from fastgrpo.core.textfiles import read_records
from tests.compat.scripts import arbitrary, dataset, length, make, record_turns, weights
from tests.compat.test_against_trl import compare
from tests.compat.test_rollouts import EVALUATED, compare_scripted, sometimes
from tests.compat.test_trainer import noisy, timeless
from tests.tiny import make_model


def noting(completions, log_metric, log_extra, **kwargs):
    log_metric("characters", sum(length(completions)))
    log_extra("rank", [ranks.index()] * len(completions))
    if ranks.index():
        log_metric("second only", 3)
    return length(completions)


REUSED = {"num_iterations": 2, "max_steps": 4, "epsilon": 0.02, "beta": 0.1}
AS_TRL = {
    # Its rows are alike, since TRL shuffles them, and fill a batch, or TRL would leave the last ranks' losses out.
    "evaluation": {
        "trainer": {"reward_funcs": [arbitrary, noting], "eval_dataset": dataset().select([1] * 4)},
        **{"per_device_eval_batch_size": 2, "num_generations_eval": 1, **EVALUATED},
        **{"scale_rewards": "batch", "beta": 0.1, "log_completions": True},
    },
    "groups that span ranks": {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "loss_type": "bnpo"},
    "one group": {"per_device_train_batch_size": 2, "shuffle_dataset": False, "loss_type": "grpo", **REUSED},
    "ahead": {"per_device_train_batch_size": 4, "steps_per_generation": 2, **REUSED},
    "epochs of a whole model": {
        "trainer": {"peft_config": None, "reward_funcs": [arbitrary, sometimes]},
        **{"max_steps": -1, "num_train_epochs": 1.5, "learning_rate": 0.02},
        "multi_objective_aggregation": "normalize_then_sum",
    },
    "stream": {"trainer": {"train_dataset": dataset().to_iterable_dataset()}, "per_device_train_batch_size": 4},
}


def assert_alike(value):
    first, second = ranks.gather(value)
    assert torch.equal(first, second) if isinstance(value, torch.Tensor) else first == second


def as_trl(model, folder):
    with pytest.MonkeyPatch.context() as patch:  # the two shuffle with different random numbers
        patch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda rows: rows)
        patch.setattr(random.Random, "shuffle", lambda *_: None)
        for name, settings in AS_TRL.items():
            print(name, file=sys.stderr)
            compare(model, folder / name, **settings)
        compare_scripted(model, folder / "corrected", {}, per_device_train_batch_size=6, use_vllm=True)
        compare_scripted(model, folder / "rollout_func", {}, per_device_eval_batch_size=4, **EVALUATED)


def resuming(model, folder):
    """The second rank's reward fails while both hold batches. Each draws its adapter with a seed of its own."""

    def build(name, reward=noisy):
        torch.manual_seed(ranks.index())
        base = AutoModelForCausalLM.from_pretrained(model).float()
        adapted = get_peft_model(base, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
        given = {"peft_config": None, "reward_funcs": reward}
        settings = {"per_device_train_batch_size": 3, "steps_per_generation": 2, "max_steps": 5, "beta": 0.1}
        return make(adapted, folder / name, trainer=given, save_steps=3, **settings)

    whole = build("whole")
    calls = record_turns(whole)
    whole.train()
    assert_alike(weights(whole))
    first, second = ranks.gather([each.tokens for each in calls[0]])
    assert first[-2:] != second[:2]  # the two halves of a group

    def fragile(completions, trainer_state, **kwargs):
        if ranks.index() and trainer_state.global_step == 4:
            raise OSError("the judge is down")
        return noisy(completions)

    fragile.__name__ = "noisy"
    with pytest.raises(OSError if ranks.index() else fastgrpo.RunError, match="the judge is down"):
        build("cut", fragile).train()
    assert (folder / "cut" / "checkpoint-4").is_dir()
    for name, checkpoint in (("cut", True), ("again", str(folder / "whole" / "checkpoint-3"))):
        resumed = build(name)
        resumed.train(resume_from_checkpoint=checkpoint)
        assert torch.equal(weights(resumed), weights(whole)) and timeless(resumed) == timeless(whole)
    assert [line["step"] for line in read_records(folder / "cut" / "metrics.jsonl")] == [1, 2, 3, 4, 5]
    assert len(read_records(folder / "cut" / "rollouts.jsonl")) == 3 * 12


def the_best(model, folder):
    """Three rows of one sample each do not divide over two ranks."""

    def falling(completions, trainer_state, **kwargs):
        return [value / 1000 - abs(trainer_state.global_step - 2) for value in length(completions)]

    given = {"reward_funcs": falling, "eval_dataset": dataset().select(range(3))}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "num_generations_eval": 1}
    trainer = make(model, folder, trainer=given, eval_strategy="steps", eval_steps=1, save_steps=1, **best)
    speed = trainer.train().metrics
    assert speed["train_samples_per_second"] / speed["train_steps_per_second"] == pytest.approx(2 * 8, rel=0.1)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    assert trainer.state.best_model_checkpoint == str(folder / "checkpoint-2")
    assert [line["step"] for line in read_records(folder / "validation.jsonl")] == [1, 2, 3]
    for path in (folder, folder / "checkpoint-2"):
        saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), path, is_trainable=True)
        assert torch.equal(weights(type("Saved", (), {"model": saved})), weights(trainer))
    assert_alike(trainer.evaluate()["eval_reward"])


def environments(model, folder):
    """A group that spans the ranks plays one puzzle."""

    class Guess:
        def reset(self):
            return f"Guess {random.random()}."

        def get_reward(self):
            return 0.5

    plain = ranks.from_writer(lambda: make_model(folder / "model"))  # `model` would end a tool call at its many stops
    given = {"environment_factory": Guess, "train_dataset": None, "reward_funcs": None}
    make(plain, folder, trainer=given, per_device_train_batch_size=6, max_steps=1).train()
    puzzles = [line["messages"][0]["content"] for line in read_records(folder / "rollouts.jsonl")]
    assert len(set(puzzles)) == 3 and puzzles == [each for each in puzzles[::4] for _ in range(4)]


def failing(model, folder):
    """Nothing catches this, as in a real script."""

    def fragile(completions, trainer_state, **kwargs):
        return [1 / (ranks.index() == 0 or trainer_state.global_step < 2)] * len(completions)

    make(model, folder, trainer={"reward_funcs": fragile}).train()


if __name__ == "__main__":
    for check in sys.argv[3:]:
        globals()[check](Path(sys.argv[1]), Path(sys.argv[2]) / check)
