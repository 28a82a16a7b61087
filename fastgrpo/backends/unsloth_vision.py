"""What Unsloth and vLLM must do otherwise, while they load a model that takes pictures."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from fastgrpo.backends import processor, targets
from fastgrpo.config import ModelConfig
from fastgrpo.core import hardware


@contextmanager
def mending_vision(shape: Any, settings: ModelConfig) -> Iterator[None]:
    with ExitStack() as patches:
        if shape.model_type == "qwen2_5_vl":
            patches.enter_context(_recognising_qwen_tower())
        if shape.model_type in processor.FAMILIES and not getattr(shape, "quantization_config", None):
            # The tower stays in 16 bits, as on the portable backend and in an export.
            patches.enter_context(_sparing_tower_in_unsloth())
            if settings.vllm and hardware.is_installed("vllm_bnb_plugin"):
                patches.enter_context(_sparing_tower_in_vllm())
        yield


def _recognising_qwen_tower() -> Any:
    """Unsloth knows this tower by an older name. Under today's, it would take vLLM's weights apart wrongly."""
    from unsloth_zoo import empty_model

    type_of = empty_model.get_model_type
    return patch.object(empty_model, "get_model_type", lambda config: type_of(config).replace("5_vl_vision", "5_vl"))


def _sparing_tower_in_unsloth() -> Any:
    from unsloth.models import vision

    return patch.object(vision, "SKIP_QUANTIZATION_MODULES", [*vision.SKIP_QUANTIZATION_MODULES, *targets.TOWER_NAMES])


def _sparing_tower_in_vllm() -> Any:
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm_bnb_plugin.quantization.config import BitsAndBytesConfig

    choose = BitsAndBytesConfig.get_quant_method

    def choose_unless_tower(config: Any, layer: Any, prefix: str) -> Any:
        is_spared = isinstance(layer, LinearBase) and targets.is_in_tower(prefix)
        return UnquantizedLinearMethod() if is_spared else choose(config, layer, prefix)

    return patch.object(BitsAndBytesConfig, "get_quant_method", choose_unless_tower)
