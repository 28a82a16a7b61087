"""Loads a transformers model and puts its adapter on."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from fastgrpo.backends import adapters
from fastgrpo.backends.hub import download_weights, loadable
from fastgrpo.config import Config
from fastgrpo.errors import UserError


def four_bit(dtype: torch.dtype) -> BitsAndBytesConfig:
    """As Unsloth quantises, so that an adapter meets the same weights on both backends and in an export."""
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def load_model(config: Config, device: torch.device, dtype: torch.dtype) -> Any:
    # Left unset, sdpa gives way to eager attention in the architectures that lack it.
    options: dict[str, Any] = {
        "attn_implementation": None if config.model.attention == "sdpa" else config.model.attention
    }
    if config.model.load_in_4bit:
        options["quantization_config"] = four_bit(dtype)
    download_weights(config.model.name)
    try:
        model = AutoModelForCausalLM.from_pretrained(
            loadable(config.model.name), dtype=dtype, device_map=device, **options
        )
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot load the model {config.model.name}: {str(error).splitlines()[0]}") from error
    for module in model.modules():
        # On some CPUs bitsandbytes would repack a 4-bit layer for inference, after which it has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if config.model.liger:
        from transformers.integrations.liger import apply_liger_kernel

        apply_liger_kernel(model, {"fused_linear_cross_entropy": False})  # our own head computes the log-probs
    return model.requires_grad_(False)


def add_new_adapter(model: Any, config: Config) -> Any:
    settings = LoraConfig(**adapters.lora_settings(config.lora, model), task_type="CAUSAL_LM")
    torch.manual_seed(config.train.seed)
    return get_peft_model(model, settings)


def add_saved_adapter(model: Any, adapter: Path, trainable: bool) -> Any:
    adapters.read_weights(adapter)
    try:
        model = PeftModel.from_pretrained(model, str(adapter), is_trainable=trainable)
    except (RuntimeError, ValueError) as error:
        raise adapters.misfit(adapter, error) from error
    adapters.check_loaded(model, adapter)
    return model
