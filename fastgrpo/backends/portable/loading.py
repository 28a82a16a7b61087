"""Loads a transformers model and puts its adapter on."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from fastgrpo.backends import adapters, targets
from fastgrpo.backends.hub import WEIGHTS, download, explaining, loadable
from fastgrpo.config import Config, ModelConfig
from fastgrpo.core import UserError


def load_model(config: Config, device: torch.device, dtype: torch.dtype, adapter: Path | None = None) -> Any:
    """Load the frozen model, of a class that `adapter` fits."""
    settings = config.model
    download(settings.name, *WEIGHTS)
    model = load_pretrained(
        loadable(settings.name),
        dtype,
        device,
        in_4bit=settings.load_in_4bit,
        as_text=_needs_text_class(settings, adapter),
        trust_remote_code=settings.trust_remote_code,
        # Left unset, sdpa gives way to eager attention in the architectures that lack it.
        attn_implementation=None if settings.attention == "sdpa" else settings.attention,
    )
    if settings.liger:
        from transformers.integrations.liger import apply_liger_kernel

        apply_liger_kernel(model, {"fused_linear_cross_entropy": False})  # our own head computes the log-probs
    return model.requires_grad_(False)


def load_pretrained(
    location: str | Path,
    dtype: torch.dtype | str,
    device: torch.device | str,
    *,
    in_4bit: bool = False,
    as_text: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Load the class that the checkpoint names, as Unsloth and vLLM do.

    With `as_text`, a vision-language checkpoint gives its text class, whose tensors have other names.
    """
    with explaining(f"the model {location}"):
        shape = AutoConfig.from_pretrained(location, trust_remote_code=trust_remote_code)
        loader = _loader(shape, as_text)
        if in_4bit:
            options["quantization_config"] = _quantization(shape, loader, dtype, trust_remote_code)
        # sdpa has no cap on attention scores, and transformers would silently compute Gemma 2 without its own.
        if getattr(shape.get_text_config(), "attn_logit_softcapping", None) and not options.get("attn_implementation"):
            options["attn_implementation"] = "eager"
        model, report = loader.from_pretrained(
            location,
            dtype=dtype,
            device_map=device,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    text_parts = (targets.decoder_name(model), "lm_head")
    missing = sorted(name for name in report["missing_keys"] if name.startswith(text_parts))
    if missing:
        raise UserError(
            f"{location} lacks {len(missing)} of a causal language model's tensors, such as {missing[0]}, which "
            "would be left random. Name a checkpoint that generates text."
        )
    return trainable_in_4bit(model)


def trainable_in_4bit(model: Any) -> Any:
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            # A quantised checkpoint brings its own type, often bfloat16, which a T4 lacks.
            module.compute_dtype = module.weight.quant_state.dtype = model.dtype
            # On some CPUs bitsandbytes would repack the layer for inference, after which it has no gradient.
            module.support_avx512bf16_for_cpu = False
    return model


def load_skeleton(settings: ModelConfig) -> Any:
    """Build the model that `load_model` gives, without its weights. Only its config.json is read."""
    adapter = Path(settings.adapter) if settings.adapter else None
    with explaining(f"the model {settings.name}"):
        shape = AutoConfig.from_pretrained(loadable(settings.name), trust_remote_code=settings.trust_remote_code)
        return _skeleton(shape, _loader(shape, _needs_text_class(settings, adapter)), settings.trust_remote_code)


def add_new_adapter(model: Any, config: Config, checkpoint: Path | None = None) -> Any:
    """Put a new LoRA on. A run that goes on from a `checkpoint` keeps that one's targets, whatever the default is."""
    settings = targets.lora_settings(config.lora, model)
    if checkpoint:
        settings |= adapters.saved_targets(checkpoint, model)
    torch.manual_seed(config.train.seed)
    try:
        adapted = get_peft_model(model, LoraConfig(**settings, task_type="CAUSAL_LM"))
    except ValueError as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"PEFT cannot adapt {settings['target_modules']}: {cause} Set other lora.targets.") from error
    if not config.lora.targets:
        targets.report_left_out(model)
    return adapted


def add_saved_adapter(model: Any, adapter: Path, trainable: bool) -> Any:
    if "num_virtual_tokens" in adapters.read_settings(adapter) and trainable:
        raise UserError(f"The adapter in {adapter} learns a prompt, which can only be evaluated. Train a LoRA instead.")
    adapters.fit_embeddings(model, adapter)
    try:
        model = PeftModel.from_pretrained(model, str(adapter), is_trainable=trainable)
    except Exception as error:  # each of PEFT's methods has errors of its own
        raise adapters.misfit(adapter, error) from error
    adapters.fill(model, adapter)
    return model


def _needs_text_class(settings: ModelConfig, adapter: Path | None) -> bool:
    return settings.full_finetuning or bool(adapter and adapters.is_for_text_class(adapter))


def _loader(shape: Any, as_text: bool) -> Any:
    """Return the Auto class for the checkpoint."""
    if not _names_a_vision_class(shape):
        return AutoModelForCausalLM
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(shape), None) if as_text else None
    if text_class is not None and text_class.__name__ not in shape.architectures:  # it loads only the text part
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _names_a_vision_class(shape: Any) -> bool:
    vision_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(shape), None)
    return vision_class is not None and vision_class.__name__ in (shape.architectures or ())


def _skeleton(shape: Any, loader: Any, trust_remote_code: bool) -> Any:
    with torch.device("meta"):
        return loader.from_config(deepcopy(shape), trust_remote_code=trust_remote_code)


def _quantization(shape: Any, loader: Any, dtype: torch.dtype | str, trust_remote_code: bool) -> BitsAndBytesConfig:
    """Quantise as Unsloth does, so that an adapter meets the same weights on both backends and in an export."""
    spared = None
    if loader is AutoModelForImageTextToText:
        spared = [targets.outside_the_decoder(_skeleton(shape, loader, trust_remote_code)), "lm_head"]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=spared,
    )
