"""Makes a portable backend: from a config, or around a script's model."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fastgrpo.backends import adapters
from fastgrpo.backends.base import Backend, choose_dtype
from fastgrpo.backends.portable import loading, sharding
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config
from fastgrpo.core import UserError, hardware, ranks

log = logging.getLogger(__name__)


def load(
    config: Config,
    tokenizer: Tokenizer,
    adapter: Path | None,
    trainable: bool,
    checkpoint: Path | None,
    load_model: Callable[..., Any] | None = None,
) -> Backend:
    on_gpu = torch.cuda.is_available()
    if hardware.has_nvidia_gpu() and not on_gpu:
        log.warning("torch cannot use this machine's GPU, so the CPU runs. `fastgrpo doctor` says why.")
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = choose_dtype(config.model.dtype, on_gpu)
    trains_all = trainable and config.model.full_finetuning
    is_split = trainable and config.train.shard and ranks.count() > 1
    # Either model may be too large for a card. Where replicas sample and nothing trains, it only checks them.
    only_checks = bool(config.rollout.servers) and not trainable
    place = torch.device("cpu") if is_split or only_checks else device
    if only_checks:
        config = config.updated("model", attention="sdpa", liger=False)
    # Weights that are trained stay in float32: 16 bits would round small updates away.
    load_model = load_model or loading.load_model
    model = load_model(config, place, torch.float32 if trains_all else dtype, adapter)
    embeddings = set(adapters.saved_embeddings(model, adapter) if adapter else ())
    if adapter:
        model = loading.add_saved_adapter(model, adapter, trainable)
        embeddings -= set(getattr(model.active_peft_config, "modules_to_save", None) or ())  # PEFT saves those
    elif trains_all:
        model.requires_grad_(True)
    elif trainable:
        model = loading.add_new_adapter(model, config, checkpoint)
    if is_split and embeddings:
        raise UserError(f"train.shard cannot save the embeddings that the adapter in {adapter} replaces. Unset it.")

    backend: PortableBackend
    if is_split:
        backend = sharding.ShardedBackend(config, tokenizer, sharding.split(model, device), dtype)
    else:
        is_mixed = not on_gpu and config.model.cpu_dtype == "bfloat16-mixed"
        backend = PortableBackend(config, tokenizer, model, dtype, is_mixed)
    backend.saves_embeddings = bool(embeddings)
    # Ranks that share a model cannot turn it on one by one, as their memory runs short.
    if is_split or (trainable and config.model.gradient_checkpointing):
        backend.start_checkpointing()
    return backend


def adopt(config: Config, tokenizer: Tokenizer, model: Any, dtype: torch.dtype) -> Backend:
    if getattr(model, "is_quantized", False):
        for parameter in model.parameters():
            if parameter.requires_grad:  # TRL has rounded a new adapter to bfloat16, which loses small updates
                parameter.data = parameter.data.float()
    return PortableBackend(config, tokenizer, loading.trainable_in_4bit(model), dtype, is_mixed=False)
