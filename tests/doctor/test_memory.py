from contextlib import closing

import pytest
import torch
from transformers import Qwen2Config

from fastgrpo import backends
from fastgrpo.commands.doctor import memory
from fastgrpo.config import load_config
from fastgrpo.core.hardware import GIB
from tests.gradients import row_of
from tests.models.families import FAMILIES
from tests.tiny import quick_settings

CPU = memory.Target(on_gpu=False, unsloth=False, memory=None)
GPU = memory.Target(on_gpu=True, unsloth=True, memory=None)
# Hidden size, feed-forward size, layers, heads and key heads of each recipe's model; then its published size.
RECIPES = {
    "t4": ((1536, 8960, 28, 12, 2), 1.5e9, 14.5),
    "24gb": ((3584, 18944, 28, 28, 4), 7.6e9, 22),
    "80gb": ((5120, 13824, 48, 40, 8), 14.7e9, 79),
}


def estimate(config, target=CPU, prompt_tokens=10):
    return memory.estimate(config, memory.count_parameters(config), target, prompt_tokens)


def loaded(config):
    return closing(backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True))


@pytest.mark.parametrize(
    ("architecture", "shape", "settings"),
    [
        ("qwen2", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {"lora__targets": ["q_proj"], "lora__freeze_layers": 1}),
        ("gpt2", {}, {}),
        ("qwen2", {}, {"model__dtype": "bfloat16"}),
        ("qwen2", {}, {"model__dtype": "bfloat16-mixed"}),
        ("qwen2", {}, {"model__full_finetuning": True}),
    ],
)
def test_bytes_are_those_of_the_loaded_model(tiny, architecture, shape, settings):
    config = load_config(settings=quick_settings(tiny(architecture, **shape), **settings))
    parts = estimate(config).parts
    with loaded(config) as backend:
        trained = backend.trainable_parameters
        sum(parameter.sum() for parameter in trained).backward()
        optimiser = torch.optim.AdamW(trained)
        optimiser.step()
        moments = [state[name] for state in optimiser.state.values() for name in ("exp_avg", "exp_avg_sq")]
        assert parts["weights"] + parts["adapter"] == sum(p.nbytes for p in backend.model.parameters())
        assert parts["gradients"] == sum(parameter.grad.nbytes for parameter in trained)
        assert parts["optimiser"] == sum(moment.nbytes for moment in moments)


def test_4bit_bytes_are_near_those_of_bitsandbytes(tiny):
    folder = tiny(hidden_size=256, intermediate_size=512)
    config = load_config(settings=quick_settings(folder, model__load_in_4bit=True))
    with loaded(config) as backend:
        frozen = [parameter for parameter in backend.model.parameters() if not parameter.requires_grad]
        states = [parameter.quant_state for parameter in frozen if hasattr(parameter, "quant_state")]
        real = sum(p.nbytes for p in frozen) + sum(s.absmax.nbytes + s.state2.absmax.nbytes for s in states)
    assert estimate(config).parts["weights"] == pytest.approx(real, rel=0.005)


def test_the_cache_is_what_the_model_keeps_for_each_token(tiny):
    config = load_config(settings=quick_settings(tiny()))
    with loaded(config) as backend:
        cache = backend.model(input_ids=torch.tensor([[1]]), use_cache=True).past_key_values
    token = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert estimate(config, prompt_tokens=10).parts["sampling cache"] == token * 4 * (10 + 8 * 24)


def test_activations_are_near_what_autograd_keeps(tiny):
    config = load_config(settings=quick_settings(tiny(intermediate_size=256, num_hidden_layers=6)))
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with loaded(config) as backend, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        row = row_of((1,), (2,) * backend.micro_batch_tokens)
        micro_batches = backend.logprobs([row], 1.0)
        next(micro_batches)
        real = sum(kept.values())
        micro_batches.close()
    assert 0.5 < estimate(config).parts["activations"] / real < 2


def test_a_starting_adapter_is_counted_with_its_own_rank(tiny, tmp_path):
    with loaded(load_config(settings=quick_settings(tiny(), lora__rank=12))) as backend:
        backend.save(tmp_path)
        real = sum(parameter.numel() for parameter in backend.trainable_parameters)
    config = load_config(settings=quick_settings(tiny(), model__adapter=str(tmp_path)))
    assert memory.count_parameters(config).trainable == real


def test_standby_and_checkpointing_lower_the_peak(tiny):
    def peak(target, **settings):
        return estimate(load_config(settings=quick_settings(tiny(), **settings)), target).peak

    assert peak(GPU) < peak(GPU, model__standby=False)
    assert peak(GPU) < peak(GPU, model__gradient_checkpointing=False)
    assert peak(memory.Target(False, False, memory=1)) == peak(CPU, model__gradient_checkpointing=True) < peak(CPU)


def test_a_model_that_takes_images_gets_no_standby(tmp_path):
    folder = FAMILIES["Gemma 3"].save(tmp_path)
    asked, unasked = (load_config(settings=quick_settings(folder, model__standby=on)) for on in (True, False))
    assert estimate(asked, GPU).peak == estimate(unasked, GPU).peak


def test_more_prompts_raise_the_peak_but_not_the_least(tiny):
    few, many = (
        estimate(load_config(settings=quick_settings(tiny(), rollout__prompts_per_step=n))) for n in (1, 10_000)
    )
    assert few.least == many.least < many.peak


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_fits_its_card_and_one_step_leaves_a_quarter_free(tmp_path, recipe):
    shape, published, card = RECIPES[recipe]
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, shape, strict=True))
    Qwen2Config(**sizes, tie_word_embeddings=recipe == "t4").save_pretrained(tmp_path)
    config = load_config(recipe, settings={"model.name": str(tmp_path)})
    size = memory.count_parameters(config)
    assert size.weights == pytest.approx(published, rel=0.03)
    longest = config.model.max_seq_length - config.rollout.max_tokens
    assert memory.estimate(config, size, GPU, longest).peak < card * GIB
    one_step = config.updated("rollout", max_lag=0)
    assert memory.estimate(one_step, size, GPU, longest).peak < 0.75 * card * GIB
