"""Sets TRL's trainer up for our loop. Unsloth rewrites TRL's defaults, so every argument is set and then checked."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers.trainer_utils import IntervalStrategy, align_special_tokens

from fastgrpo.backends.base import Backend
from fastgrpo.config import Config, algorithms
from fastgrpo.core import RunError

PLACEHOLDER_DATASET = Dataset.from_dict({"prompt": [""]})
_LOSS_TYPES = {"sequence": "grpo", "token": "dapo", "constant": "dr_grpo"}
_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_8bit"}


def wanted_arguments(config: Config, backend: Backend, checkpoints: Path) -> dict[str, Any]:
    train, rollout = config.train, config.rollout
    algorithm = algorithms.resolve(train)
    return {
        "output_dir": str(checkpoints),
        "max_steps": train.steps,
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": "constant_with_warmup" if train.schedule == "constant" else train.schedule,
        "warmup_steps": train.warmup if train.warmup < 1 else int(train.warmup),
        "optim": _OPTIMIZERS[train.optimizer],
        "adam_beta1": train.adam_betas[0],
        "adam_beta2": train.adam_betas[1],
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "seed": train.seed,
        "bf16": backend.mixed_precision == "bf16",
        "fp16": backend.mixed_precision == "fp16",
        "use_cpu": backend.device.type == "cpu",
        "save_strategy": "no",  # our checkpointer decides
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": [],
        "disable_dropout": True,  # sampling has none, and the update must see the same policy
        # A step is one whole batch; the backend makes the micro-batches. Our loop does not read the rest, but
        # callbacks may, and the tests check our loss against TRL's under it.
        "per_device_train_batch_size": rollout.prompts_per_step * rollout.num_generations,
        "gradient_accumulation_steps": 1,
        "num_generations": rollout.num_generations,
        "max_completion_length": rollout.max_tokens,
        "temperature": rollout.temperature,
        "loss_type": "cispo" if algorithm.clip == "weight" else _LOSS_TYPES[algorithm.average],
        "importance_sampling_level": algorithm.ratio,
        "epsilon": algorithm.epsilon,
        "epsilon_high": algorithm.epsilon if algorithm.epsilon_high is None else algorithm.epsilon_high,
        "scale_rewards": algorithm.scale_rewards,
        "mask_truncated_completions": algorithm.mask_truncated,
        "num_iterations": algorithm.updates_per_batch,
        "beta": algorithm.beta,
        "use_bias_correction_kl": False,
        "vllm_importance_sampling_correction": False,
    }


def build_arguments(wanted: dict[str, Any]) -> Any:
    # Given a beta, TRL would build a reference model; the backend already has one. It has set up
    # gradient checkpointing, too.
    wanted = wanted | {"beta": 0.0}
    arguments = trl.GRPOConfig(**wanted, gradient_checkpointing=False)
    for name, value in wanted.items():
        if getattr(arguments, name, value) != value:
            setattr(arguments, name, value)
    return arguments


def check_arguments(arguments: Any, wanted: dict[str, Any]) -> None:
    changed = [name for name, value in wanted.items() if getattr(arguments, name, ...) != value]
    if changed:
        listing = ", ".join(f"{name}={getattr(arguments, name, '?')} for {wanted[name]}" for name in changed)
        raise RunError(f"The trainer did not keep our settings: {listing}. Install the versions in constraints.txt.")


def no_reward(**_: Any) -> list[float]:
    return []


@contextmanager
def protecting(model: Any) -> Iterator[None]:
    """Keep TRL's constructor from rounding or refusing the model's adapter."""
    # On a 4-bit model it would round the adapter to bfloat16, which loses small updates.
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    originals = {parameter: parameter.data for parameter in parameters if parameter.requires_grad}
    with ExitStack() as stack:
        # It refuses an adapter on lm_head, which its own loss would skip. Ours goes through the head.
        if isinstance(model, PeftModel):
            head = model.get_output_embeddings()
            model.get_output_embeddings = lambda: getattr(head, "base_layer", head)
            stack.callback(delattr, model, "get_output_embeddings")
        yield
    for parameter, data in originals.items():
        if parameter.dtype != data.dtype:
            parameter.data = data.to(parameter.device)


def prepare_to_train(trainer: Any) -> None:
    """Build the optimiser, the schedule and the state that callbacks see, as TRL's own loop would."""
    steps = trainer.run_config.train.steps
    align_special_tokens(trainer.model, trainer.processing_class)
    trainer.optimizer = trainer.accelerator.prepare(trainer.create_optimizer())
    trainer.callback_handler.optimizer = trainer.optimizer
    trainer.callback_handler.lr_scheduler = trainer.create_scheduler(steps)
    if trainer.accelerator.scaler:  # it starts on first use, and the first step may have no rows
        trainer.accelerator.scaler.scale(torch.zeros((), device=trainer.backend.device))
    trainer.state.train_batch_size = trainer.args.per_device_train_batch_size
    trainer.state.compute_steps(trainer.args, steps)
    trainer.state.init_training_references(trainer, steps, math.ceil(steps / trainer.steps_per_epoch), None)


def declare_validation(trainer: Any, interval: int, best_score: float | None) -> None:
    """Set what transformers' EarlyStoppingCallback reads."""
    trainer.args.eval_strategy = IntervalStrategy.STEPS
    trainer.args.eval_steps = interval
    trainer.args.metric_for_best_model = "eval_score"
    trainer.args.greater_is_better = True
    trainer.state.best_metric = best_score
