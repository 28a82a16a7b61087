"""A TRL script with pictures ends with the weights that stock TRL reaches on the same rollouts."""

import datasets
import pytest
import torch
import trl
from peft import LoraConfig
from transformers import AutoModelForImageTextToText

import fastgrpo
from fastgrpo import UserError
from fastgrpo.compat import batches
from fastgrpo.core.textfiles import read_records
from tests.compat.scripts import arbitrary, make, record_turns, weights
from tests.gradients import relative_error
from tests.resume.rig import Crash, During, crash
from tests.vlms import NAMES, noise, plain_processor

SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "gradient_checkpointing": False, "max_steps": 2}
SGD["save_strategy"] = "no"


def dataset(**changes):
    prompt = [{"role": "system", "content": "Look."}, {"role": "user", "content": "What?"}]
    columns = {"prompt": [prompt] * 8, "image": [noise(row) for row in range(8)], "number": list(range(1, 9))}
    return datasets.Dataset.from_dict(columns | changes)


def script(folder, output, kind=None, trainer=(), **more):
    """In SmolVLM and Gemma 3, these names put the adapter on the vision tower too."""
    given = {
        "train_dataset": dataset(),
        "processing_class": plain_processor(folder),
        "peft_config": LoraConfig(r=4, target_modules=["q_proj", "v_proj"]),
    }
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return make(model, output, kind, trainer=given | dict(trainer), **SGD | more)


def stock(calls, placeholder, barred):
    class Stock(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            requests = calls.pop(0)
            assert [[placeholder if token < 0 else token for token in each.prompt] for each in requests] == prompt_ids
            return [each.tokens for each in requests], None

        def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, logits_to_keep, *_, **inputs):
            """This release's own kernel needs a GPU."""
            inputs = {name: each for name, each in inputs.items() if isinstance(each, torch.Tensor)}
            logits = model(input_ids=input_ids, attention_mask=attention_mask, **inputs).logits
            logprobs = logits[:, -logits_to_keep - 1 : -1].index_fill(2, torch.tensor(barred), -1e9).log_softmax(-1)
            entropies = -(logprobs.exp() * logprobs).sum(-1).detach()
            return logprobs.gather(2, input_ids[:, -logits_to_keep:, None])[..., 0], entropies, None

    return Stock


@pytest.mark.parametrize("name", NAMES)
def test_the_same_weights_and_reward_arguments_as_stock_trl(vlm, name, tmp_path, monkeypatch):
    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda rows: rows)
    monkeypatch.setattr(batches.random.Random, "shuffle", lambda *_: None)
    seen = []

    def reward(prompts, image, **rest):
        seen.append((prompts, image))
        return arbitrary(**rest)

    ours = script(vlm(name), tmp_path / "ours", trainer={"reward_funcs": reward})
    start, calls = weights(ours), record_turns(ours)
    ours.train()
    kind = stock(calls, ours.model.config.image_token_id, ours.backend.head.barred)
    theirs = script(vlm(name), tmp_path / "theirs", kind, trainer={"reward_funcs": reward})
    theirs.train()
    assert relative_error(weights(ours) - start, weights(theirs) - start) < 2e-3
    assert seen[:2] == seen[2:]


def test_a_rollout_func_keeps_the_pictures(vlm, tmp_path):
    def rollout(prompts, trainer):
        prompt_ids, images, fields = trainer._tokenize_prompts(prompts)
        ids, logprobs = trainer._generate_single_turn(prompt_ids, images, fields, trainer.num_generations)
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": logprobs}

    ours = script(vlm(), tmp_path / "ours", trainer={"rollout_func": rollout}, repetition_penalty=1.5)
    start, calls = weights(ours), record_turns(ours)
    ours.train()
    assert max(line["sampler_gap"] for line in read_records(tmp_path / "ours" / "metrics.jsonl")) < 1e-4
    kind = stock(calls, ours.model.config.image_token_id, ours.backend.head.barred)
    theirs = script(vlm(), tmp_path / "theirs", kind, trainer={"rollout_func": rollout})
    theirs.train()
    assert relative_error(weights(ours) - start, weights(theirs) - start) < 2e-3


def test_a_script_resumes_with_waiting_batches_and_its_run_answers(vlm, tmp_path):
    more = {"steps_per_generation": 2, "max_steps": 4, "save_steps": 1, "save_strategy": "steps"}
    whole = script(vlm(), tmp_path / "whole", **more)
    whole.train()
    with pytest.raises(Crash):
        script(vlm(), tmp_path / "run", trainer={"callbacks": [During(2, crash)]}, **more).train()
    resumed = script(vlm(), tmp_path / "run", **more)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed), weights(whole))

    assert resumed.run_config.model.image_size == 128
    lines = fastgrpo.generate([{"prompt": "What?", "image": noise(seed)} for seed in range(4)], tmp_path / "run")
    assert len({line["completion"] for line in lines}) > 1


def test_what_a_script_cannot_mean_is_refused(vlm, tiny, tmp_path):
    with pytest.raises(UserError, match="must be messages"):
        script(vlm(), tmp_path, trainer={"train_dataset": dataset(prompt=["What?"] * 8)})
    for bad in (0, 5):
        broken = dataset(image=[b"GIF89a" if row == bad else None for row in range(8)])
        with pytest.raises(UserError, match=rf"train_dataset\[{bad}\]"):
            script(vlm(), tmp_path, trainer={"train_dataset": broken.cast_column("image", datasets.Image())})
    with pytest.raises(UserError, match="should hold lists"):
        script(vlm(), tmp_path, trainer={"train_dataset": dataset().rename_column("image", "images")})
    with pytest.raises(UserError, match="have pictures"):
        make(tiny(), tmp_path, trainer={"train_dataset": dataset()}).train()


class Room:
    def reset(self, **_):
        return " Look around."

    def look(self) -> str:
        """Look around."""
        return "A room."


def test_episodes_on_prompts_with_arrows_parts(vlm, tmp_path):
    parts = [{"type": "image", "image": None, "text": None}, {"type": "text", "image": None, "text": "What?"}]
    data = dataset(prompt=[[{"role": "user", "content": parts}]] * 8)
    script(vlm("qwen3_vl"), tmp_path, trainer={"train_dataset": data, "environment_factory": Room}).train()
    first = read_records(tmp_path / "rollouts.jsonl")[0]
    assert first["messages"][0]["content"] == "<image>What? Look around."
