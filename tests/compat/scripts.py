"""A small TRL script, to run with either trainer."""

import zlib
from contextlib import contextmanager

import torch
import trl
from datasets import Dataset
from peft import LoraConfig

import fastgrpo

QUESTIONS = [f"What is {n} + {n}?" for n in range(8)]


def arbitrary(completion_ids, **kwargs):
    """Some groups have no signal, and some completions no reward."""
    values = [zlib.crc32(bytes(token % 256 for token in ids)) % 7 for ids in completion_ids]
    return [
        1.0 if number == 0 else None if value == 6 else value
        for value, number in zip(values, kwargs["number"], strict=True)
    ]


def length(completions, **kwargs):
    return [float(len(each if isinstance(each, str) else each[-1]["content"])) for each in completions]


def dataset(chat=False):
    prompts = [[{"role": "user", "content": text}] if chat else text for text in QUESTIONS]
    return Dataset.from_dict({"prompt": prompts, "number": list(range(len(prompts)))})


def arguments(output, **more):
    settings = {
        **{"max_steps": 3, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 12},
        **{"learning_rate": 0.01, "logging_steps": 1, "disable_tqdm": True, "use_cpu": True, "bf16": False},
    }
    return fastgrpo.GRPOConfig(str(output), **settings | more)


def make(model, output, kind=None, *, chat=False, trainer=(), **more):
    given = {
        "reward_funcs": arbitrary,
        "train_dataset": dataset(chat),
        "peft_config": LoraConfig(r=4, task_type="CAUSAL_LM"),
    }
    model = model if isinstance(model, torch.nn.Module) else str(model)
    return (kind or fastgrpo.GRPOTrainer)(model, args=arguments(output, **more), **given | dict(trainer))


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters() if each.requires_grad]).double()


def record_turns(trainer):
    """A list that gets the requests that are submitted together, one for each row."""
    calls, open_stream = [], trainer.backend.stream

    @contextmanager
    def recording(sampling):
        with open_stream(sampling) as stream:
            submit = stream.submit

            def noting(requests):
                if not stream.unfinished:
                    calls.append([])
                calls[-1] += requests
                submit(requests)

            stream.submit = noting
            yield stream

    trainer.backend.stream = recording
    return calls


def stock(calls):
    """TRL's trainer, made to sample what `calls` holds."""

    class Stock(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            requests = calls.pop(0)
            assert [list(each.prompt) for each in requests] == prompt_ids
            return [each.tokens for each in requests], None

        def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, logits_to_keep, *_, **__):
            """This release's own kernel needs a GPU."""
            positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
            logits = model(input_ids=input_ids, attention_mask=attention_mask, position_ids=positions).logits
            logprobs = (logits[:, -logits_to_keep - 1 : -1] / self.temperature).log_softmax(-1)
            entropies = -(logprobs.exp() * logprobs).sum(-1).detach()
            return logprobs.gather(2, input_ids[:, -logits_to_keep:, None])[..., 0], entropies, None

    return Stock
