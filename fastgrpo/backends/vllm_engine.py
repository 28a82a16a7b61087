"""The memory of the vLLM engine that Unsloth starts, and the adapters and settings that vLLM takes."""

import gc
import logging
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fastgrpo.backends import adapters, targets
from fastgrpo.config import Config
from fastgrpo.core import RunError, UserError, derive_seed, ranks
from fastgrpo.core.hardware import GIB
from fastgrpo.core.records import Request, Sampling

log = logging.getLogger(__name__)

_KEPT_UNTIL_EXIT: list[Any] = []
# Adapter settings that change its arithmetic, and that vLLM or Unsloth's kernels do not follow.
_UNSUPPORTED = ("use_dora", "lora_bias", "modules_to_save", "rank_pattern", "alpha_pattern", "layer_replication")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")
# vLLM sets about 6 MB aside for each slot's logits, and takes it from the cache.
_MOST_SLOTS_PER_GIB = 16
_EVALUATION_SLOTS_PER_GIB = 4
_LOWEST_BIAS = -100.0  # that vLLM takes


class Engine:
    def __init__(self, llm: Any) -> None:
        self.llm = llm
        self._settings = llm.llm_engine.vllm_config.model_config
        self.context: int = self._settings.max_model_len
        self.slots: int = llm.llm_engine.vllm_config.scheduler_config.max_num_seqs
        logging.getLogger("vllm").setLevel(logging.ERROR)  # it reports every sleep and waking

    def check_room(self, tokens: int) -> None:
        """Refuse a context that Unsloth has shortened for lack of memory, since it would cut completions short."""
        if self.context < tokens:
            raise RunError(
                f"vLLM has memory for {self.context} tokens in a sequence, not {tokens}. "
                "Lower model.max_seq_length, raise model.gpu_memory_utilization, or set model.vllm=false."
            )

    def stand_by(self) -> None:
        """Lend the cache's memory to the update. Under Unsloth, the shared weights stay where they are."""
        if self._settings.enable_sleep_mode and not self.llm.llm_engine.is_sleeping():
            self.llm.sleep(level=1)

    def close(self) -> None:
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            _KEPT_UNTIL_EXIT.append(self.llm)  # its shutdown would end the process group of the ranks
            return
        try:
            self.wake()  # memory that is asleep would be unmapped twice
            self.llm.apply_model(_remove_compiler_hooks)
            # vLLM's own shutdown overlooks this reference to the weights.
            self.llm.collective_rpc(lambda worker: vars(worker.model_runner).pop("lora_manager", None))
            self.llm.llm_engine.engine_core.shutdown()
        finally:
            del self.llm
        torch.compiler.reset()  # Dynamo keeps each compiler that it has used, and vLLM's holds the weights
        gc.collect()
        torch.cuda.empty_cache()

    def wake(self) -> None:
        if self.llm.llm_engine.is_sleeping():
            self.llm.wake_up()


def _remove_compiler_hooks(model: Any) -> None:
    """Remove the hooks that hold the model. vLLM waits until its engine is collected, which a trainer can prevent."""
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    for module in model.modules():
        if isinstance(module, TorchCompileWithNoGuardsWrapper):
            module.cleanup()


def slots(config: Config, trainable: bool, card_bytes: int) -> int:
    """Return how many rows vLLM decodes at once: those of training, and as many of an evaluation's as is cheap."""
    gibibytes = math.ceil(card_bytes / GIB)
    count = _EVALUATION_SLOTS_PER_GIB * gibibytes
    if trainable:
        for_training = min(config.rollout.engine_slots(ranks.count()), _MOST_SLOTS_PER_GIB * gibibytes)
        for_evaluation = min(config.eval.size * config.eval.samples, count)
        count = max(for_training, for_evaluation)
    return 257 if count == 256 else count  # Unsloth takes exactly 256 for unset, and then chooses far fewer


def can_stand_by() -> bool:
    """Check that no engine is using the allocator, and that it was not set up for a run without standby."""
    module = sys.modules.get("vllm.device_allocator.cumem")
    allocator = module.CuMemAllocator.instance if module else None
    settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if (allocator and allocator.get_current_usage()) or "expandable_segments:True" in settings:
        log.warning("An earlier run in this process rules out model.standby, so it is off until a restart.")
        return False
    return True


def check_lora(config: Config, adapter: Path | None, trainable: bool, remedy: str) -> dict[str, Any]:
    """Refuse a saved or new adapter that vLLM cannot sample with. Return a saved one's rank and scale, for PEFT."""
    if not adapter:
        if trainable and targets.EXPERTS in (config.lora.targets or ()):
            raise UserError(f"lora.targets: fastgrpo does not pass an adapter on experts to vLLM. {remedy}.")
        if trainable and targets.VISION in (config.lora.targets or ()):
            raise UserError(f"lora.targets: vLLM samples without an adapter's vision layers. {remedy}.")
        return {}
    saved = adapters.read_settings(adapter)
    is_unsupported = any(map(saved.get, _UNSUPPORTED)) or saved.get("bias") != "none"
    changes_the_base = str(saved.get("init_lora_weights")).startswith(_CHANGE_THE_BASE)
    if saved["peft_type"] != "LORA" or is_unsupported or changes_the_base:
        raise UserError(f"The adapter in {adapter} is not a plain LoRA. {remedy} to use it.")
    for name in adapters.read_weights(adapter):
        if not re.search(r"\.lora_[AB]\.", name) or ".lm_head." in name:
            raise UserError(f"The adapter in {adapter} holds {name}, so it is not a plain LoRA. {remedy} to use it.")
        if targets.is_in_tower(name):
            raise UserError(f"The adapter in {adapter} is on vision layers, which vLLM would ignore. {remedy}.")
    return {key: saved[key] for key in ("r", "lora_alpha", "use_rslora")}


def sampling_params(request: Request, sampling: Sampling, barred: Sequence[int] = ()) -> dict[str, Any]:
    """Return every value that vLLM might otherwise take from the model's generation_config."""
    seed = derive_seed(request.seed, request.number) + request.sample  # as vLLM numbers a request's samples
    if request.tokens:  # with the same seed, a carried row would draw the same random numbers again
        seed = derive_seed(seed, len(request.tokens))
    return {
        "max_tokens": request.remaining,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "seed": seed,
        "ignore_eos": True,  # stop_ids is the whole list
        "stop_token_ids": sorted(sampling.stop_ids),
        "stop": list(sampling.stop_texts),
        "skip_special_tokens": False,
        "logprobs": 0,  # of the drawn token alone
        **({"logit_bias": dict.fromkeys(barred, _LOWEST_BIAS)} if barred else {}),
    }
