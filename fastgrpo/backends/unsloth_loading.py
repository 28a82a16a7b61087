"""Loads a model through Unsloth as it was asked for, and lets go of it again."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoConfig
from unsloth import FastLanguageModel, FastVisionModel

from fastgrpo.backends import adapters, processor, switches, targets
from fastgrpo.backends.base import choose_dtype
from fastgrpo.backends.hub import WEIGHTS, download, loadable
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.backends.unsloth_vision import mending_vision
from fastgrpo.backends.vllm_engine import Engine, can_stand_by, check_lora, slots
from fastgrpo.config import Config, ModelConfig
from fastgrpo.core import RunError, UserError, hardware
from fastgrpo.core.shapes import longer_context

WITHOUT_VLLM = "Set model.vllm=false to go on without vLLM; sampling is then much slower."
USE_PORTABLE = "Set model.backend=portable"
# Unsloth's trainer sets these. Left behind, they make the next run take itself for one of many ranks.
LEFT_BEHIND = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "ACCELERATE_MIXED_PRECISION")


class Base(NamedTuple):
    """A loaded model, as yet without an adapter."""

    model: Any
    engine: Engine | None
    dtype: torch.dtype
    context: int


def load_base(
    runs: Sequence[Config], tokenizer: Tokenizer, adapter: Path | None, trainable: bool, cleanup: ExitStack
) -> Base:
    """Load the first run's model, with room for the largest adapter, batch and completion of all the `runs`."""
    settings = runs[0].model
    rank = max(check_lora(run, adapter, trainable, USE_PORTABLE).get("r", run.lora.rank) for run in runs)
    dtype = choose_dtype(settings.dtype, on_gpu=True)
    rows = max(slots(run, trainable, torch.cuda.mem_get_info()[1]) for run in runs)
    context = min(settings.max_seq_length, tokenizer.max_positions or settings.max_seq_length)
    with_room = longer_context(tokenizer.shape, context, max(run.rollout.room_to_finish for run in runs))

    cleanup.enter_context(switches.environment(*LEFT_BEHIND))
    model = load_model(settings, dtype, with_room, rank, rows)
    engine = Engine(model.vllm_engine) if settings.vllm else None
    if engine:
        cleanup.callback(engine.close)
        engine.check_room(context)
    cleanup.callback(_drop_tensors, model)
    _check_precision(model, settings, dtype)
    return Base(model, engine, dtype, context)


def load_model(settings: ModelConfig, dtype: torch.dtype, context: int, rank: int, rows: int) -> Any:
    """Load the base model, with a vLLM engine for so many `rows` and an adapter of that `rank`, if one is wanted."""
    download(settings.name, *WEIGHTS)
    name = loadable(settings.name)
    engine = {"max_lora_rank": rank, "max_num_seqs": rows, "gpu_memory_utilization": settings.gpu_memory_utilization}
    os.environ["UNSLOTH_VLLM_STANDBY"] = str(int(settings.vllm and settings.standby and can_stand_by()))
    shape = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    flashinfer = switches.flashinfer(torch.cuda.get_device_capability(), hasattr(shape, "vision_config"))
    try:
        with switches.environment(**flashinfer), _patch_4bit_dtype(settings), mending_vision(shape, settings):
            model, _ = _loader(shape).from_pretrained(
                name,
                use_exact_model_name=True,  # or Unsloth loads its own copy, whose revision we have not recorded
                trust_remote_code=settings.trust_remote_code,
                max_seq_length=context,
                dtype=dtype,
                load_in_4bit=settings.load_in_4bit,
                offload_embedding=False,  # or Unsloth may move it to the host, where each lookup waits for the GPU
                fast_inference=settings.vllm,
                **(engine if settings.vllm else {}),
            )
    except Exception as error:
        if settings.vllm:
            raise RunError(f"Unsloth could not start vLLM with {settings.name}: {error}\n{WITHOUT_VLLM}") from error
        raise RunError(f"Unsloth could not load {settings.name}: {error}\nTry model.backend=portable.") from error
    if settings.vllm and getattr(model, "vllm_engine", None) is None:  # Unsloth only prints a line
        raise RunError(f"Unsloth did not start vLLM, which is missing or does not support this GPU. {WITHOUT_VLLM}")
    return model


def _loader(shape: Any) -> Any:
    return FastVisionModel if shape.model_type in processor.FAMILIES else FastLanguageModel


def _patch_4bit_dtype(settings: ModelConfig) -> AbstractContextManager[Any]:
    """Give vLLM's 4-bit layers the model's dtype. With the checkpoint's, a T4 would emulate bfloat16.

    Unsloth sets the dtype too, but only after vLLM has compiled the layers.
    """
    if not (settings.vllm and hardware.is_installed("vllm_bnb_plugin")):
        return nullcontext()
    from vllm_bnb_plugin.bitsandbytes_loader import BitsAndBytesModelLoader

    load = BitsAndBytesModelLoader.load_weights

    def load_and_set_dtype(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
        load(loader, model, model_config)
        for weight in model.parameters():
            shards = getattr(weight, "bnb_quant_state", None)
            if isinstance(shards, dict) and not loader.load_8bit:
                for state in shards.values():
                    state.dtype = model_config.dtype

    return patch.object(BitsAndBytesModelLoader, "load_weights", load_and_set_dtype)


def add_adapter(
    model: Any, config: Config, saved: dict[str, Any], adapter: Path | None, checkpoint: Path | None
) -> Any:
    """Put on `adapter`, whose rank and scale are `saved`, or else a new one, with the targets of any `checkpoint`."""
    settings = saved or targets.lora_settings(config.lora, model)
    earlier = adapter or checkpoint
    if earlier:
        settings |= adapters.saved_targets(earlier, model)
    settings["target_parameters"] = settings.get("target_parameters") or []  # or Unsloth would add the experts
    # For the families without kernels of their own, Unsloth drops a listed module that is in neither attention nor
    # an MLP. A pattern it leaves alone.
    names = settings["target_modules"]
    if os.environ.get("UNSLOTH_USE_NEW_MODEL") == "1" and not isinstance(names, str):
        settings["target_modules"] = rf"(.*\.)?({'|'.join(map(re.escape, names))})"
    checkpointing = False if config.model.gradient_checkpointing is False else "unsloth"
    model = FastLanguageModel.get_peft_model(
        model, **settings, use_gradient_checkpointing=checkpointing, random_state=config.train.seed
    )
    model.active_peft_config.base_model_name_or_path = config.model.name
    if adapter:
        adapters.fill(model, adapter)
    elif not config.lora.targets:
        targets.report_left_out(model.get_base_model())
    return model


def _check_precision(model: Any, settings: ModelConfig, dtype: torch.dtype) -> None:
    """Refuse another precision than the one asked for. Unsloth only prints a line when it takes another."""
    if settings.load_in_4bit and not any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise RunError(
            "Unsloth loaded the model in 16-bit because bitsandbytes does not work here. "
            "Repair bitsandbytes, or set model.load_in_4bit=false."
        )
    if dtype == torch.bfloat16 and model.get_input_embeddings().weight.dtype == torch.float16:
        raise UserError("This GPU has no bfloat16. Unset model.dtype.")


def _drop_tensors(model: Any) -> None:
    """Empty every layer: a trainer, a traceback or bitsandbytes may hold one, and keep vLLM from freeing it."""
    for module in model.modules():
        for name, _ in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, torch.nn.Parameter())
        vars(module).pop("quant_state", None)
