"""Every field of TRL's `GRPOConfig` is honoured, has no effect on the result, or is refused by name."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from typing import Any

import torch

from fastgrpo.backends.predictions import Wanted
from fastgrpo.compat import generation
from fastgrpo.compat.settings import AVERAGES
from fastgrpo.core import UserError
from fastgrpo.core.records import Row
from fastgrpo.core.secrets import withheld


def _names(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


HONOURED = _names(
    # By transformers' and TRL's own code, which this trainer inherits.
    "output_dir learning_rate lr_scheduler_kwargs warmup_steps optim_args optim_target_modules weight_decay",
    "adam_beta1 adam_beta2 adam_epsilon bf16 fp16 tf32 use_cpu seed full_determinism disable_dropout",
    "model_init_kwargs trust_remote_code log_level disable_tqdm report_to run_name project",
    "trackio_space_id trackio_bucket_id trackio_static_space_id",
    "logging_strategy logging_steps logging_first_step eval_strategy eval_steps eval_delay save_strategy save_steps",
    "log_completions num_completions_to_print log_unique_prompts metric_for_best_model greater_is_better",
    "hub_token hub_private_repo hub_model_id hub_revision",
    # By ours.
    "per_device_train_batch_size generation_batch_size steps_per_generation num_train_epochs max_steps max_grad_norm",
    "repetition_penalty multi_objective_aggregation",
    "num_generations max_completion_length temperature top_p top_k min_p chat_template_kwargs shuffle_dataset",
    "beta use_bias_correction_kl num_iterations epsilon epsilon_high reward_weights mask_truncated_completions",
    "max_tool_calling_iterations per_device_eval_batch_size num_generations_eval eval_on_start",
    "save_total_limit load_best_model_at_end resume_from_checkpoint restore_callback_states_from_checkpoint",
    "vllm_importance_sampling_correction vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min",
    "vllm_importance_sampling_cap push_to_hub delta off_policy_mask_threshold router_aux_loss_coef",
    "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg ref_model_mixup_alpha",
    "entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target",
)

NO_EFFECT = _names(
    # Speed and memory, which the backend decides.
    "gradient_checkpointing gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode",
    "use_liger_kernel liger_kernel_config use_cache torch_empty_cache_steps pad_to_multiple_of cache_implementation",
    "use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged",
    "use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length",
    "vllm_tensor_parallel_size vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout",
    "vllm_group_port unsloth_num_chunks unsloth_logit_chunk_multiplier unsloth_grpo_mini_batch",
    "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor",
    "dataloader_multiprocessing_context dataloader_in_order eval_accumulation_steps skip_memory_metrics",
    # For several processes, whose gradients we sum ourselves.
    "average_tokens_across_devices log_on_each_node log_level_replica save_on_each_node local_rank accelerator_config",
    "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout",
    "ds3_gather_for_generation eval_use_gather_object",
    # What TRL's GRPO does not read either.
    "label_smoothing_factor label_names data_seed dataloader_drop_last train_sampling_strategy length_column_name",
    "prediction_loss_only eval_do_concat_batches include_for_metrics batch_eval_metrics do_train do_eval do_predict",
    "logging_nan_inf_filter log_multimodal hub_always_push max_seq_length",
    # A signal always saves the run.
    "enable_jit_checkpoint",
)

# Each of these is honoured where its test holds, and refused elsewhere.
LIMITED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "loss_type": (lambda args: args.loss_type in AVERAGES, f"Choose from: {', '.join(AVERAGES)}."),
    "scale_rewards": (lambda args: args.scale_rewards in ("group", "batch", "none"), "Choose group, batch or none."),
    "importance_sampling_level": (
        lambda args: args.importance_sampling_level in ("token", "sequence"),
        "Choose token or sequence.",
    ),
    "vllm_importance_sampling_mode": (
        lambda args: args.vllm_importance_sampling_mode in _corrections(args),
        "Choose token_truncate or token_mask, or, except with the vespo loss, sequence_truncate or sequence_mask.",
    ),
    "sapo_temperature_pos": (lambda args: args.sapo_temperature_pos > 0, "Choose a number above 0."),
    "sapo_temperature_neg": (lambda args: args.sapo_temperature_neg > 0, "Choose a number above 0."),
    "top_entropy_quantile": (lambda args: args.top_entropy_quantile >= 0, "Choose a share from 0 to 1."),
    "sync_ref_model": (lambda args: args.beta or not args.sync_ref_model, "With beta=0 there is no reference."),
    "ref_model_sync_steps": (lambda args: args.ref_model_sync_steps > 0, "Choose a number of steps from 1 up."),
    "gradient_accumulation_steps": (
        lambda args: args.steps_per_generation % args.gradient_accumulation_steps == 0,
        "steps_per_generation should be a multiple of it.",
    ),
    **generation.LIMITED,
    "optim": (
        lambda args: not any(mark in args.optim for mark in ("lomo", "layerwise", "schedule_free")),
        "Choose an optimiser that takes one step on the whole gradient.",
    ),
    "lr_scheduler_type": (
        lambda args: args.lr_scheduler_type not in ("reduce_lr_on_plateau", "greedy"),
        "Choose a schedule that does not follow a metric.",
    ),
    "hub_strategy": (lambda args: args.hub_strategy in ("end", "every_save"), "Choose end or every_save."),
    "debug": (lambda args: not args.debug, "Leave it unset."),
    "fsdp": (lambda args: not args.fsdp, "Leave it unset."),
    "fsdp_config": (lambda args: not args.fsdp, "Leave it unset."),
}

# The parts of TRL's own loop. A subclass that replaces one would be ignored.
_NEVER_CALLED = _names(
    "compute_loss _compute_loss training_step prediction_step evaluation_loop _prepare_inputs _inner_training_loop",
    "_generate _generate_single_turn _generate_and_score_completions _get_per_token_logps_and_entropies",
    "_tokenize_prompts _tool_call_loop get_train_dataloader get_eval_dataloader _get_train_sampler",
    "_get_eval_sampler _maybe_log_save_evaluate _save_checkpoint _load_best_model",
    "get_high_entropy_mask get_off_policy_mask get_gamma_weights",
)


def check(args: Any) -> None:
    """Refuse the settings under which TRL would give another result than we would."""
    refusals = []
    for name, default in _libraries_fields(args).items():
        value = getattr(args, name, default)
        if name in LIMITED:
            is_supported, advice = LIMITED[name]
            if not is_supported(args):
                refusals.append(f"{name}={value!r:.80} is not supported. {advice}")
        elif name not in HONOURED | NO_EFFECT and value != default:  # also any field that a later release adds
            refusals.append(f"{name}={value!r:.80} is not supported. Leave it at {default!r}.")
    if refusals:
        raise UserError("fastgrpo's GRPOTrainer cannot follow this GRPOConfig:\n  " + "\n  ".join(refusals))


def check_subclasses(classes: Sequence[type]) -> None:
    replaced = sorted(name for name in _NEVER_CALLED if any(name in vars(kind) for kind in classes))
    if replaced:
        raise UserError(f"{classes[0].__name__} overrides {', '.join(replaced)}, which fastgrpo's loop never calls.")


def check_model(trainer: Any) -> None:
    """Refuse what shows only once TRL has loaded the model."""
    if hasattr(trainer.model, "peft_config") and trainer.args.sync_ref_model:
        raise UserError("sync_ref_model needs a model that is trained whole, as in TRL. Unset it, or drop the adapter.")
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        raise UserError("peft_config: an adapter that learns a prompt is not supported. Take a LoRA.")


def check_routers(trainer: Any) -> None:
    """Try the router loss on one token, since only a pass shows whether the model reports its routing."""
    if trainer.algorithm.router_coef:
        with torch.no_grad():
            list(trainer.backend.predict([Row((0, 0), (False, True))], Wanted(1.0, routing=True)))


def chosen(args: Any) -> dict[str, Any]:
    """Return the settings that shape a run and are not at their defaults, for its record. No secret is among them."""
    given = args.to_dict()
    defaults = _libraries_fields(args)
    kept = (HONOURED | LIMITED.keys()) - {"hub_token", "output_dir", "resume_from_checkpoint", "model_init_kwargs"}
    values = {name: given[name] for name in defaults if name in kept and name in given}
    changed = {name: value for name, value in values.items() if value != defaults[name]}
    if "vllm_sampling_params" in changed:
        changed["vllm_sampling_params"] = repr(changed["vllm_sampling_params"])
    return withheld(changed)


def _corrections(args: Any) -> tuple[str, ...]:
    """Return the modes of the correction for vLLM that TRL takes with this loss."""
    needs_tokens = args.loss_type == "vespo" and args.use_vllm and args.vllm_importance_sampling_correction
    return ("token_truncate", "token_mask", *(() if needs_tokens else ("sequence_truncate", "sequence_mask")))


def _libraries_fields(args: Any) -> dict[str, Any]:
    """Return each field with its default, less those that a script's own subclass adds."""
    own = next(kind for kind in type(args).__mro__ if kind.__module__.startswith(("trl.", "Unsloth")))
    return {each.name: None if each.default is MISSING else each.default for each in fields(own)}
