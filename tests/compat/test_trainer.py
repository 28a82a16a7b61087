"""What a script does with its trainer."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, EarlyStoppingCallback, TrainerCallback

import fastgrpo
from fastgrpo.core.textfiles import read_records
from tests.compat.scripts import QUESTIONS, arbitrary, arguments, dataset, length, make, record_turns, weights
from tests.tiny import make_model
from tests.tracking.conftest import hub  # noqa: F401


class Crash(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 5:
            raise KeyboardInterrupt


def noisy(completions, **kwargs):
    return torch.rand(len(completions)).tolist()


def timeless(trainer):
    return [{k: v for k, v in line.items() if k != "step_time"} for line in trainer.state.log_history[:-1]]


@pytest.mark.parametrize("more", [{}, {"num_iterations": 2}, {"steps_per_generation": 2}])
def test_a_run_resumes_bit_for_bit(model, tmp_path, more):
    def build(name, *callbacks):
        given = {"callbacks": list(callbacks), "reward_funcs": noisy}
        return make(model, tmp_path / name, trainer=given, max_steps=6, save_steps=2, beta=0.1, **more)

    whole = build("whole")
    assert whole.train().global_step == 6
    with pytest.raises(KeyboardInterrupt):
        build("cut", Crash()).train()
    for name, checkpoint in (("cut", True), ("whole", str(tmp_path / "whole" / "checkpoint-2"))):
        resumed = build(name)
        resumed.train(resume_from_checkpoint=checkpoint)
        assert torch.equal(weights(resumed), weights(whole))
        assert timeless(resumed) == timeless(whole)
        assert [line["step"] for line in read_records(tmp_path / name / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "whole" / "set-aside-1" / "checkpoint-6").is_dir()


def test_dropout_resumes_exactly_and_no_evaluation_changes_it(model, tmp_path):
    def trained(name, checkpoint=None, **more):
        torch.manual_seed(0)
        given = {"peft_config": LoraConfig(r=4, lora_dropout=0.2, task_type="CAUSAL_LM"), "eval_dataset": dataset()}
        trainer = make(model, tmp_path / name, trainer=given, max_steps=4, save_steps=2, steps_per_generation=2, **more)
        trainer.train(resume_from_checkpoint=checkpoint)
        return weights(trainer)

    whole = trained("whole")
    assert torch.equal(trained("resumed", str(tmp_path / "whole" / "checkpoint-2")), whole)
    assert torch.equal(trained("evaluated", eval_strategy="steps", eval_steps=2), whole)


def test_an_evaluation_that_fails_loses_no_step_and_no_sampled_batch(model, tmp_path):
    def build(name, **more):
        torch.manual_seed(0)
        settings = {"max_steps": 5, "steps_per_generation": 2, "num_iterations": 2} | more
        return make(model, tmp_path / name, trainer={"eval_dataset": dataset()}, **settings)

    failing = build("run", eval_strategy="steps", eval_steps=1)
    failing.evaluate = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        failing.train()
    (resumed := build("run")).train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    (whole := build("whole")).train()
    assert torch.equal(weights(resumed), weights(whole))


def test_checkpoints_follow_trls_settings_and_nothing_is_lost(model, tmp_path):
    def kept(**more):
        make(model, tmp_path, **more).train()
        return sorted(path.name for path in tmp_path.glob("checkpoint-*"))

    assert kept(save_steps=2, max_steps=5, save_total_limit=2) == ["checkpoint-4", "checkpoint-5"]
    assert kept(save_strategy="epoch", max_steps=5) == ["checkpoint-4", "checkpoint-5"]
    assert kept(save_strategy="no") == []
    assert len(list(tmp_path.glob("set-aside-*/checkpoint-*"))) == 4
    with pytest.raises(ValueError, match="there is no checkpoint"):
        make(model, tmp_path).train(resume_from_checkpoint=True)


def test_a_scripts_own_files_and_model_stay(model, tmp_path):
    class Keeper(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.save_pretrained(tmp_path / "best")

    whole = {"peft_config": None, "callbacks": [Keeper()]}
    first = make(model, tmp_path, trainer=whole, save_steps=1)
    first.train()
    first.save_model()
    assert (tmp_path / "best" / "model.safetensors").is_file()
    with pytest.raises(fastgrpo.UserError, match="which is its model"):
        make(tmp_path / "checkpoint-1", tmp_path).train()
    make(model, tmp_path).train()
    assert (tmp_path / "set-aside-1" / "model.safetensors").is_file() and (tmp_path / "best").is_dir()


def test_what_a_script_changes_after_construction_counts(model, tmp_path):
    trainer = make(model, tmp_path / "first", max_steps=1)
    trainer.train()
    vars(trainer.args).update(max_steps=-1, num_train_epochs=1, temperature=0.3, output_dir=str(tmp_path / "second"))
    trainer.train_dataset, trainer.beta = dataset().select(range(4)), 0.1
    trainer.optimizer = own = torch.optim.SGD(trainer.backend.trainable_parameters, lr=0.5)
    assert trainer.train().global_step == 2
    lines = read_records(tmp_path / "second" / "metrics.jsonl")
    assert lines[0]["learning_rate"] == 0.5 and lines[0]["sampler_gap"] < 1e-4 and lines[0]["kl"] > 0
    assert trainer.optimizer.optimizer is own and (tmp_path / "first" / "checkpoint-1").is_dir()


def test_a_scripts_own_schedule_resumes_at_its_rate(model, tmp_path):
    def rates(**resume):
        trainer = make(model, tmp_path, max_steps=4, save_steps=2)
        trainer.optimizer = torch.optim.SGD(trainer.backend.trainable_parameters, lr=1.0)
        trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
        trainer.train(**resume)
        return [line["learning_rate"] for line in trainer.state.log_history[:4]]

    assert rates() == rates(resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == [1, 0.5, 0.25, 0.125]


def test_a_dense_model_of_an_architecture_with_experts_trains(tmp_path):
    shape = {"num_local_experts": 0, "layer_types": ["attention"] * 2, "mamba_n_heads": 4}
    dense = make_model(tmp_path / "model", "granitemoehybrid", **shape)
    lora = {"peft_config": LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")}
    assert make(dense, tmp_path / "run", trainer=lora, max_steps=1).train().global_step == 1


def test_a_loaded_model_is_trained_in_place_and_stays_usable(model, tmp_path, cli):
    loaded = get_peft_model(AutoModelForCausalLM.from_pretrained(model).float(), LoraConfig(task_type="CAUSAL_LM"))
    tokenizer = AutoTokenizer.from_pretrained(model)
    trainer = make(loaded, tmp_path, chat=True, trainer={"peft_config": None, "processing_class": tokenizer})
    start = weights(trainer)
    trainer.train()
    trainer.save_model()
    assert trainer.model is loaded and not torch.equal(weights(trainer), start)
    assert loaded.generation_config.temperature == 0.3

    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model).float(), tmp_path)
    inputs = tokenizer(["Hi", "Hello there"], padding=True, padding_side="left", return_tensors="pt")
    inputs, real = dict(inputs), inputs["attention_mask"].bool()
    assert torch.allclose(*(each.eval()(**inputs).logits[real] for each in (loaded, saved)), atol=1e-5)
    assert loaded.generate(**inputs, max_new_tokens=2).shape[1] > real.shape[1]
    page = (tmp_path / "report.html").read_text()
    assert "<td>learning_rate</td><td>0.01</td>" in page and "train.schedule" not in page and "unfinished" not in page
    assert read_records(tmp_path / "alerts.jsonl")[-1]["kind"] == "end"


def test_a_subclass_may_reward_with_its_own_methods_on_a_dataset_of_its_own(model, tmp_path):
    class Problems(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"prompt": QUESTIONS[index], "entry": {"check": str.isalpha}}

    class Own(fastgrpo.GRPOTrainer):
        def __init__(self, args):
            super().__init__(model=str(model), reward_funcs=[self.accuracy], args=args, train_dataset=Problems())
            self.config, self.calls = {"bonus": 2}, 0

        def accuracy(self, completions, entry, log_metric, **kwargs):
            self.calls += 1
            log_metric("calls", self.calls)
            return [
                self.config["bonus"] + each["check"](text[:1]) for text, each in zip(completions, entry, strict=True)
            ]

    trainer = Own(arguments(tmp_path))
    trainer.train()
    assert [line["calls"] for line in trainer.state.log_history[:3]] == [1, 2, 3]
    assert 2 < trainer.state.log_history[0]["rewards/accuracy/mean"] < 3

    class Replacing(Own):
        def compute_loss(self, *arguments, **named): ...

    with pytest.raises(fastgrpo.UserError, match="overrides compute_loss"):
        Replacing(arguments(tmp_path))


def test_evaluation_stops_early_and_keeps_the_best(model, tmp_path):
    def falling(completions, trainer_state, **kwargs):
        return [value / 1000 - abs(trainer_state.global_step - 2) for value in length(completions)]

    given = {"reward_funcs": falling, "eval_dataset": dataset(), "callbacks": [EarlyStoppingCallback(2)]}
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "reward",
        "eval_on_start": True,
        "save_total_limit": 2,
    }
    trainer = make(
        model, tmp_path, trainer=given, max_steps=9, eval_strategy="steps", eval_steps=1, save_steps=1, **best
    )
    assert trainer.train().global_step == 4
    assert [line["step"] for line in trainer.state.log_history if "eval_reward" in line] == [0, 1, 2, 3, 4]
    best = weights(trainer)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    trainer.backend.load(tmp_path / "checkpoint-2")
    assert torch.equal(weights(trainer), best)
    trainer.remove_callback(EarlyStoppingCallback)
    metrics = trainer.evaluate({"few": dataset().select(range(3))})
    assert metrics["eval_few_reward"] == pytest.approx(-2, abs=0.02) and "eval_few_loss" in metrics


@pytest.mark.parametrize("more", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"generation_kwargs": {"top_k": 1}}])
def test_filters_reach_the_sampler(model, tmp_path, more):
    trainer = make(model, tmp_path, max_steps=1, **more)
    calls = record_turns(trainer)
    trainer.train()
    assert len({tuple(each.tokens) for each in calls[0][:4]}) == 1


def test_stop_strings_reach_the_sampler(model, tmp_path):
    trainer = make(model, tmp_path, max_steps=1, generation_kwargs={"stop_strings": list("abcdefghijklmnopqrstuvwxyz")})
    trainer.train()
    texts = [line["completion"] for line in read_records(tmp_path / "rollouts.jsonl")]
    assert any(text[-1:].islower() for text in texts)
    assert not any("a" <= letter <= "z" for text in texts for letter in text[:-1])


def test_dropout_stays_on_unless_it_is_disabled(model, tmp_path):
    def gap(**more):
        lora = LoraConfig(lora_dropout=0.5, init_lora_weights=False, task_type="CAUSAL_LM")
        make(model, tmp_path, trainer={"peft_config": lora}, max_steps=1, **more).train()
        return read_records(tmp_path / "metrics.jsonl")[0]["sampler_gap"]

    assert gap(disable_dropout=True) < 1e-5 < 1e-2 < gap()


def test_an_environment_needs_no_dataset(tiny, tmp_path):
    class Coin:
        def reset(self):
            return "Say something."

        def get_reward(self):
            return 0.5

    given = {"environment_factory": Coin, "train_dataset": None, "reward_funcs": None}
    trainer = make(tiny(), tmp_path, trainer=given, max_steps=2)
    trainer.train()
    assert trainer.state.log_history[1]["rewards/Coin/mean"] == 0.5
    assert read_records(tmp_path / "rollouts.jsonl")[0]["messages"][0]["content"] == "Say something."


def test_a_push_holds_the_model_and_none_of_the_data(model, tmp_path, hub):  # noqa: F811
    trainer = make(model, tmp_path / "run", hub_model_id="sums", hub_private_repo=True, log_completions=True)
    trainer.train()
    trainer.push_to_hub()
    (repo,) = hub.repos.values()
    assert {"adapter_model.safetensors", "adapter_config.json", "README.md"} <= repo.files.keys()
    assert not [name for name in repo.files if name.endswith((".jsonl", ".html", ".parquet"))]
    assert (tmp_path / "run" / "completions" / "completions_00003.parquet").is_file()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rollout_func": print, "tools": [json.dumps]}, "call them from it"),
        ({"reward_funcs": None}, "Give reward_funcs"),
        ({"train_dataset": dataset().rename_column("prompt", "text")}, "no 'prompt' column"),
        ({"train_dataset": dataset().select([0])}, "has 1 rows"),
        ({"train_dataset": [{"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}]}, "only text and images"),
        ({"train_dataset": [{"prompt": None}]}, "text or a list of messages"),
        ({"train_dataset": {"train": dataset()}}, "several splits"),
        ({"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "learns a prompt"),
        ({"tools": [json.dumps]}, "lists of messages"),
    ],
)
def test_what_cannot_work_is_refused(model, tmp_path, given, message):
    with pytest.raises(fastgrpo.UserError, match=message):
        make(model, tmp_path, trainer={"reward_funcs": arbitrary, **given}).train()
