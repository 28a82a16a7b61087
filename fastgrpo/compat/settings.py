"""A script's arguments as the config that the loop, the backend and the alerts read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastgrpo.compat import controls, generation
from fastgrpo.config import Config, objects, validate
from fastgrpo.config.algorithms import Algorithm, Average, BySign, Clip, Correction
from fastgrpo.config.references import anchored
from fastgrpo.core import UserError
from fastgrpo.core.records import Problem, shared_system

_UNLIMITED = 2**30
AVERAGES: dict[str, Average] = {
    "grpo": "sequence",
    "dapo": "token",
    "bnpo": "token",
    "dr_grpo": "constant",
    "cispo": "token",
    "luspo": "constant",
    "sapo": "sequence",
    "vespo": "token",
}
"""The values of `loss_type` that we support, and how each averages its tokens."""
_CLIPS: dict[str, Clip] = {"cispo": "weight", "sapo": "sigmoid", "vespo": "gamma"}


def algorithm(trainer: Any) -> Algorithm:
    """Return the loss that the arguments ask for. What TRL reads from the trainer's attributes, we do too."""
    args = trainer.args
    level, _, action = args.vllm_importance_sampling_mode.partition("_")
    low = args.vllm_importance_sampling_clip_min or 0.0
    return Algorithm(
        ratio=args.importance_sampling_level,
        clip=_CLIPS.get(args.loss_type, "objective"),
        beta=trainer.beta,
        epsilon=trainer.epsilon_low,
        epsilon_high=trainer.epsilon_high,
        sampler_correction=trainer.run_config.model.vllm and args.vllm_importance_sampling_correction,
        correction=Correction(level, action, low, args.vllm_importance_sampling_clip_max),
        weights_kl_by_ratio=args.use_bias_correction_kl,
        max_ratio=args.delta,
        sigmoid_temperature=BySign(args.sapo_temperature_pos, args.sapo_temperature_neg),
        gamma_power=BySign(args.vespo_k_pos, args.vespo_k_neg),
        gamma_rate=BySign(args.vespo_lambda_pos, args.vespo_lambda_neg),
        max_drift=trainer.off_policy_mask_threshold,
        drifts_from_sampler=trainer.run_config.model.vllm or trainer.rollout_func is not None,
        entropy_coef=controls.entropy_coef(trainer),
        top_entropy_share=trainer.top_entropy_quantile,
        router_coef=trainer.router_aux_loss_coef if trainer.aux_loss_enabled and trainer.backend.routers.exist else 0.0,
    )


def run_config(args: Any, model: Any, steps: int, examples: Sequence[Problem], episodes: Mapping[str, Any]) -> Config:
    """Return the config of the script's run. `episodes` holds the tools and the environment's factory."""
    if any(episodes.values()) and not examples[0].messages:
        raise UserError("Tools need prompts that are lists of messages.")
    engine = getattr(model, "vllm_engine", None)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED
    context = engine.llm_engine.vllm_config.model_config.max_model_len if engine else context
    max_tokens = args.max_completion_length or context // 2
    lora = getattr(model, "active_peft_config", None)
    calls = args.max_tool_calling_iterations
    content = {
        "model": {
            "name": model.config.name_or_path or "unnamed",
            "load_in_4bit": bool(getattr(model, "is_loaded_in_4bit", False)),
            "max_seq_length": max(context, max_tokens + 1),
            "trust_remote_code": args.trust_remote_code,
            "vllm": engine is not None,
        },
        "lora": {"rank": getattr(lora, "r", 1), "alpha": getattr(lora, "lora_alpha", 1)},
        "task": {
            "name": "script",
            "data": objects.SCRIPT_DATA,
            "reader_version": 1,  # as in TRL, no other column joins the prompt, and no reward is added
            **episodes,
            # As in TRL: on the main thread, and without limits.
            "tool_workers": 0,
            "tool_seconds": _UNLIMITED,
            "max_tool_output": _UNLIMITED,
            "retry_malformed": False,
        },
        "prompt": {
            "style": "none",
            "system": _system_text(examples),
            "chat_template": bool(examples[0].messages),
            "template_args": args.chat_template_kwargs or {},
        },
        "rollout": {
            "prompts_per_step": args.generation_batch_size // args.num_generations,
            "num_generations": args.num_generations,
            "max_tokens": max_tokens,
            "episode_tokens": max_tokens,
            "max_turns": _UNLIMITED if calls is None else calls + 1,
            "temperature": args.temperature,
            "stop": generation.stop_texts(args, model),
        },
        "train": {
            "steps": steps,
            "learning_rate": args.learning_rate or 1e-30,  # only shown; the optimiser reads `args`
            "optimizer": "adamw_8bit" if "8bit" in args.optim else "adamw",
            "beta": args.beta,
            "mask_truncated": args.mask_truncated_completions,
            "seed": args.seed,
            "keep_checkpoints": args.save_total_limit or _UNLIMITED,
            "kl_every": 0,
            "save_every": 0,  # transformers' callback asks for checkpoints
            "save_minutes": 0,
        },
        "warm_start": {"learning_rate": 1e-4},
        "eval": {"size": 0},
    }
    return validate(Config, anchored(content, Path()))


def _system_text(examples: Sequence[Problem]) -> str | None:
    """Return the rows' shared system message, for `fastgrpo chat`, `generate` and `export`, which have no rows."""
    for message in shared_system(examples):
        content = message["content"]
        return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    return None
