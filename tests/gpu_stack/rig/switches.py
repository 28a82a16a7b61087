"""Every switch that the rig sets: why a CPU needs it, and what a card does that it hides.

A switch that would also help a real card belongs in fastgrpo/backends/switches.py, never here.
"""

from typing import NamedTuple

from tests.gpu_stack.rig import cards


class Switch(NamedTuple):
    value: object
    reason: str
    hides: str


VARIABLES = {
    "CUDA_VISIBLE_DEVICES": Switch(
        cards.UUID,
        "No real card is used, so torch.cuda.is_available() is false. Faked, a root Unsloth would run ldconfig.",
        "Unsloth's branches behind that question: moving the embedding and compiling blocks, which fastgrpo turns "
        "off; its kernel for merging; xformers; pinning FlashAttention; offloading activations; several cards.",
    ),
    "TORCHDYNAMO_DISABLE": Switch(
        "1",
        "Compiling for a CPU takes minutes, and gives other kernels.",
        "The compiled norms and MLPs of the families that Unsloth rewrites, such as Gemma 3.",
    ),
    "TRITON_INTERPRET": Switch("1", "Triton has no CPU backend.", "Whether a kernel compiles for the card."),
    "VLLM_TARGET_DEVICE": Switch(
        "cpu",
        "vLLM's CUDA platform needs the driver.",
        "Its choice of attention, its LoRA kernels, and the allocator behind standby. Its choice of sampler does run.",
    ),
    "VLLM_USE_V2_MODEL_RUNNER": Switch(
        "0",
        "Interpreted, the GPU's model runner takes about a second for each token.",
        "That runner, in all but the one test that sets this to 1.",
    ),
}
WHILE_IMPORTING = {
    "UNSLOTH_ALLOW_CPU": Switch(
        "1",
        "A plain import would give Unsloth's CPU backend, which is another program.",
        "Its rewriting of TRL, which the rig then asks for, of GRPO's trainer alone.",
    ),
}
ENGINE_ARGUMENTS = {
    "enforce_eager": Switch(True, "There are no CUDA graphs.", "vLLM's compilation and graphs, and their memory."),
    "kv_cache_memory_bytes": Switch(2**25, "A CPU worker would take most of the RAM.", "Running out of memory."),
    "block_size": Switch(16, "As on a card, so that the prefix cache is reused as often.", "Nothing."),
}
# These need the driver's library. vLLM can do without them, but not with broken ones.
HIDDEN_MODULES = ("vllm._C_stable_libtorch", "vllm.cumem_allocator", "humming")


def values(switches):
    return {name: switch.value for name, switch in switches.items()}
