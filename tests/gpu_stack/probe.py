"""Reads the weights that vLLM samples with, to see how much of a small adapter they carry."""

import torch

from tests.gradients import nudge

# Adam moves a weight by at most the rate in a step, and back as often as on: 250 steps of 5e-6 give about this.
REALISTIC = 1e-4


def give_realistic_adapter(backend, size=REALISTIC):
    """Returns what the adapter adds to the probed layer."""
    nudge(backend.trainable_parameters, size)
    return backend.model.get_base_model().model.layers[0].mlp.down_proj.get_delta_weight("default").detach().cpu()


def sampled_weight(layer):
    """Of vLLM's layer: its own weight, and what its LoRA slot adds."""
    weight = layer.weight.double()
    if hasattr(layer, "lora_a_stacked"):
        weight = weight + layer.lora_b_stacked[0][0, 0].double() @ layer.lora_a_stacked[0][0, 0].double()
    return weight.detach().cpu()


def probed_layer(model):
    return model.model.layers[0].mlp.down_proj


def share_lost(before, after, added):
    return float((torch.as_tensor(after) - torch.as_tensor(before) - added).norm() / added.norm())
