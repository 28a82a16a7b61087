"""Unsloth's GPU code, with torch in place of its 4-bit, norm, rotary, SwiGLU and FlexAttention kernels."""

import sys
from unittest.mock import patch

import torch

from tests.gpu_stack.rig import cards


def rewrite_trl():
    """UNSLOTH_ALLOW_CPU kept Unsloth from doing this at import. Of its many trainers, only GRPO's is needed."""
    import unsloth
    from unsloth.models import rl

    with patch.object(rl, "patch_trl_rl_trainers", lambda: rl._patch_trl_rl_trainers("grpo_trainer")):
        rl.PatchFastRL()
    unsloth.trainer._patch_trl_trainer()


def install():
    from unsloth.models.llama import LlamaRotaryEmbedding
    from unsloth_zoo import vllm_utils

    replace(
        ALLOW_BITSANDBYTES=True,
        ALLOW_PREQUANTIZED_MODELS=True,
        DEVICE_COUNT=1,
        device_is_bf16_supported=lambda: cards.current().has_bfloat16,
        get_target_device=lambda index=None: torch.device("cpu"),
        _USE_NF4_KERNELS=False,
        _BNB_GEMM_4BIT=False,
        _fast_dequantize_bnb=_dequantize,
        _fast_gemv_bnb=_multiply_4bit,
        _merged_rollout_auto_platform=lambda: None,
        _prepare_merged_rollout_locked=_with_a_copy(vllm_utils._prepare_merged_rollout_locked),
        fast_rms_layernorm=_rms_norm,
        fast_rope_embedding=_rotate,
        _run_flex=_attend,
        swiglu_fg_kernel=_swiglu,
        swiglu_DWf_DW_dfg_kernel=_swiglu_backward,
    )

    def set_attribute(self, name, value):
        torch.nn.Module.__setattr__(self, name, _OnePerDevice(value) if name.startswith("multi_gpu") else value)

    LlamaRotaryEmbedding.__setattr__ = set_attribute
    answer_as_the_card()


def answer_as_the_card():
    """What Unsloth asked once, when it was imported."""
    replace(SUPPORTS_BFLOAT16=cards.current().has_bfloat16)


def replace(**values):
    """In every module of Unsloth's that has imported these names."""
    modules = [vars(module) for name, module in list(sys.modules.items()) if module and name.startswith("unsloth")]
    for name, value in values.items():
        holders = [module for module in modules if name in module]
        assert holders, f"Unsloth no longer has {name}"
        for module in holders:
            module[name] = value


def _with_a_copy(prepare):
    """Left to choose, Unsloth merges only with its CUDA kernel. Told to, it merges with torch and keeps a copy."""

    def prepare_as_if_told(model):
        with patch("unsloth_zoo.vllm_utils._merged_rollout_automatic", lambda: False):
            return prepare(model)

    return prepare_as_if_told


class _OnePerDevice(list):
    """A CPU's device index is None."""

    def __getitem__(self, index):
        return super().__getitem__(index or 0)

    def __setitem__(self, index, value):
        super().__setitem__(index or 0, value)


def _dequantize(packed, state=None, *_, **__):
    from bitsandbytes.functional import dequantize_4bit

    if state is None:
        return packed
    weight = dequantize_4bit(packed.reshape(-1, 1), state).reshape(state.shape)
    is_transposed = len(packed) == 1
    return weight.T if is_transposed else weight


def _multiply_4bit(inputs, packed, state, out=None):
    return torch.matmul(inputs, _dequantize(packed.reshape(1, -1), state).to(inputs.dtype), out=out)


def _rms_norm(norm, hidden, *_, **__):
    scale = (hidden.float().square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
    return (hidden * scale * norm.weight).to(hidden.dtype)


def _swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def _swiglu_backward(gradient, gate, up):
    """The output again, then the gradients of `up` and `gate`: each overwrites an argument."""
    with torch.enable_grad():
        inputs = [tensor.detach().float().requires_grad_() for tensor in (gate, up)]
        output = _swiglu(*inputs)
        of_gate, of_up = torch.autograd.grad(output, inputs, gradient.float())
    return gradient.copy_(output), gate.copy_(of_up), up.copy_(of_gate)


def _rotate(queries, keys, cos, sin, positions=None):
    from transformers.models.llama.modeling_llama import rotate_half

    length = queries.shape[2]
    positions = (torch.arange(length) if positions is None else positions.long()).reshape(-1, 1, length)
    cos, sin = (table.reshape(-1, table.shape[-1])[positions] for table in (cos, sin))
    return tuple((x * cos + rotate_half(x) * sin).to(x.dtype) for x in (queries, keys))


def _attend(queries, keys, values, block_mask, enable_gqa, scale, *_):
    """FlexAttention has no backward pass on a CPU. Who sees whom is still decided by Unsloth's own function."""
    places = torch.arange(queries.shape[2])
    mask = block_mask.mask_mod(0, 0, places[:, None], places)
    return torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask, scale=scale, enable_gqa=enable_gqa
    )
