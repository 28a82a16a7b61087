"""Reads a saved PEFT adapter, fits a model to it, and makes sure that it was really loaded."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, load_peft_weights, set_peft_model_state_dict

from fastgrpo.backends import targets
from fastgrpo.backends.hub import loadable
from fastgrpo.core import UserError

log = logging.getLogger(__name__)

# A text class keeps its decoder under "model", and a vision-language class somewhere deeper.
_TEXT_DECODER = re.compile(r"(?<=^base_model\.model\.)model(?=\.(layers|embed_tokens)\.)")
_TARGETS = ("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern")


def read_settings(adapter: Path) -> dict[str, Any]:
    """Return the adapter's config, with lists for its sets."""
    try:
        saved = PeftConfig.from_pretrained(str(adapter)).to_dict()
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot read {adapter / 'adapter_config.json'}: {error}") from error
    if saved["task_type"] not in (None, "CAUSAL_LM"):
        raise UserError(f"The adapter in {adapter} is for {saved['task_type']}. Give one that generates text.")
    if saved.get("alora_invocation_tokens"):
        raise UserError(f"The adapter in {adapter} is an activated LoRA, which fastgrpo cannot run. Give a plain one.")
    return {key: sorted(value) if isinstance(value, set) else value for key, value in saved.items()}


def learns_a_prompt(adapter: Path) -> bool:
    return bool({"num_virtual_tokens", "adapter_len"} & read_settings(adapter).keys())


def read_weights(adapter: Path) -> dict[str, torch.Tensor]:
    try:
        return load_peft_weights(str(adapter), device="cpu")
    except Exception as error:  # each file format has errors of its own
        raise UserError(f"Cannot read the adapter's weights in {adapter}: {error}") from error


def warn_of_another_base(adapter: Path, model: str) -> None:
    """Warn, since an adapter loads onto any model of its base's shape. Only names are compared: folders move."""
    base = read_settings(adapter)["base_model_name_or_path"]
    if base and _short_name(base) not in (_short_name(model), _short_name(loadable(model))):
        log.warning("The adapter in %s was trained on %s, but goes on %s. Check model.name.", adapter, base, model)


def _short_name(model: str) -> str:
    return re.sub(r"(-unsloth)?-bnb-4bit$", "", Path(model).name.lower())


def is_for_text_class(adapter: Path) -> bool:
    return any(map(_TEXT_DECODER.search, read_weights(adapter)))


def saved_targets(adapter: Path, model: Any) -> dict[str, Any]:
    """Return PEFT's arguments that put a new LoRA on the modules that the saved one is on."""
    saved = read_settings(adapter)
    settings = {key: saved[key] for key in _TARGETS}
    if targets.is_multimodal(model) and is_for_text_class(adapter):
        settings["exclude_modules"] = targets.outside_the_decoder(model)
        if isinstance(saved["target_modules"], str):  # a pattern, written for the text class's names
            modules = (name.partition(".lora_")[0] for name in read_weights(adapter))
            settings["target_modules"] = sorted({name.partition(".layers.")[2] for name in modules})
    return settings


def saved_embeddings(model: Any, adapter: Path) -> dict[str, torch.Tensor]:
    """Return the whole embedding and head matrices among the adapter's weights, by the name of their module."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = "|".join(name.rpartition(".")[2] for name, module in model.named_modules() if module in layers)
    embeddings = {}
    for name, tensor in read_weights(adapter).items():
        found = re.search(rf"\.({names})(\.token_adapter)?(\.base_layer)?\.weight$", name)
        if found:
            embeddings[found[1]] = tensor
    return embeddings


def fit_embeddings(model: Any, adapter: Path) -> None:
    """Give the model as many tokens as the adapter was trained with."""
    before = len(model.get_input_embeddings().weight)
    size = max(map(len, saved_embeddings(model, adapter).values()), default=before)
    if size == before:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    # The base model never learnt the new tokens. With the mean of the others they are unlikely, and not random.
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[before:] = layer.weight.data[:before].mean(0)


def misfit(adapter: Path, cause: object) -> UserError:
    cause = " ".join(str(cause).split())[:300].rstrip(".")
    return UserError(f"The adapter in {adapter} does not fit this model: {cause}. Check that model.name is its base.")


def fill(model: Any, adapter: Path) -> None:
    """Load a saved adapter's weights into the one that the model has."""
    weights = read_weights(adapter)
    if targets.is_multimodal(model.get_base_model()):
        decoder = targets.decoder_name(model.get_base_model())
        weights = {_TEXT_DECODER.sub(decoder, name): tensor for name, tensor in weights.items()}
    try:
        result = set_peft_model_state_dict(model, weights)
    except (RuntimeError, ValueError, KeyError) as error:
        raise misfit(adapter, error) from error
    # PEFT passes over tensors whose names match nothing, which leaves a model that acts like the base.
    own = {name for name, _ in model.named_parameters() if ".default" in name and name.startswith("base_model.")}
    unused = [name for name in result.unexpected_keys if "lora_" in name]
    wrong = unused + sorted(own.intersection(result.missing_keys))
    if wrong:
        raise misfit(adapter, f"{len(wrong)} tensors, such as {wrong[0]}, were not loaded.")
