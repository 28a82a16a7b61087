import shutil
import signal
import threading

import pytest
from peft import AutoPeftModelForCausalLM

import fastgrpo
from fastgrpo import UserError
from fastgrpo.evaluation.report import write_report
from fastgrpo.runs.checkpoints import Checkpoint
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.weights import Weights
from tests.resume.rig import Crash, During, Steps, checkpoint_names, crash, files, interrupt, outcome, weights
from tests.tiny import quick_settings

VALIDATED = {"eval__size": 3, "eval__every": 1}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        pytest.param("qwen2", {"train__beta": 0.1, "train__warmup": 3, **VALIDATED}, id="kl and validation"),
        pytest.param("gpt2", {"model__full_finetuning": True, "train__beta": 0.1}, id="whole model, dropout"),
        pytest.param("qwen2", {"train__optimizer": "adamw_8bit", "lora__rank": 64}, id="8-bit optimiser"),
    ],
)
def test_a_resumed_run_equals_one_left_alone(train, tiny, output, tmp_path, architecture, settings):
    settings = {"model": tiny(architecture), **settings}
    alone = train(output=tmp_path / "alone", **settings)
    with pytest.raises(Crash):
        train(During(4, crash), **settings)
    train(steps := Steps(), **settings)
    assert steps.run == [3, 4, 5, 6]
    assert outcome(output) == outcome(alone.output)
    assert weights(output) != weights(output / "checkpoints/checkpoint-4")


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_says_how_to_go_on(train, output, undisturbed, capfd, number, ending):
    handler = signal.getsignal(number)
    with pytest.raises(ending):
        train(During(3, lambda: signal.raise_signal(number)))
    assert "same command again to resume from step 3" in capfd.readouterr().err
    assert signal.getsignal(number) is handler
    assert Weights.find(output).path.name == "checkpoint-3"
    train()
    assert outcome(output) == outcome(undisturbed)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_the_command_exits_with_the_signal_s_status(cli, output, undisturbed, monkeypatch, number, status):
    monkeypatch.setattr("fastgrpo.tracking.Reporter.log_step", lambda *_: signal.raise_signal(number))
    stopped = cli("train", "--config", undisturbed / "config.yaml", "--output", output)
    assert (stopped.returncode, checkpoint_names(output)) == (status, ["checkpoint-1"])


def test_training_works_outside_the_main_thread(train, output, undisturbed):
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert outcome(output) == outcome(undisturbed)


def test_a_checkpoint_holds_the_batch_that_has_updates_left(train, output, tmp_path):
    settings = {"train__updates_per_batch": 3, "train__steps": 7, "train__schedule": "constant"}
    train(alone := Steps(), output=tmp_path / "alone", **settings)
    assert alone.saved == [2, 4, 6, 7]
    with pytest.raises(KeyboardInterrupt):
        train(During(1, interrupt), **settings)
    assert checkpoint_names(output) == ["checkpoint-1"]
    train(**settings)
    assert outcome(output) == outcome(tmp_path / "alone")

    train(**settings | {"train__steps": 10})
    assert sorted({line["step"] for line in outcome(output)["rollouts"]}) == [1, 4, 7, 10]


def test_checkpoints_are_saved_by_the_clock_and_rotated(train, output):
    train(steps := Steps(), train__save_every=0, train__save_minutes=1e-9, train__keep_checkpoints=3)
    assert steps.saved == [1, 2, 3, 4, 5, 6]
    assert checkpoint_names(output) == ["checkpoint-4", "checkpoint-5", "checkpoint-6"]


def test_a_checkpoint_is_a_plain_adapter(undisturbed):
    model = AutoPeftModelForCausalLM.from_pretrained(undisturbed / "checkpoints/checkpoint-4")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_a_finished_run_comes_back_untouched(train, finished, monkeypatch):
    shutil.rmtree(RunFolder(finished).checkpoints)
    write_report([RunFolder(finished)], RunFolder(finished).report)  # under the copy's name
    before, published = files(finished), []
    monkeypatch.setattr("fastgrpo.backends.load_backend", None)
    monkeypatch.setattr("fastgrpo.tracking.Reporter.publish", lambda _: published.append(True))
    assert [line["step"] for line in train().metrics] == [1, 2, 3, 4, 5, 6]
    assert published
    with pytest.raises(UserError, match="no checkpoint left"):
        train(train__steps=8)
    assert files(finished) == before


def test_a_run_that_stopped_in_its_evaluation_finishes_it(train, output, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("fastgrpo.evaluation.harness.summarise", lambda *_: crash())
        train(**VALIDATED)
    trained = outcome(output)
    result = train(steps := Steps(), **VALIDATED)
    assert (steps.run, outcome(output)) == ([], trained)
    assert result.evaluation.tasks["dataset"].n == 3
    assert RunFolder(output).report.exists()
    assert train(**VALIDATED) == result


def test_more_steps_extend_a_run_on_the_longer_schedule(train, finished, tmp_path):
    before = outcome(finished)["metrics"]
    with pytest.raises(KeyboardInterrupt):
        train(During(7, interrupt), train__steps=9)
    assert Weights.find(finished).path.name == "checkpoint-7"  # not the shorter run's result
    train(train__steps=9)
    after, longer = outcome(finished)["metrics"], train(output=tmp_path / "longer", train__steps=9).metrics
    assert after[:6] == before
    assert [line["learning_rate"] for line in after[6:]] == [line["learning_rate"] for line in longer[6:]]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"train__learning_rate": 0.02}, "train.learning_rate: 0.01 there, 0.02 now"),
        ({"train__seed": 1, "train__steps": 9}, "train.seed: 42 there, 1 now"),
        ({"train__steps": 4}, "train.steps: 6 there, 4 now"),
    ],
)
def test_a_changed_config_is_refused(train, finished, change, shown):
    before = files(finished)
    with pytest.raises(UserError, match=shown):
        train(**change)
    assert files(finished) == before


def test_settings_that_leave_the_result_alone_may_change(train, output, undisturbed):
    with pytest.raises(Crash):
        train(During(4, crash))
    train(train__save_every=5, train__micro_batch_tokens=999, **VALIDATED)
    assert weights(output) == weights(undisturbed)


def test_a_run_that_never_took_a_step_gives_way(train, output):
    with pytest.raises(Crash):
        train(During(1, crash))
    assert len(train(train__steps=1, lora__rank=2).metrics) == 1


def test_another_program_s_folder_is_refused(train, output):
    (output / "checkpoints/checkpoint-500").mkdir(parents=True)
    with pytest.raises(UserError, match="not a fastgrpo run"):
        train()
    assert checkpoint_names(output) == ["checkpoint-500"]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, output, undisturbed, capfd):
    with pytest.raises(Crash):
        train(During(6, crash))
    (output / "checkpoints/checkpoint-4/adapter_model.safetensors").write_bytes(b"")
    with RunFolder(output).rollouts.open("a") as log:
        log.write('{"step": 6, "gro')
    train(steps := Steps())
    assert "checkpoint-4 is damaged: adapter_model.safetensors" in capfd.readouterr().err
    assert steps.run == [3, 4, 5, 6]
    assert outcome(output) == outcome(undisturbed)


def test_a_run_ends_early_only_at_its_last_checkpoint_which_is_checksummed_once(train, output, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        train(During(3, interrupt))
    with pytest.raises(UserError, match="--steps 6 or more, or --steps 3 to end it"):
        train(train__steps=2)
    checked, damage = [], Checkpoint.damage
    monkeypatch.setattr(Checkpoint, "damage", lambda checkpoint: checked.append(checkpoint.step) or damage(checkpoint))
    assert len(train(train__steps=3).metrics) == 3
    assert checked == [3]


def test_with_every_checkpoint_damaged_nothing_is_touched(train, finished):
    for file in finished.glob("checkpoints/*/training_state.pt"):
        file.unlink()
    before = files(finished)
    with pytest.raises(UserError, match="no whole checkpoint"):
        train(train__steps=8)
    assert files(finished) == before


def test_a_project_that_has_moved_goes_on(tiny, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/sums.csv").write_text("prompt,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(9)))
    settings = quick_settings(tiny(), eval__size=0)
    monkeypatch.chdir(tmp_path / "old")
    fastgrpo.train(task="sums.csv", settings=settings)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert len(fastgrpo.train(task="sums.csv", settings=settings | {"train.steps": 4}).metrics) == 4
