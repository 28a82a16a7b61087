"""A run that collapses keeps its best weights, and nothing replaces a result."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig, TrainerCallback

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.core.textfiles import read_records
from fastgrpo.export import export_model
from fastgrpo.runs.digests import base_digest
from fastgrpo.runs.weights import Weights
from fastgrpo.training.scores import is_better, is_clearly_worse
from tests.resume.rig import Crash, During, crash, interrupt, outcome, table_settings, weights
from tests.tiny import make_model, make_tokenizer

ROWS = [{"question": f"What is {number} + {7 - number}?", "answer": "7"} for number in range(60)]


def make_guesser(folder):
    """A model that answers 8 a little more often than 7, whatever it is asked."""
    make_model(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    seven, eight, close = make_tokenizer().convert_tokens_to_ids(["7", "8", "</answer>"])
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        embeddings, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
        embeddings[:, 0] = 1
        embeddings[[seven, eight]] = torch.eye(64)[1]
        head[[seven, eight], 0] = 4
        head[[seven, eight], 2:] = torch.tensor([[0.1], [-0.1]])
        head[eight, 0] += 0.01
        head[close, 1] = 4
    model.save_pretrained(folder)
    return folder


class Collapse(TrainerCallback):
    """Ruins the adapter in one step."""

    def __init__(self, step, size=1000):
        self.step, self.size = step, size

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 >= self.step:
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    parameter.data.mul_(0).add_(torch.eye(*parameter.shape).roll(1, 0), alpha=self.size)


def settings(model, **more):
    own = {"task__data": ROWS, "task__rewards": [], "prompt__style": "answer", "rollout__num_generations": 8}
    own |= {"train__steps": 8, "train__learning_rate": 0.003, "eval__size": 6, "eval__every": None}
    return table_settings(model, **own | more)


@pytest.fixture(scope="module")
def guesser(tmp_path_factory):
    return make_guesser(tmp_path_factory.mktemp("guesser"))


@pytest.fixture(scope="module")
def collapsed(guesser, tmp_path_factory):
    output = tmp_path_factory.mktemp("outputs") / "run"
    return fastgrpo.train(output=output, settings=settings(guesser), callbacks=[Collapse(6)])


def scores(folder):
    return {record["step"]: record["score"] for record in read_records(folder / "validation.jsonl")}


def accuracy(result):
    return result.tasks["dataset"].trained["accuracy"]


def test_a_run_that_collapses_ends_with_and_evaluates_its_best_weights(collapsed):
    assert scores(collapsed.output) == {0: 0, 2: 1, 4: 1, 6: 0, 8: 0}
    assert weights(collapsed.output) == weights(collapsed.output / "checkpoints/best")
    for result in (collapsed.evaluation, fastgrpo.evaluate(collapsed.output.parent)):
        assert (accuracy(result), result.step, result.last_step) == (1, 2, 8)
        assert "step 2 of 8" in str(result)
    last = fastgrpo.evaluate(collapsed.output / "checkpoints/checkpoint-8")
    assert (accuracy(last), last.step, last.last_step) == (0, 8, None)


def test_it_exports_them(collapsed, tmp_path):
    export_model(collapsed.output, format="merged", output=tmp_path / "merged")
    [row] = fastgrpo.generate(["What is 3 + 4?"], model=tmp_path / "merged")
    assert row["extracted"].startswith("7")


@pytest.mark.parametrize("when", ["before the collapse", "after it", "while the result is saved"])
def test_it_does_so_after_a_kill_and_a_resume(collapsed, guesser, output, when):
    class AtTheEnd(TrainerCallback):
        def on_train_end(self, *_, **__):
            crash()

    kills = {"before the collapse": During(4, crash), "after it": During(8, crash)}
    with pytest.raises(Crash):
        fastgrpo.train(output=output, settings=settings(guesser), callbacks=[Collapse(6), kills.get(when, AtTheEnd())])
    resumed = fastgrpo.train(output=output, settings=settings(guesser), callbacks=[Collapse(6)])
    assert outcome(output) == outcome(collapsed.output)
    assert resumed.evaluation == collapsed.evaluation


def test_a_run_whose_weights_stop_being_finite_ends_with_its_best(collapsed, guesser, output):
    result = fastgrpo.train(output=output, settings=settings(guesser), callbacks=[Collapse(5, torch.inf)])
    assert (accuracy(result.evaluation), weights(output)) == (1, weights(collapsed.output))


def test_a_run_that_is_stopped_after_its_collapse_gives_its_best_weights_and_can_end_there(collapsed, guesser, output):
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train(output=output, settings=settings(guesser), callbacks=[Collapse(6), During(7, interrupt)])
    assert accuracy(fastgrpo.evaluate(output)) == 1
    with pytest.raises(fastgrpo.UserError, match="--steps 7 to end it"):
        fastgrpo.train(output=output, settings=settings(guesser, train__steps=5))
    result = fastgrpo.train(output=output, settings=settings(guesser, train__steps=7))
    assert (result.evaluation.last_step, weights(output)) == (7, weights(collapsed.output))


def test_one_lucky_problem_is_no_collapse_of_a_stopped_run(guesser, output):
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train(output=output, settings=settings(guesser), callbacks=[Collapse(6), During(7, interrupt)])
    records = read_records(output / "validation.jsonl")
    for record in records:
        record["best_score"] /= 6
        if record["score"]:
            record["score"] = record["error"] = 1 / 6
    (output / "validation.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert Weights.find(output).step == 7


def test_a_stopped_run_gives_its_best_weights_though_its_validation_changed(guesser, output):
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train(output=output, settings=settings(guesser), callbacks=[During(4, interrupt)])
    fewer = settings(guesser, eval__size=4)
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train(output=output, settings=fewer, callbacks=[Collapse(6), During(7, interrupt)])
    assert accuracy(fastgrpo.evaluate(output)) == 1


def test_ending_a_killed_run_at_its_checkpoint_spares_a_later_best(guesser, output):
    class SlowStart(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            if state.global_step < 4:
                Collapse(0, size=0).on_optimizer_step(args, state, control, model)

    seldom = {"train__save_every": 4, "eval__every": 2}
    with pytest.raises(Crash):
        longer = settings(guesser, train__steps=20, **seldom)
        fastgrpo.train(output=output, settings=longer, callbacks=[SlowStart(), During(8, crash)])
    fastgrpo.train(output=output, settings=settings(guesser, train__steps=4, **seldom))
    spared = fastgrpo.evaluate(output / "set-aside-1/checkpoints/best")
    assert (accuracy(spared), spared.step) == (1, 6)


def test_a_score_on_other_problems_does_not_stand_in_the_way_of_a_new_best(guesser, output):
    fastgrpo.train(output=output, settings=settings(guesser, train__steps=1, eval__size=2, train__learning_rate=1e-9))
    lucky = read_records(output / "validation.jsonl")
    for record in lucky:
        record["score"] = 1
        record["tasks"]["dataset"] |= {"lenient_accuracy": 1, "reward": 9}
    (output / "validation.jsonl").write_text("".join(json.dumps(record) + "\n" for record in lucky))

    class Learn(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.get_output_embeddings().weight.data[make_tokenizer().convert_tokens_to_ids("7"), 0] += 1

    longer = settings(guesser, train__steps=2, train__learning_rate=1e-9)
    fastgrpo.train(output=output, settings=longer, callbacks=[Learn()])
    assert Weights(output / "checkpoints/best").step == 2


def test_a_collapse_before_the_first_validation_leaves_the_starting_weights(collapsed, guesser, output):
    start = settings(guesser, model__adapter=str(collapsed.output), train__steps=2, eval__every=50)
    result = fastgrpo.train(output=output, settings=start, callbacks=[Collapse(1)])
    assert (accuracy(result.evaluation), result.evaluation.step) == (1, 0)


def test_a_finished_run_can_be_asked_for_its_last_weights(collapsed, guesser, output):
    shutil.copytree(collapsed.output, output)
    result = fastgrpo.train(output=output, settings=settings(guesser, eval__keep="last"))
    assert (accuracy(result.evaluation), result.evaluation.step) == (0, 8)
    assert weights(output) == weights(output / "checkpoints/checkpoint-8")
    assert weights(output / "set-aside-1") == weights(collapsed.output)


def test_a_healthy_run_ends_with_its_last_weights_and_an_extension_keeps_them(guesser, output):
    first = fastgrpo.train(output=output, settings=settings(guesser, train__steps=4, train__keep_checkpoints=1))
    assert (first.evaluation.step, Weights(output / "checkpoints/best").step < 4) == (4, True)
    before = weights(output)
    fastgrpo.train(output=output, settings=settings(guesser, train__steps=6, train__keep_checkpoints=1))
    assert weights(output / "set-aside-1") == before != weights(output)
    assert fastgrpo.EvalResult.load(output / "set-aside-1/eval.json") == first.evaluation
    assert fastgrpo.evaluate(output / "set-aside-1").step == 4


@pytest.mark.parametrize(("lost", "gained", "is_worse"), [(0, 0, False), (12, 8, False), (20, 5, True), (5, 20, False)])
def test_noise_is_no_collapse(lost, gained, is_worse):
    pairs = [(0, 1)] * lost + [(1, 0)] * gained + [(1, 1)] * (100 - lost - gained)
    for metric in ("lenient_accuracy", "reward"):
        last, best = ({"task": [{"lenient_accuracy": 0, metric: pair[side]} for pair in pairs]} for side in (0, 1))
        assert is_clearly_worse(last, best) is is_worse


@pytest.mark.parametrize(
    ("skill", "reward", "wins"), [(0.48, 0.7, True), (0.52, 0.3, False), (0.4, 0.9, False), (0.6, 0.1, True)]
)
def test_reward_decides_where_skill_differs_by_luck(skill, reward, wins):
    assert is_better({"a": {"accuracy": skill, "reward": reward}}, {"a": {"accuracy": 0.5, "reward": 0.5}}, 100) is wins


def test_a_slow_decline_is_not_the_best_at_every_step():
    new, best = {"a": {"accuracy": 0.5, "reward": 0.9}}, {"a": {"accuracy": 0.53, "reward": 0.8}}
    assert is_better(new, best, 100, highest=0.53)
    assert not is_better(new, best, 100, highest=0.56)


@pytest.mark.parametrize(("last", "is_worse"), [([0, 0, 0, 0], True), ([0, 0, 1, 1], False), ([1, 1, 0, 0], False)])
def test_a_collapse_shows_on_four_problems(last, is_worse):
    results = ({"task": [{"accuracy": value} for value in values]} for values in (last, [1, 1, 1, 0]))
    assert is_clearly_worse(*results) is is_worse


def test_choosing_again_does_not_train_a_run_that_a_callback_ended(guesser, output):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

    fastgrpo.train(output=output, settings=settings(guesser), callbacks=[Stop()])
    result = fastgrpo.train(output=output, settings=settings(guesser, eval__keep="best"))
    assert (result.evaluation.step, result.evaluation.last_step) == (2, 3)


@pytest.mark.parametrize(("steps", "interval"), [(3, 1), (20, 4), (90, 18), (1000, 50)])
def test_validation_follows_the_length_of_the_run(steps, interval):
    assert load_config(None, None, {"train.steps": steps}).validation_interval == interval


def test_the_newest_run_is_taken_though_it_was_stopped(train, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path / "older")
    with pytest.raises(Crash):
        train(During(2, crash), eval__size=2, eval__every=5)
    with pytest.raises(fastgrpo.UserError, match=r"newest run, .*run, has saved no weights"):
        Weights.find(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(During(3, interrupt))
    assert Weights.find(tmp_path).path == tmp_path / "run/checkpoints/checkpoint-3"


def test_a_base_model_with_other_weights_is_refused(train, tiny, output, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    train(model=base, train__steps=1)
    tensors = load_file(base / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    for action in (
        lambda: train(model=base, train__steps=2),
        lambda: train(model=base, output=tmp_path / "next", model__adapter=str(output)),
        lambda: fastgrpo.evaluate(output),
        lambda: fastgrpo.chat(output),
        lambda: export_model(output, format="merged", output=tmp_path / "merged"),
    ):
        with pytest.raises(fastgrpo.UserError, match=r"weights in .*base have changed"):
            action()
    assert fastgrpo.evaluate(output, size=2, settings={"model.name": str(tiny())}).step == 1


def test_so_is_one_with_another_chat_template_and_an_export_onto_another_base_warns(
    train, tiny, output, tmp_path, capfd
):
    base = shutil.copytree(tiny(), tmp_path / "base")
    own = {"repetition_penalty": 1.1, "do_sample": True, "top_k": 20, "max_new_tokens": 2048}
    (base / "generation_config.json").write_text(json.dumps(own))
    train(model=base, train__steps=1)
    export_model(output, format="merged", output=tmp_path / "own")
    sampling = GenerationConfig.from_pretrained(tmp_path / "own")
    assert not (sampling.repetition_penalty or sampling.do_sample or sampling.top_k)
    assert sampling.max_new_tokens == 2048
    (base / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(fastgrpo.UserError, match=r"weights in .*base have changed"):
        train(model=base, train__steps=2)
    export_model(output, model=tiny(initializer_range=0.3), format="merged", output=tmp_path / "other")
    assert "was trained on other weights" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "edit", "counts"),
    [
        ("config.json", {"transformers_version": "9"}, False),
        ("config.json", {"rms_norm_eps": 0.5}, True),
        ("generation_config.json", {"top_k": 3}, False),
        ("generation_config.json", {"eos_token_id": [5, 6]}, True),
    ],
)
def test_a_base_has_changed_only_if_a_run_would_notice(tiny, tmp_path, name, edit, counts):
    base = shutil.copytree(tiny(), tmp_path / "base")
    before = base_digest(str(base))
    (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | edit, indent=7))
    assert (base_digest(str(base)) != before) is counts


def test_files_of_one_name_get_a_folder_each(tiny, tmp_path, monkeypatch):
    def run(folder):
        data = str(tmp_path / folder / "train.jsonl")
        return fastgrpo.train(settings=table_settings(tiny(), task__data=data, train__steps=1)).output.name

    monkeypatch.chdir(tmp_path)
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.jsonl").write_text(
            "".join(json.dumps({"prompt": folder * n}) + "\n" for n in (1, 2))
        )
    assert [run(folder) for folder in "abba"] == ["train", "train-2", "train-2", "train"]
    (tmp_path / "b").rename(tmp_path / "c")
    assert run("c") == "train-2"
