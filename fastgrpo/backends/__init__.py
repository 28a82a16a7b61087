"""Loads a model as a `Backend`, and gives it a `Sampler`. No other package asks which ones they are."""

import logging
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastgrpo.backends import switches
from fastgrpo.config import Config, ModelConfig
from fastgrpo.core import RunError, UserError, hardware, ranks

if TYPE_CHECKING:  # for annotations alone: these import transformers, which Unsloth must patch first
    from fastgrpo.backends.base import Backend as Backend
    from fastgrpo.backends.tokenizer import Tokenizer as Tokenizer

log = logging.getLogger(__name__)

Loader = Callable[[Config, "Tokenizer", Path | None, bool, Path | None], "Backend"]


def uses_unsloth(model: ModelConfig) -> bool:
    if model.backend == "auto":
        return not model.full_finetuning and hardware.has_nvidia_gpu() and hardware.is_installed("unsloth")
    return model.backend == "unsloth"


def import_libraries(model: ModelConfig) -> None:
    """Import Unsloth if the model uses it. Call this first: Unsloth has to patch transformers and TRL."""
    if not uses_unsloth(model):
        return
    switches.apply()
    if "unsloth" in sys.modules:
        return
    if not hardware.has_nvidia_gpu():
        raise UserError("model.backend=unsloth needs an NVIDIA GPU, and none is visible. Use auto or portable.")
    if "fastgrpo.training.trainer" in sys.modules:
        raise UserError("This process has already trained without Unsloth. Restart it to use Unsloth.")
    os.environ["UNSLOTH_VLLM_STANDBY"] = str(int(model.vllm and model.standby))  # read at import
    try:
        import unsloth  # noqa: F401
    except Exception as error:
        raise RunError(f"Unsloth could not start: {error}\nSet model.backend=portable to train without it.") from error


def load_tokenizer(model: ModelConfig, weights: Path | None = None) -> "Tokenizer":
    """Load the model's tokenizer, or the one that was saved with the trained `weights` or with `model.adapter`."""
    import_libraries(model)
    wants_unsloth = model.backend == "auto" and not model.full_finetuning and hardware.has_nvidia_gpu()
    if wants_unsloth and not uses_unsloth(model):
        log.warning("Unsloth is not installed, so the portable backend runs. The gpu extra installs it.")
    from fastgrpo.backends.tokenizer import Tokenizer

    return Tokenizer.of(model, weights)


def load_backend(
    config: Config,
    tokenizer: "Tokenizer",
    *,
    adapter: Path | None = None,
    trainable: bool = False,
    checkpoint: Path | None = None,
    shared: Path | None = None,
    load: Loader | None = None,
) -> "Backend":
    """Load the model with `adapter`, or else with a new one if it is `trainable`. A run goes on from `checkpoint`.

    Replicas read their weights from the folder `shared`, which is made and deleted, or else from a temporary one.
    `load` replaces the backend's own way to load, as that of a `KeptModel` does.
    """
    load = load or _loader(config.model)
    from fastgrpo.backends import adapters
    from fastgrpo.backends.samplers import choose_sampler, replicas

    if adapter:
        adapters.warn_of_another_base(adapter, config.model.name)
    if shared and ranks.is_writer():
        shutil.rmtree(shared, ignore_errors=True)  # a command that was killed has left its weights there
    with ExitStack() as on_failure:
        pool = None
        if config.rollout.servers and ranks.is_writer():
            pool = on_failure.enter_context(closing(replicas.connect(config, tokenizer, adapter, trainable)))
        backend = load(config, tokenizer, adapter, trainable, checkpoint)
        on_failure.callback(backend.unload)
        # A whole model is saved with its generation_config, which transformers may refuse to write again.
        backend.causal_lm.generation_config = backend.plain_generation
        remote = replicas.ReplicaSampler(backend, pool, config, shared) if pool else None
        backend.use_sampler(remote or choose_sampler(backend))
        on_failure.callback(backend.sampler.close)
        if checkpoint:
            backend.load(checkpoint)
        if remote:
            remote.offer_weights()
        on_failure.pop_all()
    return backend


def _loader(model: ModelConfig) -> Loader:
    if uses_unsloth(model):
        from fastgrpo.backends import unsloth

        return unsloth.load
    from fastgrpo.backends.portable import building

    return building.load


def check_new_adapter(config: Config) -> None:
    """Refuse `lora` settings that do not fit the model, without loading its weights."""
    import_libraries(config.model)
    if uses_unsloth(config.model):  # it cannot patch an architecture that has been built before
        from fastgrpo.backends.vllm_engine import check_lora

        check_lora(config, None, True, "Set model.backend=portable")
    else:
        from fastgrpo.backends.portable import loading

        loading.add_new_adapter(loading.load_skeleton(config.model), config)


def adopt_backend(config: Config, tokenizer: "Tokenizer", model: Any, precision: str | None) -> "Backend":
    """Make a backend around a model that is loaded already. It computes in `precision`, or else in the model's own."""
    if "unsloth" in sys.modules and hasattr(model, "for_training"):
        from fastgrpo.backends.unsloth import adopt
    else:
        from fastgrpo.backends.portable.building import adopt
    import torch

    from fastgrpo.backends import samplers

    dtype = getattr(torch, precision) if precision else model.get_input_embeddings().weight.dtype
    backend = adopt(config, tokenizer, model, dtype)
    backend.use_sampler(samplers.choose_sampler(backend))
    return backend


def check_requirements(config: Config, *, training: bool) -> None:
    """Refuse what this installation cannot run, before any long work."""
    if uses_unsloth(config.model):
        _check_unsloth(config)
    else:
        _check_portable(config.model)
    remedies = []
    if config.model.load_in_4bit:
        remedies.append("model.load_in_4bit=false")
    if training and config.train.optimizer == "adamw_8bit":
        remedies.append("train.optimizer=adamw")
        if config.train.shard and config.model.full_finetuning:
            raise UserError("train.shard cannot split the state of adamw_8bit. Set train.optimizer=adamw.")
    if remedies and not hardware.is_installed("bitsandbytes"):
        raise UserError(f"bitsandbytes is not installed. Install the 4bit extra, or set {' and '.join(remedies)}.")
    if config.has_episodes or any(part.rewards for part in config.task.parts):
        import_libraries(config.model)  # users' files run next, and may import transformers


def _check_unsloth(config: Config) -> None:
    model = config.model
    if config.rollout.servers:
        raise UserError("Unsloth runs its own vLLM engine. Unset rollout.servers, or set model.backend=portable.")
    if config.train.shard:
        raise UserError("Unsloth's weights cannot be split. Unset train.shard, or set model.backend=portable.")
    if model.attention != "sdpa":
        raise UserError("Unsloth chooses its own attention. Unset model.attention, or set model.backend=portable.")
    if model.liger:
        raise UserError("Unsloth has its own kernels. Unset model.liger, or set model.backend=portable.")
    if model.vllm and model.dtype == "float32":
        raise UserError("Unsloth's vLLM engine cannot run in float32. Unset model.dtype, or set model.vllm=false.")
    if not hardware.is_installed("unsloth"):
        raise UserError("Unsloth is not installed. Install the gpu extra, or set model.backend=portable.")


def _check_portable(model: ModelConfig) -> None:
    if model.liger and not hardware.has_nvidia_gpu():
        raise UserError("Liger's kernels need an NVIDIA GPU, and none is visible. Unset model.liger.")
    if model.liger and not hardware.is_installed("liger_kernel"):
        raise UserError("Liger is not installed. Install the liger extra, or unset model.liger.")
    wants_flash = model.attention == "flash_attention_2"
    if wants_flash and not (hardware.has_nvidia_gpu() and hardware.is_installed("flash_attn")):
        raise UserError("FlashAttention needs an NVIDIA GPU and the flash-attn package. Unset model.attention.")
