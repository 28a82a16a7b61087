"""An estimate of a run's memory. Parameters are counted on the meta device; the rest is arithmetic."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from tabulate import tabulate

from fastgrpo import backends
from fastgrpo.backends.base import ACTIVATIONS, MICRO_BATCH_TOKENS
from fastgrpo.backends.head import CHUNK_LOGITS
from fastgrpo.backends.portable.loading import add_new_adapter, load_skeleton
from fastgrpo.backends.targets import linear_layers
from fastgrpo.config import Config
from fastgrpo.core import hardware
from fastgrpo.core.hardware import GIB
from fastgrpo.core.shapes import cached_per_token
from fastgrpo.rollouts.teacher import teacher_config

# Four bits, a byte for every 64 weights, and a float for every 256 of those bytes.
_NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)
# Two moments per weight; in 8 bits, each with a float for every 256.
_OPTIMISER_BYTES = {"adamw": 8, "adamw_8bit": 2 * (1 + 4 / 256)}
_SAVINGS = (
    "Lower rollout.max_tokens, train.micro_batch_tokens or lora.rank, "
    "set model.load_in_4bit=true, or take a smaller model."
)


@dataclass(frozen=True)
class Target:
    """Where and how a run would take place."""

    on_gpu: bool
    unsloth: bool
    memory: int | None  # the bytes that it may use, if known

    def uses_vllm(self, config: Config) -> bool:
        return self.unsloth and config.model.vllm

    def width(self, config: Config) -> int:
        """Return the bytes in a frozen weight that is not quantised, and in an activation."""
        if self.on_gpu:
            return 4 if config.model.dtype == "float32" else 2
        return 4 if config.model.cpu_dtype in ("float32", "bfloat16-mixed") else 2


@dataclass(frozen=True)
class ModelSize:
    """A model's parameters, and its shape."""

    weights: int
    quantised: int  # those held in 4 bits, which are the text decoder's linear layers or none
    trainable: int
    shape: Any
    takes_images: bool


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, int]  # bytes, by what they hold
    peak: int  # less than the sum where sampling and the update take turns with the same memory
    least: int  # with room to sample only one group at a time, which is slower


def count_parameters(config: Config) -> ModelSize:
    """Count the parameters from the model's config.json alone."""
    model = load_skeleton(config.model)
    weights = model.num_parameters()
    linear = sum(module.weight.numel() for module in linear_layers(model).values())
    is_stored_in_4bit = (getattr(model.config, "quantization_config", None) or {}).get("load_in_4bit")
    quantised = linear if config.model.load_in_4bit or is_stored_in_4bit else 0
    trainable = weights if config.model.full_finetuning else _adapter_parameters(model, config)
    takes_images = hasattr(model.config, "vision_config")
    return ModelSize(weights, quantised, trainable, model.config.get_text_config(), takes_images)


def estimate(config: Config, size: ModelSize, target: Target, prompt_tokens: int, ranks: int = 1) -> Estimate:
    """Estimate a rank's memory, in a step in which every completion reaches its limit."""
    model = config.model
    width = target.width(config)
    lasting = {
        "weights": _weight_bytes(config, size, width),
        "adapter": 0 if model.full_finetuning else 4 * size.trainable,
        "gradients": 4 * size.trainable,
        "optimiser": _OPTIMISER_BYTES[config.train.optimizer] * size.trainable,
        "copies for speed and KL": _copy_bytes(config, size, target, width),
        "runtime": (2 if target.uses_vllm(config) else 1) * GIB,
    }
    is_split = config.train.shard and ranks > 1
    if is_split:
        lasting["gathered weights"] = _gathered_bytes(config, size, width)
        for name in ("weights", "gradients", "optimiser") if model.full_finetuning else ("weights",):
            lasting[name] /= ranks
    if config.teacher.model:
        teacher = teacher_config(config)
        lasting["teacher"] = _weight_bytes(teacher, count_parameters(teacher), width)
    group_cache = 0 if config.rollout.servers else _group_cache_bytes(config, size, prompt_tokens, width)
    cache = group_cache * math.ceil(config.rollout.prompts_in_flight / ranks)
    # Sampling and the update take turns with one memory, unless vLLM keeps its cache throughout.
    combine = sum if _vllm_keeps_memory(config, size, target) else max
    # Unless it is set, Unsloth and shards always checkpoint, and the portable backend does once memory is tight.
    # The first choice that fits is taken, or else the last.
    choices = (
        [target.unsloth or is_split, True] if model.gradient_checkpointing is None else [model.gradient_checkpointing]
    )
    for checkpointing in choices:
        update = _activation_bytes(config, size.shape, target, prompt_tokens, checkpointing)
        least = round(sum(lasting.values()) + combine([group_cache, update]))
        if target.memory is None or least <= target.memory:
            break
    peak = round(sum(lasting.values()) + combine([cache, update]))
    parts = lasting | {"sampling cache": cache, "activations": update}
    return Estimate({name: round(part) for name, part in parts.items()}, peak, least)


def rank_bytes(config: Config, size: ModelSize, target: Target, ranks: int) -> int:
    """Estimate the peak on each of so many ranks, with the longest prompts."""
    return estimate(config, size, target, _longest_prompt(config), ranks).peak


def replica_bytes(config: Config, size: ModelSize, cards: int) -> int:
    """Estimate the least that each of a replica's cards needs: with a cache for one group, and its adapters."""
    width = Target(True, False, None).width(config)
    weights = _weight_bytes(config.updated("model", full_finetuning=False), size, width)
    adapters = 0 if config.model.full_finetuning else (config.rollout.max_lag + 1) * width * size.trainable
    return (
        round((weights + adapters + _group_cache_bytes(config, size, _longest_prompt(config), width)) / cards) + 2 * GIB
    )


def describe_memory(config: Config, prompt_tokens: int) -> str:
    """Show the estimate as a table, and say whether the run should fit."""
    size = count_parameters(config)
    columns, verdicts = {}, []
    for name, target in _targets(config).items():
        found = estimate(config, size, target, prompt_tokens)
        parts = found.parts | {"peak": found.peak}
        columns[name] = [part / GIB for part in parts.values()]
        verdicts.append(_verdict(config, size, name, target, found))
    heading = f"Memory estimate in GiB, for {size.weights:,} weights and {size.trainable:,} trained:"
    table = tabulate({"": list(parts), **columns}, "keys", floatfmt=".2f")
    return "\n".join([heading, table, *verdicts])


def _targets(config: Config) -> dict[str, Target]:
    """Return this machine and, if it has no GPU, also one that has a GPU and the gpu extra."""
    model = config.model
    gpu = hardware.first_gpu()
    if gpu:
        return {gpu.name: Target(True, backends.uses_unsloth(model), gpu.free_memory)}
    here = {} if model.backend == "unsloth" else {"this CPU": Target(False, False, hardware.free_memory())}
    is_unsloth = model.backend != "portable" and not model.full_finetuning
    return here | {"a GPU": Target(True, is_unsloth, None)}


def _verdict(config: Config, size: ModelSize, name: str, target: Target, estimate: Estimate) -> str:
    backend = "Unsloth" if target.unsloth else "the portable backend"
    if target.uses_vllm(config):
        backend += " with vLLM"
    text = f"On {name}, by {backend}: an estimated {estimate.peak / GIB:.1f} GiB"
    if target.memory is None:
        return f"{text}."
    text += f" of the {target.memory / GIB:.1f} that are free."
    if estimate.least > target.memory:
        return f"{text} It may not fit.\n{_SAVINGS}"
    share = config.model.gpu_memory_utilization
    if _vllm_keeps_memory(config, size, target):  # the update then gets what vLLM's share leaves
        update = sum(estimate.parts[part] for part in ("adapter", "gradients", "optimiser", "activations"))
        if update > (1 - share) * target.memory:
            return f"{text} The update may not fit beside vLLM. Lower model.gpu_memory_utilization."
        if estimate.parts["weights"] + estimate.parts["runtime"] > share * target.memory:
            return f"{text} vLLM may not fit in its share. Raise model.gpu_memory_utilization."
    if estimate.peak > target.memory:
        return f"{text} It should fit, but long completions will wait for room in the cache."
    return f"{text} It should fit."


def _vllm_keeps_memory(config: Config, size: ModelSize, target: Target) -> bool:
    # Unsloth turns standby off for a model that takes images, even if it only ever gets text.
    stands_by = config.model.standby and not size.takes_images
    return target.uses_vllm(config) and not stands_by


def _adapter_parameters(model: Any, config: Config) -> int:
    with torch.device("meta"):
        if config.model.adapter:
            settings = PeftConfig.from_pretrained(config.model.adapter)
            settings.inference_mode = False
            settings.init_lora_weights = True
            adapted = get_peft_model(model, settings)
        else:
            adapted = add_new_adapter(model, config)
    return sum(parameter.numel() for parameter in adapted.parameters() if parameter.requires_grad)


def _weight_bytes(config: Config, size: ModelSize, width: int) -> float:
    if config.model.full_finetuning:
        return 4 * size.weights
    return _NF4_BYTES * size.quantised + width * (size.weights - size.quantised)


def _gathered_bytes(config: Config, size: ModelSize, width: int) -> float:
    """Estimate what a pass holds whole: the embeddings and the head, this layer and the next, and their gradients."""
    tables = 1 if getattr(size.shape, "tie_word_embeddings", False) else 2
    outer = tables * size.shape.vocab_size * size.shape.hidden_size
    gathered = outer + 2 * (size.weights - outer) / size.shape.num_hidden_layers
    return gathered * (8 if config.model.full_finetuning else width)


def _group_cache_bytes(config: Config, size: ModelSize, prompt_tokens: int, width: int) -> int:
    """In the cache, a group's rows share their prompt."""
    tokens = prompt_tokens + config.rollout.num_generations * config.completion_tokens(prompt_tokens)
    return tokens * cached_per_token(size.shape) * width


def _longest_prompt(config: Config) -> int:
    return config.model.max_seq_length - config.rollout.max_tokens


def _copy_bytes(config: Config, size: ModelSize, target: Target, width: int) -> int:
    if target.on_gpu:  # vLLM's copy of the adapter
        return width * size.trainable if target.uses_vllm(config) else 0
    starting_policy = 4 * size.trainable  # the reference for the KL
    if width != 4 or size.quantised or config.model.full_finetuning:
        return starting_policy
    return starting_policy + 2 * 2 * size.weights  # the 16-bit weights, packed for the forward and the backward pass


def _activation_bytes(config: Config, shape: Any, target: Target, prompt_tokens: int, checkpointing: bool) -> int:
    device = "cuda" if target.on_gpu else "cpu"
    budget = config.train.micro_batch_tokens or MICRO_BATCH_TOKENS[device]
    tokens = max(budget, prompt_tokens + config.completion_tokens(prompt_tokens))
    layers = shape.num_hidden_layers
    kept = layers + ACTIVATIONS if checkpointing else layers * ACTIVATIONS
    logits = min(tokens * shape.vocab_size, CHUNK_LOGITS[device])
    return kept * shape.hidden_size * tokens * target.width(config) + 3 * 4 * logits
