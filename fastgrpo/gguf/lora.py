"""A PEFT adapter, to GGUF and back."""

from pathlib import Path
from typing import Any

import gguf
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from fastgrpo.core import RunError, UserError
from fastgrpo.gguf import layout
from fastgrpo.gguf.files import GgufFile, add_tensor, writing

_ADAPTER = "default"
_PREFIX = "base_model.model."


def write_adapter(model: Any, path: Path, precision: str = "f32") -> None:
    layers = _lora_layers(model)
    # llama.cpp scales by alpha / rank with one alpha for all, so rsLoRA and mixed alphas need converting.
    alphas = {name: layer.scaling[_ADAPTER] * layer.r[_ADAPTER] for name, layer in layers.items()}
    alpha = max(alphas.values()) or 1.0
    with writing(path, model.config.model_type) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for name, layer in layers.items():
            down = layer.lora_A[_ADAPTER].weight
            up = layer.lora_B[_ADAPTER].weight * (alphas[name] / alpha)
            if not (down.isfinite().all() and up.isfinite().all()):
                raise RunError(f"The adapter for {name} holds values that are not numbers, so it was not saved.")
            add_tensor(writer, f"{name}.lora_a", down, precision)
            add_tensor(writer, f"{name}.lora_b", layout.to_gguf_rows(name, up, model.config), precision)


def unpack_adapter(path: Path, shape: Any, folder: Path) -> None:
    """Write the GGUF adapter in `path` as a PEFT adapter for a model of this shape."""
    file = GgufFile(path)
    if file.get("general.type") != "adapter" or file.get("adapter.type") != "lora" or not file.tensors:
        raise UserError(f"{path} is not a LoRA adapter.")
    if file.architecture != shape.model_type:
        raise UserError(f"{path} is an adapter for {file.architecture}, and the model is {shape.model_type}.")
    tensors, ranks = {}, {}
    unread = set(file.tensors)
    for module, name in layout.projection_names(shape.num_hidden_layers).items():
        down, up = f"{name}.weight.lora_a", f"{name}.weight.lora_b"
        if not {down, up} <= unread:
            continue
        unread -= {down, up}
        ranks[module] = len(file.tensors[down].data)
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = file.weights(down)
        try:
            tensors[f"{_PREFIX}{module}.lora_B.weight"] = layout.from_gguf_rows(up, file.weights(up), shape)
        except RuntimeError as error:
            raise UserError(f"{path} does not fit this model: {up} has another size.") from error
    if unread:
        raise UserError(f"{path} does not fit this model, which has no place for {min(unread)}.")
    rank = max(ranks.values())
    alpha = file.get(gguf.Keys.Adapter.LORA_ALPHA, 0)
    others = {module: own for module, own in ranks.items() if own != rank}
    LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        rank_pattern=others,
        lora_alpha=alpha or rank,  # without an alpha, llama.cpp scales by 1
        alpha_pattern={} if alpha else others,
        **_targets(list(ranks), shape.num_hidden_layers),
    ).save_pretrained(str(folder))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")


def _lora_layers(model: Any) -> dict[str, Any]:
    """Return the LoRA layers, by the name of the GGUF tensor that each adapts."""
    settings = model.active_peft_config
    names = layout.projection_names(model.config.num_hidden_layers)
    layers = {name.removeprefix(_PREFIX): each for name, each in model.named_modules() if isinstance(each, LoraLayer)}
    extras = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "alora_invocation_tokens")
    unsupported = [key for key in extras if getattr(settings, key, None)] + sorted(layers.keys() - names.keys())
    if getattr(settings, "bias", "none") != "none":
        unsupported.append("bias")
    if unsupported or not layers:
        fault = f"has {unsupported[0]}" if unsupported else "is not LoRA"
        raise UserError(
            f"A GGUF adapter holds plain LoRA on the layers' projections, and this one {fault}. Use --format gguf."
        )
    return {f"{names[name]}.weight": layer for name, layer in layers.items()}


def _targets(modules: list[str], layer_count: int) -> dict[str, Any]:
    """Return PEFT's target settings, with short names where they say the same, since Unsloth takes no others."""
    layers = sorted({int(module.split(".")[2]) for module in modules})
    names = sorted({module.rpartition(".")[2] for module in modules})
    if len(layers) * len(names) != len(modules):
        return {"target_modules": modules}
    return {"target_modules": names, "layers_to_transform": layers if len(layers) < layer_count else None}
