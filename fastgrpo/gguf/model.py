"""A transformers model, to GGUF and back.

transformers reads GGUF itself, but loses Llama 3's rope scaling, the tokenizer's splitting rule, and
which tokens begin and end a text. The model that it trains is then not the one that llama.cpp runs.
"""

import atexit
import json
import shutil
from functools import cache
from itertools import groupby
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import gguf
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoConfig, GenerationConfig, LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fastgrpo.core import RunError, UserError
from fastgrpo.core.shapes import head_size
from fastgrpo.gguf import layout, vocabulary
from fastgrpo.gguf.files import GgufFile, add_tensor, writing

# transformers' name of each setting, and its key under the architecture in a GGUF file.
_SIZES = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
}
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}  # quantised weights fit float16
_ROPE_FACTORS = "rope_freqs.weight"  # what each frequency is divided by, which is how GGUF holds Llama 3's scaling
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL_LENGTH: 8192}
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", _ORIGINAL_LENGTH}


def pack(model: Any, tokenizer: Any, stop_ids: frozenset[int], path: Path, precision: str, title: str) -> None:
    """Write the model and its tokenizer as a GGUF file."""
    shape = model.config
    modules = layout.module_names(shape.num_hidden_layers)
    with writing(path, shape.model_type) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(title)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for setting, key in _SIZES.items():
            writer.add_uint32(f"{shape.model_type}.{key}", getattr(shape, setting))
        writer.add_head_count_kv(shape.num_key_value_heads)
        writer.add_key_length(head_size(shape))
        writer.add_value_length(head_size(shape))
        writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
        _write_rope(writer, shape)
        vocabulary.write(writer, tokenizer, stop_ids, len(model.get_input_embeddings().weight))
        # A tied head is not listed a second time, and llama.cpp then ties it too.
        for parameter, weights in model.named_parameters():
            module, _, kind = parameter.rpartition(".")
            name = f"{modules[module]}.{kind}"
            add_tensor(writer, name, layout.to_gguf_rows(name, weights, shape), precision)


def unpacked(path: Path) -> Path:
    """Return a folder with the model in `path`, which lasts until the process ends."""
    return _unpacked(path.resolve(), path.stat().st_mtime_ns)


@cache
def _unpacked(path: Path, _version: int) -> Path:
    folder = Path(mkdtemp(prefix="fastgrpo-gguf-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    unpack(path, folder)
    return folder


def unpack(path: Path, folder: Path) -> None:
    """Write the GGUF model in `path` as a transformers folder, which every backend can load."""
    file = GgufFile(path)
    if file.get("general.type") == "adapter":
        raise UserError(f"{path} is an adapter, not a model.")
    if file.get("split.count", 1) > 1:
        raise UserError(f"{path} is one part of a split model. Join the parts with llama-gguf-split --merge.")
    layout.check_architecture(file.architecture)
    names = _tensor_names(file)
    tokenizer = vocabulary.read(file)
    shape = _shape(file, tokenizer)
    try:
        shape.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        GenerationConfig(eos_token_id=vocabulary.stop_ids(file, tokenizer) or None).save_pretrained(folder)
        _save_weights(file, names, shape, folder)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Could not unpack {path} in {folder}, at 2 bytes a weight: {error}") from error


def _tensor_names(file: GgufFile) -> dict[str, str]:
    """Return transformers' name for each tensor of the file, and refuse a file with too many or too few."""
    modules = layout.module_names(file[f"{file.architecture}.block_count"])
    known = {f"{theirs}.{kind}": f"{ours}.{kind}" for ours, theirs in modules.items() for kind in ("weight", "bias")}
    unknown = file.tensors.keys() - known.keys() - {_ROPE_FACTORS}
    if unknown:
        raise UserError(f"{file.path} is not a plain {file.architecture} model: it has {min(unknown)}.")
    optional = ["output"] if file.architecture == "qwen3" else ["output", "attn_q_norm", "attn_k_norm"]
    for module in modules.values():
        if f"{module}.weight" not in file.tensors and module.rpartition(".")[2] not in optional:
            raise UserError(f"{file.path} has no {module}.weight.")
    return {name: ours for name, ours in known.items() if name in file.tensors}


def _shape(file: GgufFile, tokenizer: Any) -> Any:
    family = file.architecture
    embeddings = file.tensors["token_embd.weight"]
    sizes = {setting: file[f"{family}.{key}"] for setting, key in _SIZES.items()}
    heads = sizes["num_attention_heads"]
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"} if family == "llama" else {}
    return AutoConfig.for_model(
        family,
        **sizes,
        **{setting: name in file.tensors for setting, name in biases.items()},
        architectures=[f"{family.capitalize()}ForCausalLM"],
        dtype=_DTYPES.get(embeddings.tensor_type.name, torch.float16),
        vocab_size=int(embeddings.shape[-1]),
        num_key_value_heads=file.get(f"{family}.attention.head_count_kv", heads),
        head_dim=file.get(f"{family}.attention.key_length", sizes["hidden_size"] // heads),
        rms_norm_eps=file[f"{family}.attention.layer_norm_rms_epsilon"],
        rope_parameters=_read_rope(file),
        tie_word_embeddings="output.weight" not in file.tensors,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


def _save_weights(file: GgufFile, names: dict[str, str], shape: Any, folder: Path) -> None:
    """Save a file for each layer, so that only one layer is in memory."""
    index: dict[str, str] = {}
    for number, (_, layer) in enumerate(groupby(names, key=lambda name: name.split(".")[:2])):
        shard = f"model-{number:05}.safetensors"
        tensors = {}
        for name in layer:
            weights = file.weights(name).to(_DTYPES.get(file.tensors[name].tensor_type.name, torch.float16))
            tensors[names[name]] = layout.from_gguf_rows(name, weights, shape).contiguous()
        save_file(tensors, folder / shard, {"format": "pt"})
        index |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _write_rope(writer: gguf.GGUFWriter, shape: Any) -> None:
    rope = {key: value for key, value in shape.rope_parameters.items() if value is not None}
    kind = rope.get("rope_type", "default")
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(head_size(shape))
    if kind == "llama3" and shape.model_type == "llama":
        add_tensor(writer, _ROPE_FACTORS, _llama3_factors(rope, head_size(shape)), "f32")
    elif kind == "linear" or (kind == "yarn" and rope.keys() <= _PLAIN_YARN):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope.get(_ORIGINAL_LENGTH, shape.max_position_embeddings))
    elif kind != "default":
        raise UserError(f"This model's {kind} rope scaling cannot be written as GGUF. {layout.REMEDY}")


def _read_rope(file: GgufFile) -> dict[str, Any]:
    """Return transformers' `rope_parameters`."""
    prefix = f"{file.architecture}.rope"
    length = file[f"{file.architecture}.context_length"]
    rope = {"rope_type": "default", "rope_theta": file.get(f"{prefix}.freq_base", 10000.0)}
    if _ROPE_FACTORS in file.tensors:
        factors = file.weights(_ROPE_FACTORS)
        usual = dict(rope, **_LLAMA3, factor=round(float(factors.max()), 3))
        if torch.allclose(_llama3_factors(usual, 2 * len(factors)), factors, rtol=1e-4):
            return usual
        # longrope is the one kind that takes any factors.
        rope["short_factor"] = rope["long_factor"] = factors.tolist()
        return rope | {"rope_type": "longrope", "factor": 1.0, _ORIGINAL_LENGTH: length}
    kind = file.get(f"{prefix}.scaling.type", "linear")
    factor = file.get(f"{prefix}.scaling.factor")
    if kind == "none" or not factor:
        return rope
    if kind == "yarn":
        rope[_ORIGINAL_LENGTH] = file.get(f"{prefix}.scaling.original_context_length", length)
    elif kind != "linear":
        raise UserError(f"{file.path} uses {kind} rope scaling, which cannot be read.")
    return rope | {"rope_type": kind, "factor": factor}


def _llama3_factors(rope: dict[str, Any], size: int) -> torch.Tensor:
    shape = LlamaConfig(head_dim=size, rope_parameters=dict(rope), max_position_embeddings=2**31)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](shape, "cpu")
    return rope["rope_theta"] ** -(torch.arange(0, size, 2) / size) / scaled
