"""vLLM's CPU worker, with torch in place of the compiled operators that the CUDA wheel lacks."""

from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.gpu_stack.rig import cards, switches, vllm_lora

_ARGUMENTS = switches.values(switches.ENGINE_ARGUMENTS)
_LEAST_CACHED_TOKENS = 2**14  # a pretrained model needs more bytes for these than the switch gives


def install():
    from vllm import _custom_ops
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers import utils as layers
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.worker.block_table import BlockTable
    from vllm.v1.worker.cpu_worker import CPUWorker
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    vllm_lora.install()
    CustomOp.enabled = classmethod(lambda _: False)
    CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native
    torch.ops._C.silu_and_mul = None  # looked up, never called
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    layers.check_cpu_sgl_kernel = lambda *_: False  # with AMX, it would choose a compiled product
    BlockTable.compute_slot_mapping = _find_slots
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = _store
    _custom_ops.cpu_attention_with_kv_cache = _attend
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [_ARGUMENTS["block_size"]])
    CpuPlatform.is_sleep_mode_available = lambda _: True
    CPUWorker.sleep = _lose_the_cache
    CPUWorker.wake_up = lambda self, tags=None: None
    GPUModelRunner._update_states = patch.object(torch, "Generator", _Generator)(GPUModelRunner._update_states)
    registry._run_in_subprocess = lambda inspect: inspect()  # a fresh process would have no rig

    create = EngineArgs.create_engine_config

    def create_without_compiling(self, *arguments, **named):
        vars(self).update(_ARGUMENTS, compilation_config=type(self.compilation_config)(mode=0))
        config = create(self, *arguments, **named)
        least = _LEAST_CACHED_TOKENS * _bytes_per_token(config)
        config.cache_config.kv_cache_memory_bytes = max(_ARGUMENTS["kv_cache_memory_bytes"], least)
        return config

    EngineArgs.create_engine_config = create_without_compiling
    start = CPUWorker.init_device
    CPUWorker.init_device = lambda self: (_choose_sampler_as_on_the_card(), start(self), _warm_up_as_on_the_card(self))


class _Generator(torch.Generator):
    """After part of a prompt, vLLM winds a row's generator back, which only CUDA's can do. This one goes on."""

    def get_offset(self):
        return 0

    def set_offset(self, offset):
        return self


def _bytes_per_token(config):
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    return 2 * heads * model.get_head_size() * model.dtype.itemsize


def _choose_sampler_as_on_the_card():
    """The GPU's model runner asks this as it starts, and vLLM raises if the answer cannot be had."""
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.sample.ops import topk_topp_sampler

    card = cards.current()
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        get_device_capability=lambda: DeviceCapability(*card.capability),
        num_compute_units=lambda _: card.multiprocessors,
    )
    with (
        patch.object(topk_topp_sampler, "current_platform", platform),
        patch.object(torch.accelerator, "current_device_index", lambda: 0),
    ):
        topk_topp_sampler.flashinfer_sampler_supported()


def _warm_up_as_on_the_card(worker):
    """The branch of the GPU worker's `kernel_warmup` that tunes FlashInfer, as far as its import."""
    from vllm.utils.flashinfer import has_flashinfer

    is_wanted = worker.vllm_config.kernel_config.enable_flashinfer_autotune is not False
    if is_wanted and has_flashinfer() and cards.current().capability >= (9, 0):
        import flashinfer.autotuner  # noqa: F401


@torch.inference_mode()
def _lose_the_cache(worker, level=1):
    for cache in worker.model_runner.kv_caches:
        cache.fill_(100)


def _requests_of_tokens(starts):
    return torch.repeat_interleave(starts.diff().long())


def _find_slots(table, request_count, starts, positions):
    blocks = table.block_table.gpu[_requests_of_tokens(starts), positions // table.block_size]
    table.slot_mapping.gpu[: len(positions)] = blocks * table.block_size + positions % table.block_size


def _store(keys, values, key_cache, value_cache, slots, isa, **_):
    """Caches are [blocks, heads, tokens in a block, head size]."""
    tokens, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[slots[tokens] // size, :, slots[tokens] % size] = new[tokens]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    """Requests with the same number of queries go together, so that no query is padding."""
    counts, size = query_start_loc.diff(), key_cache.shape[2]
    for count in counts.unique().tolist():
        if not count:
            continue
        requests = (counts == count).nonzero()[:, 0]
        tokens = query_start_loc[requests, None] + torch.arange(count)
        positions = seq_lens[requests, None] - count + torch.arange(count)
        blocks = block_table[requests, : int(positions.max()) // size + 1].long()
        # [requests, heads, positions, head size]
        keys, values = (
            cache[blocks].nan_to_num_().transpose(1, 2).flatten(2, 3).float() for cache in (key_cache, value_cache)
        )
        visible = torch.arange(keys.shape[2]) <= positions[:, None, :, None]
        result = torch.nn.functional.scaled_dot_product_attention(
            query[tokens].float().transpose(1, 2), keys, values, visible, scale=scale, enable_gqa=True
        )
        output[tokens] = result.transpose(1, 2).reshape(*tokens.shape, *output.shape[1:]).to(output.dtype)
