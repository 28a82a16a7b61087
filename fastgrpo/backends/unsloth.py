"""The Unsloth backend: vLLM samples and Unsloth's kernels train, on one copy of the weights."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import set_peft_model_state_dict
from torch import Tensor
from unsloth import FastLanguageModel

from fastgrpo.backends import adapters
from fastgrpo.backends.base import Backend, MicroBatch, choose_dtype
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.backends.vllm_engine import Engine
from fastgrpo.config import Config
from fastgrpo.errors import RunError, UserError
from fastgrpo.records import Completion, Row, Sampling, Tokens

_WITHOUT_VLLM = "Set model.vllm=false to go on without vLLM; sampling is then much slower."
# Adapter settings that change its arithmetic, and that we do not rebuild under Unsloth.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
)


class UnslothBackend(Backend):
    def __init__(self, config: Config, tokenizer: Tokenizer, adapter: Path | None, trainable: bool) -> None:
        saved = _saved_lora_settings(adapter) if adapter else None
        dtype = choose_dtype(config.model.dtype, on_gpu=True)
        model = _load_model(config, dtype, saved["r"] if saved else config.lora.rank)
        self._checkpointing = False if config.model.gradient_checkpointing is False else "unsloth"
        if adapter or trainable:
            lora = saved or adapters.lora_settings(config.lora, model)
            model = FastLanguageModel.get_peft_model(
                model, **lora, use_gradient_checkpointing=self._checkpointing, random_state=config.train.seed
            )
        if adapter:
            _fill_adapter(model, adapter)
        super().__init__(config, tokenizer, model, dtype)
        self._engine = Engine(model.vllm_engine) if config.model.vllm else None
        self._scratch = TemporaryDirectory(prefix="fastgrpo-")
        if trainable:
            self._check_head()

    def sample(
        self, prompts: Sequence[Tokens], sampling: Sampling, *, trained: bool = True
    ) -> list[list[Completion]]:
        if self._engine is None:
            return super().sample(prompts, sampling, trained=trained)
        # Without a request vLLM samples the base model. Each request has a new id, so nothing cached
        # under older weights is reused.
        wanted = self.has_adapter and trained
        request = self.model.load_lora(self._scratch.name, load_tensors=True) if wanted else None
        return self._engine.sample(self.model.fast_generate, prompts, sampling, request)

    def logprobs(self, rows: Sequence[Row], temperature: float) -> Iterator[MicroBatch]:
        if self._engine and rows:
            self._engine.stand_by()
        return super().logprobs(rows, temperature)

    def hidden_states(self, inputs: Tensor) -> Tensor:
        # Calling the decoder directly would skip the causal mask that the outer forward sets for xformers.
        with _environment(UNSLOTH_RETURN_HIDDEN_STATES="1"):
            return self.model(input_ids=inputs, use_cache=False).logits

    def close(self) -> None:
        super().close()
        if self._engine:
            self._engine.close()
        self._scratch.cleanup()

    @contextmanager
    def _inference(self, trained: bool) -> Iterator[None]:
        was_training = self.model.training
        self.model.for_inference()
        try:
            with self._weights(trained):
                yield
        finally:
            if was_training:
                self.model.for_training(use_gradient_checkpointing=self._checkpointing)

    def _check_head(self) -> None:
        probe = self.tensor(range(1, 9))[None]
        with torch.no_grad(), self.autocast():
            hidden = self.hidden_states(probe)
            with _environment(UNSLOTH_RETURN_HIDDEN_STATES="0", UNSLOTH_RETURN_LOGITS="1"):
                logits = self.model(input_ids=probe, use_cache=False).logits
            if hidden.shape == logits.shape:
                raise UserError("Unsloth gives no hidden states for this model. Set model.backend=portable.")
            self.head.check(hidden, logits)


def _load_model(config: Config, dtype: torch.dtype, rank: int) -> Any:
    settings = config.model
    engine = {"max_lora_rank": rank, "gpu_memory_utilization": settings.gpu_memory_utilization}
    try:
        model, _ = FastLanguageModel.from_pretrained(
            settings.name,
            max_seq_length=settings.max_seq_length,
            dtype=dtype,
            load_in_4bit=settings.load_in_4bit,
            fast_inference=settings.vllm,
            **(engine if settings.vllm else {}),
        )
    except Exception as error:
        if settings.vllm:
            raise RunError(
                f"Unsloth could not start vLLM with {settings.name}: {error}\n{_WITHOUT_VLLM}"
            ) from error
        raise RunError(
            f"Unsloth could not load {settings.name}: {error}\nTry model.backend=portable."
        ) from error
    # In both cases below, Unsloth only prints a line and carries on.
    if settings.vllm and getattr(model, "vllm_engine", None) is None:
        raise RunError(
            f"Unsloth did not start vLLM, which is missing or does not support this GPU. {_WITHOUT_VLLM}"
        )
    if settings.load_in_4bit and not any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise RunError(
            "Unsloth loaded the model in 16-bit because bitsandbytes does not work here. "
            "Repair bitsandbytes, or set model.load_in_4bit=false."
        )
    return model


def _saved_lora_settings(adapter: Path) -> dict[str, Any]:
    saved = json.loads((adapter / "adapter_config.json").read_text(encoding="utf-8"))
    is_plain = saved.get("peft_type") == "LORA" and not any(saved.get(key) for key in _UNSUPPORTED)
    if not is_plain or not isinstance(saved["target_modules"], list):
        raise UserError(
            f"The adapter in {adapter} is not a plain LoRA. Set model.backend=portable to use it."
        )
    return {key: saved[key] for key in ("r", "lora_alpha", "target_modules", "use_rslora") if key in saved}


def _fill_adapter(model: Any, adapter: Path) -> None:
    try:
        set_peft_model_state_dict(model, adapters.read_weights(adapter))
    except RuntimeError as error:
        raise adapters.misfit(adapter, error) from error
    adapters.check_loaded(model, adapter)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name, "0") for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.update(before)
