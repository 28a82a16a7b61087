"""What torchrun and `accelerate launch` ask of a script through its environment, and not through its arguments."""

from typing import Any

from accelerate.utils import parse_flag_from_env
from torch.distributed.tensor import DTensor

from fastgrpo.core import UserError, ranks

_SPLITTERS = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}
_WHOLE_MODELS = (
    "In a script, each process holds the whole model: launch with torchrun, or with accelerate's MULTI_GPU. "
    "`fastgrpo train` splits a model with train.shard."
)
_PRECISIONS = {"no": None, "bf16": "bfloat16", "fp16": "float16"}


def check(args: Any) -> None:
    """Refuse all but whole copies of the model, each with an equal share of the batch."""
    for variable, name in _SPLITTERS.items():
        if parse_flag_from_env(variable):
            raise UserError(f"The accelerate config asks for {name} ({variable} is set). {_WHOLE_MODELS}")
    if args.mixed_precision not in _PRECISIONS:
        raise UserError(f"accelerate's mixed_precision={args.mixed_precision} is not supported. Choose bf16 or fp16.")
    if args.world_size != ranks.count():  # each would train alone, and all would write to one folder
        raise UserError(
            f"{ranks.count()} processes were launched, but GRPOConfig has joined {args.world_size}. "
            "Without a GPU, set use_cpu=True."
        )
    if ranks.count() > 1 and args.accelerator_config.split_batches:
        raise UserError("accelerator_config: split_batches is not supported. Lower per_device_train_batch_size.")
    if ranks.count() > 1 and args.save_on_each_node:
        raise UserError("save_on_each_node is not supported. Choose an output_dir that every machine can read.")


def check_model(model: Any) -> None:
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise UserError(f"The model is split over processes. {_WHOLE_MODELS}")


def precision(args: Any) -> str | None:
    """Return the dtype to compute in, unless that is the model's own. The arguments override the launcher."""
    if args.bf16 or args.fp16:
        return "bfloat16" if args.bf16 else "float16"
    return _PRECISIONS[args.mixed_precision]
