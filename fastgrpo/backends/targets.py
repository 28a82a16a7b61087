"""Chooses the modules that a new adapter goes on, and says which weights it leaves out."""

import logging
import re
from collections import Counter
from typing import Any

import torch

from fastgrpo.backends.processor import FAMILIES
from fastgrpo.config.schema import LoraConfig
from fastgrpo.core import UserError, suggest

log = logging.getLogger(__name__)

EXPERTS = "experts"
ATTENTION = "attention"
VISION = "vision"
TOWER_NAMES = ("vision_model", "vision_tower", "visual", "connector", "multi_modal_projector")
_MLP = {"gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3"}
_IN_A_LAYER = re.compile(r"\.\d+\.")
# A change to a router swaps whole experts, and Gemma's small side paths are not among the layers that engines adapt.
_SPARED = re.compile(r"\.(router|gate|shared_expert_gate|altup|laurel|per_layer_\w+)(\.|$)")


def lora_settings(lora: LoraConfig, model: Any) -> dict[str, Any]:
    """Return PEFT's arguments for a new adapter."""
    layers = model.config.get_text_config().num_hidden_layers
    if lora.freeze_layers >= layers:
        raise UserError(f"lora.freeze_layers leaves nothing to train: the model has {layers} layers.")
    settings = _chosen(lora.targets, model) if lora.targets else _default(model)
    settings |= {"r": lora.rank, "lora_alpha": lora.alpha}
    if VISION in (lora.targets or ()):
        if not settings["target_modules"]:  # an export is checked on text, which would show no effect at all
            raise UserError(f"lora.targets: '{VISION}' needs text layers beside it, as in [{ATTENTION}, {VISION}].")
        if lora.freeze_layers:
            raise UserError(f"lora.freeze_layers counts text layers. Unset it, or take '{VISION}' out of lora.targets.")
        settings["target_modules"] += _tower_layers(model)
    elif is_multimodal(model):
        settings["exclude_modules"] = outside_the_decoder(model)
    if lora.freeze_layers:
        settings["layers_to_transform"] = list(range(lora.freeze_layers, layers))
    return settings


def report_left_out(model: Any) -> None:
    """Say which of the text layers' matrices have no adapter. It is a warning if they are a tenth of the weights."""
    decoder = decoder_name(model)
    sizes: Counter[str] = Counter()  # what has an adapter counts under ""
    for name, weight in model.named_parameters():
        is_in_text_layer = name.startswith(f"{decoder}.") and _IN_A_LAYER.search(name)
        if is_in_text_layer and weight.ndim > 1 and "lora_" not in name:
            part = "" if ".base_layer." in name else _IN_A_LAYER.split(name)[-1].removesuffix(".weight")
            quantised = getattr(weight, "quant_state", None)
            sizes[part] += torch.Size(quantised.shape).numel() if quantised else weight.numel()
    parts = sorted(part for part in sizes if part and not part.endswith("bias"))
    if parts:
        share = 1 - sizes[""] / sizes.total()
        remedy = f" To adapt the experts, name '{EXPERTS}' among lora.targets." if _fused_experts(model) else ""
        text = f"The adapter leaves out {', '.join(parts)}: {share:.0%} of the text layers' weights.{remedy}"
        log.log(logging.WARNING if share >= 0.1 else logging.INFO, text)
    if is_multimodal(model):
        log.info("The adapter is on the text layers. The model's vision and audio parts stay as they are.")


def linear_layers(model: Any) -> dict[str, Any]:
    """Return the text decoder's linear modules, by name."""
    decoder = decoder_name(model)
    layers = {}
    for name, module in model.get_submodule(decoder).named_modules(prefix=decoder):
        is_linear = isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        if is_linear and module is not model.get_output_embeddings():
            layers[name] = module
    return layers


def decoder_name(model: Any) -> str:
    """Return the name of the module that holds the token embeddings and the text layers."""
    embeddings = model.get_input_embeddings()
    return next(name for name, module in model.named_modules() if module is embeddings).rpartition(".")[0]


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def tower(model: Any) -> list[Any]:
    """Return the modules that stand beside the text decoder: a vision encoder, and what projects its output."""
    parent, _, own = decoder_name(model).rpartition(".")
    return [module for name, module in model.get_submodule(parent).named_children() if name != own]


def is_in_tower(name: str) -> bool:
    """Tell by a module's or a tensor's name alone, for when there is no model of transformers' to ask."""
    return not set(TOWER_NAMES).isdisjoint(name.split("."))


def outside_the_decoder(model: Any) -> str:
    """Return a pattern for the names of the modules that are not in the text decoder."""
    return rf"(?!{re.escape(decoder_name(model))}\.).*"


def _default(model: Any, only_attention: bool = False) -> dict[str, Any]:
    linear = linear_layers(model)
    wanted = {name for name in linear if _IN_A_LAYER.search(name) and not _SPARED.search(name)}
    wanted = {name for name in wanted if not _is_bypassed(model, name)}
    if only_attention:
        wanted = {name for name in wanted if "Attention" in _parent_class(model, name)}
        if not wanted:
            raise UserError("lora.targets: this model has no attention layers to adapt. Set lora.targets=null.")
    if not wanted:
        raise UserError("Found no text layers to adapt. Name a causal language model; docs/models.md lists some.")
    # A short name must not also match what was left out, and PEFT would take an MLP's for the experts' weights.
    ambiguous = _endings(linear.keys() - wanted, 1)
    if _fused_experts(model):
        ambiguous |= _MLP
    qualified = {name for name in wanted if name.rpartition(".")[2] in ambiguous}
    return {"target_modules": sorted(_endings(qualified, 2) | _endings(wanted - qualified, 1))}


def _chosen(targets: list[str], model: Any) -> dict[str, Any]:
    linear = linear_layers(model)
    experts = _fused_experts(model)
    known = _endings(set(linear), 1) | {ATTENTION}
    if experts:
        known.add(EXPERTS)
    if model.config.model_type in FAMILIES:
        known.add(VISION)
    for target in targets:
        matches = [name for name in linear if f".{name}".endswith(f".{target}")]
        if not matches and target not in known:
            raise UserError(f"lora.targets: this model has no '{target}' to adapt. {suggest(target, known)}")
        if any(_is_bypassed(model, name) for name in matches):
            raise UserError(f"lora.targets: Mamba's kernels would ignore an adapter on '{target}'. Leave it out.")
    modules = [target for target in targets if target not in (EXPERTS, ATTENTION, VISION)]
    if ATTENTION in targets:
        modules += _default(model, only_attention=True)["target_modules"]
    if EXPERTS in targets:
        return {"target_modules": modules, "target_parameters": experts}
    return {"target_modules": modules}


def _tower_layers(model: Any) -> list[str]:
    """Return the whole names of the linear modules that a picture passes through before the text layers."""
    own = {module for part in tower(model) for module in part.modules() if isinstance(module, torch.nn.Linear)}
    return [name for name, module in model.named_modules() if module in own]


def _is_bypassed(model: Any, name: str) -> bool:
    """Return whether Mamba's fused kernels read this projection's weight, and never call the module."""
    return not name.endswith(".in_proj") and bool(re.search(r"Mixer$|Mamba\w*Layer$", _parent_class(model, name)))


def _parent_class(model: Any, name: str) -> str:
    return type(model.get_submodule(name.rpartition(".")[0])).__name__


def _fused_experts(model: Any) -> list[str]:
    """Name the parameters that each hold one matrix for every expert. They are no linear modules."""
    names = {name for name, weight in model.named_parameters() if weight.ndim == 3 and "conv" not in name}
    return sorted(_endings({name for name in names if re.search("experts|moe", name)}, 2))


def _endings(names: set[str], parts: int) -> set[str]:
    """Cut each name down to its last few `parts`, after any layer number."""
    return {".".join(_IN_A_LAYER.split(name)[-1].split(".")[-parts:]) for name in names}
