import gc
import resource
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load
from transformers import TrainerCallback

import fastgrpo
from fastgrpo import RunError
from fastgrpo.backends.base import Backend
from fastgrpo.backends.head import Head
from fastgrpo.runs.folder import RunFolder
from fastgrpo.training.validation import Validator
from tests.from_zero.conftest import settings_for
from tests.resume.rig import During, Steps, checkpoint_names, interrupt, outcome, weights


class Poison(TrainerCallback):
    """Puts a NaN into the backward pass of some steps."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_begin(self, args, state, control, model, **_):
        weight = next(weight for weight in model.parameters() if weight.requires_grad)
        weight.register_hook(lambda grad: grad * torch.nan if state.global_step + 1 in self.steps else grad)


@pytest.mark.parametrize("clip", [0.1, 0])
def test_a_step_with_a_nan_gradient_is_skipped_and_counted(train, output, clip):
    result = train(Poison({2, 3}), train__save_every=1, train__keep_checkpoints=6, train__max_grad_norm=clip)
    assert [line["skipped_steps"] for line in result.metrics] == [0, 1, 1, 0, 0, 0]
    first, third, fourth = (weights(output / f"checkpoints/checkpoint-{step}") for step in (1, 3, 4))
    assert first == third != fourth


def test_nan_gradients_in_a_row_stop_the_run(train, output):
    with pytest.raises(RunError, match=r"5 times in a row.*model\.dtype"):
        train(Poison(range(3, 99)), steps := Steps(), train__steps=20)
    assert steps.run[-1] == 7
    assert all(tensor.isfinite().all() for tensor in load(weights(output / "checkpoints/checkpoint-6")).values())


def test_the_loss_scaler_may_skip_more_and_resumes_at_its_scale(train, output, tmp_path, monkeypatch):
    from fastgrpo.training.trainer import GRPOTrainer

    def with_scaler(self, *arguments, **options):  # accelerate makes one only on a GPU
        construct(self, *arguments, **options)
        self.accelerator.scaler = torch.amp.GradScaler("cpu")
        monkeypatch.setattr(self.accelerator, "unscale_gradients", lambda: unscale(self), raising=False)

    def unscale(trainer):
        trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)

    construct = GRPOTrainer.__init__
    monkeypatch.setattr(GRPOTrainer, "__init__", with_scaler)
    with pytest.raises(KeyboardInterrupt):
        train(Poison(range(1, 7)), During(7, interrupt), train__steps=8)
    result = train(train__steps=8)
    assert [line["skipped_steps"] for line in result.metrics] == [1] * 6 + [0] * 2
    saved = torch.load(output / "checkpoints/checkpoint-8/training_state.pt", weights_only=True)
    assert saved["scaler"]["scale"] == 2 ** (16 - 6)


def test_weights_that_are_not_finite_are_never_saved(train, output):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 4:
                next(weight for weight in model.parameters() if weight.requires_grad).data.fill_(torch.inf)

    with pytest.raises(RunError, match="not finite after step 4"):
        train(Spoil())
    assert checkpoint_names(output) == ["checkpoint-2"]


def failing_head(monkeypatch, fails):
    """Runs out of memory in the update, whenever `fails()`."""
    predict = Head.predict

    def checked(*arguments, **options):
        if torch.is_grad_enabled() and fails():
            raise torch.OutOfMemoryError
        return predict(*arguments, **options)

    monkeypatch.setattr(Head, "predict", checked)


def test_out_of_memory_in_the_update_is_retried(train, undisturbed, monkeypatch, capfd):
    calls = iter(range(999))
    failing_head(monkeypatch, lambda: next(calls) == 2)
    result = train()
    assert "Out of memory; trying again" in capfd.readouterr().err
    expected = [line["grad_norm"] for line in outcome(undisturbed)["metrics"]]
    assert [line["grad_norm"] for line in result.metrics] == pytest.approx(expected, rel=1e-3)


def test_a_step_that_cannot_be_done_loses_none_before_it(train, output, undisturbed, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"rollout\.max_tokens"):
        train(During(4, lambda: failing_head(patch, lambda: True)))
    train(steps := Steps())
    assert steps.run == [4, 5, 6]
    assert outcome(output) == outcome(undisturbed)


def test_a_validation_that_fails_loses_no_step(train, output, monkeypatch):
    fail = partial(monkeypatch.setattr, Validator, "validate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(During(1, fail), eval__size=2, eval__every=3)
    assert checkpoint_names(output) == ["best", "checkpoint-2", "checkpoint-3"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["tokenizer.json", "training_state.pt"])
def test_a_full_disk_loses_nothing(train, output, undisturbed, monkeypatch, name):
    def save_to_a_full_disk(backend, folder):
        (folder / name).symlink_to("/dev/full")
        save(backend, folder)

    save = Backend.save
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left.*Free some space"):
        train(During(4, lambda: patch.setattr(Backend, "save", save_to_a_full_disk)))
    assert checkpoint_names(output) == ["checkpoint-2"]
    train()
    assert outcome(output) == outcome(undisturbed)


@pytest.mark.parametrize("cut", ["log", "weights"])
def test_a_write_that_is_cut_short_loses_nothing(train, output, undisturbed, capsys, cut):
    def limit_file_size():
        room = (output / "rollouts.jsonl").stat().st_size + 50 if cut == "log" else len(weights(undisturbed)) - 1
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(RunError, match="Free some space"):
            train(During(4, limit_file_size))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint_names(output) == ["checkpoint-2"]
    train()
    assert outcome(output) == outcome(undisturbed)


def test_an_optimiser_is_freed_before_the_next_part_of_the_run(tiny, output, monkeypatch):
    from fastgrpo.training.trainer import GRPOTrainer

    optimisers, alive = [], []
    create, save = GRPOTrainer.create_optimizer, RunFolder.save_weights

    def note_alive():
        alive.append([reference() is not None for reference in optimisers])

    def noting_create(trainer):
        note_alive()
        optimisers.append(weakref.ref(create(trainer)))
        return trainer.optimizer

    monkeypatch.setattr(GRPOTrainer, "create_optimizer", noting_create)
    monkeypatch.setattr(RunFolder, "save_weights", lambda *arguments: note_alive() or save(*arguments))
    gc.disable()  # or a collection might come by luck
    try:
        fastgrpo.train(output=output, settings=settings_for(tiny(), warm_start__steps=1, train__steps=1, eval__size=0))
    finally:
        gc.enable()
    assert alive == [[], [False], [False, False]]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_model_s_memory_is_given_back(train, is_interrupted):
    class Note(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            references.extend(map(weakref.ref, [model, *model.parameters()]))

    references = []
    # pytest keeps the exception, as a notebook does.
    with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext() as kept:  # noqa: F841
        train(Note(), During(2 * is_interrupted, interrupt), train__steps=3, eval__size=2, eval__every=1)
    assert references
    assert [reference() for reference in references] == [None] * len(references)
