import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastgrpo
from fastgrpo import UserError, backends
from fastgrpo.api import plan_training, run_planned
from fastgrpo.config import load_config
from fastgrpo.core.textfiles import read_records
from fastgrpo.runs.digests import Digests
from fastgrpo.runs.folder import RunFolder
from fastgrpo.tracking.card import model_card
from fastgrpo.tracking.monitors import Journal
from fastgrpo.training.examples import Example
from fastgrpo.training.loss import cross_entropy
from fastgrpo.training.trainer import GRPOTrainer
from fastgrpo.training.warm_start import ExampleBatches
from tests.from_zero.conftest import settings_for
from tests.resume.rig import Crash, During, crash, interrupt, outcome, weights


def whole(path):
    warm = [{k: v for k, v in line.items() if "second" not in k} for line in read_records(path / "warm_start.jsonl")]
    return outcome(path) | {"warm": warm, "examples": read_records(path / "examples.jsonl")}


def test_the_gradient_is_that_of_transformers_loss_on_the_completions(train, tiny):
    output = train(warm_start__steps=1, train__steps=0).output
    examples = [Example(**record) for record in read_records(output / "examples.jsonl")]
    config = load_config(settings=settings_for(tiny(), warm_start__steps=1, train__micro_batch_tokens=40))
    backend = backends.load_backend(config, backends.load_tokenizer(config.model), adapter=output, trainable=True)
    batch = ExampleBatches(config, examples).next(1)
    metrics = GRPOTrainer(config, backend, output, loss=cross_entropy).learner.compute_gradient(batch)

    plain = AutoPeftModelForCausalLM.from_pretrained(output, is_trainable=True, dtype=torch.float32)
    tokens, loss = sum(len(each.completion_ids) for each in examples), 0
    for each in examples:
        labels = torch.tensor([[-100] * len(each.prompt_ids) + each.completion_ids])
        ids = torch.tensor([each.prompt_ids + each.completion_ids])
        loss += plain(input_ids=ids, labels=labels).loss * len(each.completion_ids) / tokens
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = [parameter.grad for parameter in plain.parameters() if parameter.requires_grad]
    torch.testing.assert_close([each.grad for each in backend.trainable_parameters], expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("style", "sampled"),
    [("think", "<think>2 * {0}</think>\n<answer>{1}</answer>"), ("answer", "{1}</answer>"), ("none", "{1}<|im_end|>")],
)
def test_an_example_is_what_grpo_would_sample(train, tiny, style, sampled):
    run = train(warm_start__steps=1, train__steps=0, prompt__style=style)
    tokenizer, example = AutoTokenizer.from_pretrained(tiny()), read_records(run.output / "examples.jsonl")[0]
    number = int(example["prompt"].split()[0])
    opening = "<answer>" if style == "answer" else ""
    prompt = f"<|im_start|>user\n{example['prompt']}<|im_end|>\n<|im_start|>assistant\n{opening}"
    assert tokenizer.decode(example["prompt_ids"]) == prompt
    assert tokenizer.decode(example["completion_ids"]) == sampled.format(number, 2 * number)


@pytest.mark.parametrize("full", [False, True])
def test_base_warm_and_trained_are_told_apart(train, tiny, cli, full):
    settings = {"model__full_finetuning": full, "eval__size": 8, "eval__every": 0, "train__kl_every": 1}
    run = train(output="warm-up", warm_start__steps=30, **settings)
    [task] = run.evaluation.tasks.values()
    losses = [each["loss"] for each in read_records(run.output / "warm_start.jsonl")]
    assert losses[-1] < losses[0] - 1
    assert task.gain_over_warm["reward"].value == pytest.approx(task.trained["reward"] - task.warm["reward"])
    assert task.training_overlap == 0
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-9)  # the reference is the warm model
    assert run.metrics[1]["kl"] > 1e-6
    assert "gain over warm" in str(run.evaluation)
    card = model_card(load_config(run.output / "config.yaml"), "me/sums", 2, run.evaluation, run.output)
    assert "| | base | warm | trained | gain | gain over warm |" in card
    assert "a warm start of 30 supervised steps on worked examples, then 2 steps of grpo" in card
    assert "over warm, 95% interval" in (run.output / "report.html").read_text()

    def texts(folder):
        found = {}
        for record in read_records(folder / "eval_problems.jsonl"):
            found.setdefault(record["policy"], []).append(record["samples"][0]["completion"])
        return found

    assert texts(run.output)["base"] != texts(run.output)["warm"]
    again = fastgrpo.evaluate(run.output)
    assert {"warm", "gain_over_warm"} <= next(iter(json.loads(again.to_json())["tasks"].values())).keys()
    assert texts(next((run.output / "evals").iterdir())) == texts(run.output)
    alone = train(
        output="alone",
        warm_start__steps=30,
        **settings | {"train__steps": 0},
    )
    assert texts(alone.output)["trained"] == texts(run.output)["warm"]
    (AutoModelForCausalLM if full else AutoPeftModelForCausalLM).from_pretrained(alone.output)


@pytest.mark.parametrize(("stop", "raised"), [(crash, Crash), (interrupt, KeyboardInterrupt)])
@pytest.mark.parametrize("step", [1, 3, 5])
def test_it_resumes_bit_for_bit_inside_the_warm_start(train, monkeypatch, tmp_path, stop, raised, step):
    settings = {"warm_start__steps": 5, "warm_start__examples": 6}
    log_step = Journal.log_step
    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Journal, "log_step", lambda *given: (log_step(*given), given[1] == step and stop()))
        train(**settings)
    assert read_records(tmp_path / "run/metrics.jsonl") == []
    assert whole(train(**settings).output) == whole(train(output="undisturbed", **settings).output)


@pytest.mark.parametrize("step", [1, 4])
def test_it_resumes_bit_for_bit_after_the_warm_start(train, step):
    settings = {"warm_start__steps": 3, "train__steps": 4, "train__beta": 0.1, "rollout__hints": True}
    with pytest.raises(Crash):
        train(During(step, crash), **settings)
    assert whole(train(**settings).output) == whole(train(output="undisturbed", **settings).output)


def test_a_warm_start_alone_can_be_extended_by_grpo(train):
    alone = train(warm_start__steps=3, train__steps=0)
    assert alone.metrics == []
    assert weights(alone.output) == weights(alone.output / "checkpoints/warm-3")
    with pytest.raises(UserError, match=r"warm_start\.steps: 3 there, 4 now"):
        train(warm_start__steps=4)
    assert whole(train(warm_start__steps=3).output) == whole(train(output="at once", warm_start__steps=3).output)


def test_grpo_does_not_go_on_without_its_reference(train, tmp_path):
    run = train(warm_start__steps=3)
    shutil.rmtree(tmp_path / "run/checkpoints/warm-3")
    assert train(warm_start__steps=3).metrics == run.metrics
    with pytest.raises(UserError, match="warm-3 is gone"):
        train(warm_start__steps=3, train__steps=4)


def test_an_edited_writer_is_changed_data(train, tmp_path):
    (file := tmp_path / "writer.py").write_text("def write(row):\n    return 'a'\n")
    train(warm_start__steps=1, task__solution_writer=f"{file}:write")
    file.write_text("def write(row):\n    return 'b'\n")
    with pytest.raises(UserError, match="has changed"):
        train(warm_start__steps=1, task__solution_writer=f"{file}:write", train__steps=4)


def test_examples_are_training_problems_and_are_counted(train, capfd):
    run = train(warm_start__steps=20, rollout__max_tokens=11, eval__size=8, train__steps=0)
    examples = {each["prompt"] for each in read_records(run.output / "examples.jsonl")}
    assert examples
    assert not examples & {each["question"] for each in read_records(run.output / "eval_problems.jsonl")}
    assert f"Left out: {28 - len(examples)} with a solution longer than rollout.max_tokens" in capfd.readouterr().err
    with pytest.raises(UserError, match="no examples: of 28 problems, there were 28 with a solution longer"):
        train(output="none", warm_start__steps=2, rollout__max_tokens=4)


def planned(output, task="chain_sum", config=None, steps=None, **settings):
    return plan_training(config, task, None, output, steps, settings)[0]


def test_a_solution_that_a_stop_text_would_cut_is_refused(train):
    with pytest.raises(UserError, match=r"a rollout\.stop text inside the solution"):
        train(warm_start__steps=1, rollout__stop=["*"])


def test_an_epoch_after_the_warm_start_has_every_problem_once(train):
    run = train(warm_start__steps=1, train__epochs=1, task__held_out=0, rollout__prompts_per_step=10)
    assert len(run.metrics) == 4
    assert len({line["prompt"] for line in read_records(run.output / "rollouts.jsonl")}) == 40


def test_a_starting_adapters_gain_is_not_passed_off_as_the_runs(train):
    first = train(warm_start__steps=1, train__steps=0, eval__size=2)
    second = train(output="second", model__adapter=str(first.output), eval__size=2)
    card = model_card(load_config(second.output / "config.yaml"), "me/sums", 2, second.evaluation, second.output)
    assert ["earlier adapter" in str(each) for each in (first.evaluation, second.evaluation, card)] == [0, 1, 1]


def test_chain_sum_takes_its_recipe_unless_the_user_names_another(tmp_path):
    recipe, plain = load_config("cpu-sums"), load_config("cpu")
    assert planned(tmp_path) == planned(tmp_path, task=None) == recipe
    assert planned(tmp_path, **{"train.seed": 1}) == recipe.updated("train", seed=1)
    for steps in (0, 1, 5, 500):
        assert planned(tmp_path, steps=steps) == recipe.updated("train", steps=steps)
    assert planned(tmp_path, **{"model.max_seq_length": 128}) == recipe.updated("model", max_seq_length=128)
    assert planned(tmp_path, config="cpu") == plain
    assert planned(tmp_path, **{"model.name": "other"}) == recipe.updated("model", name="other")
    assert planned(tmp_path, task="gcd_easy") == load_config("cpu", "gcd_easy")


@pytest.mark.parametrize(("config", "steps"), [("cpu", 20), (None, 20), (None, 5)])
def test_a_stored_run_keeps_its_own_defaults(tmp_path, config, steps):
    began = planned(tmp_path, config=config, steps=steps)
    RunFolder(tmp_path).start(began, {}, Digests({}, {}))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "rollout_seconds": 1}\n')
    assert planned(tmp_path, steps=50) == began.updated("train", steps=50)
    assert planned(tmp_path).warm_start == began.warm_start


def test_a_restart_sets_the_warm_start_aside(train, tiny):
    old = train(warm_start__steps=2, train__steps=0)
    before = whole(old.output)
    new = fastgrpo.train(output=old.output, settings=settings_for(tiny(), warm_start__steps=3), restart=True)
    assert whole(old.output / "set-aside-1") == before
    assert whole(new.output) == whole(train(output="fresh", warm_start__steps=3).output)


def test_a_tracker_shows_the_warm_start_before_grpo(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(warm_start__steps=3, tracking__tool="tensorboard")
    found = events.EventAccumulator(str(next(run.output.glob("tensorboard/*/*")))).Reload()
    assert [[each.step for each in found.Scalars(name)] for name in ("warm_start/loss", "loss")] == [[1, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("task", "steps", "recipe"), [("chain_sum", None, "cpu-sums"), ("chain_sum", 5, "cpu-sums"), ("gcd", 5, "cpu")]
)
def test_a_run_says_which_recipe_it_has_and_planning_says_nothing(tmp_path, caplog, monkeypatch, task, steps, recipe):
    caplog.set_level("INFO", "fastgrpo")
    monkeypatch.setattr("fastgrpo.api.run_training", lambda *_, **__: None)
    config, output = plan_training(None, task, None, tmp_path, steps, None)
    assert not caplog.messages
    run_planned(config, output)
    assert caplog.messages == [f"Recipe: {recipe}."]
