"""Answers questions about the GPU, and puts on the CPU whatever is sent there."""

from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch.overrides import TorchFunctionMode

_GIB = 2**30
_NAME = "A CPU as a T4"


def install():
    # torch.cuda.is_available() stays false: a root Unsloth that believes in a GPU runs ldconfig.
    answers = {
        "current_device": 0,
        "get_device_capability": (7, 5),
        "get_device_name": _NAME,
        "get_device_properties": SimpleNamespace(
            name=_NAME, major=7, minor=5, total_memory=16 * _GIB, multi_processor_count=40, is_integrated=False
        ),
        "is_bf16_supported": False,
        "mem_get_info": (15 * _GIB, 16 * _GIB),
        "set_device": None,
        "synchronize": None,
    }
    for question, answer in answers.items():
        setattr(torch.cuda, question, lambda *_, answer=answer, **__: answer)
    _autocast_on_cpu()
    _scale_float16_losses()
    _OnCpu().__enter__()


def _autocast_on_cpu():
    start = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *more, **named: start(self, "cpu", *more, **named)


def _scale_float16_losses():
    """accelerate does this for every device but the CPU."""
    start = Accelerator.__init__

    def start_with_scaler(self, *arguments, **named):
        start(self, *arguments, **named)
        if self.mixed_precision == "fp16":
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")

    Accelerator.__init__ = start_with_scaler


def _on_cpu(place):
    is_gpu = type(place) is int or (isinstance(place, str | torch.device) and str(place).startswith("cuda"))
    return torch.device("cpu") if is_gpu else place


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", None)
        if name in ("cuda", "pin_memory"):
            return args[0]
        if function is torch.device and args and type(args[0]) is int:
            args = ("cpu",)
        elif name in ("to", "_parse_to"):
            args = [_on_cpu(argument) for argument in args]
        kwargs = {
            key: _on_cpu(value) if key == "device" else value
            for key, value in (kwargs or {}).items()
            if key != "pin_memory"
        }
        return function(*args, **kwargs)
