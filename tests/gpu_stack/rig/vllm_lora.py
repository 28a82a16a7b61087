"""vLLM's LoRA kernels as one product for each adapter. Its own CPU versions copy the adapter for every token."""


def install():
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    for module in (lora_ops, punica_cpu):
        module.bgmv_shrink, module.bgmv_expand, module.bgmv_expand_slice = _shrink, _expand, _expand_slice


def _products(inputs, weights, slots, dtype):
    """Weights are [slots, 1, outputs, inputs]. A token in slot -1 has no adapter."""
    used = set(slots.tolist())
    if len(used) == 1 and -1 not in used:
        return inputs.to(dtype) @ weights[used.pop()].squeeze(0).T.to(dtype)
    result = inputs.new_zeros((len(inputs), weights.shape[-2]), dtype=dtype)
    for slot in used - {-1}:
        own = slots == slot
        result[own] = inputs[own].to(dtype) @ weights[slot].squeeze(0).T.to(dtype)
    return result


def _shrink(inputs, weights, output, slots, scaling=1.0):
    output.copy_(scaling * _products(inputs, weights, slots, output.dtype))


def _expand_slice(inputs, weights, output, slots, offset, size, add_inputs=True):
    part = output[:, offset : offset + size]
    if not add_inputs:
        part.zero_()
    part += _products(inputs, weights, slots, output.dtype)[:, :size]


def _expand(inputs, weights, output, slots, add_inputs=True):
    _expand_slice(inputs, weights, output, slots, 0, min(weights.shape[-2], output.shape[1]), add_inputs)
