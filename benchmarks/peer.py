"""The peers' side: stock TRL, or with `--unsloth` a plain Unsloth + vLLM script.

With `--fastgrpo`, the same script takes its two classes from fastgrpo.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.measure import Job, Step, count_passes
from fastgrpo.core import hardware

_STOP = "</answer>"
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def fastest_dtype() -> str:
    import torch

    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if hardware.has_bfloat16_units() else "float32"


def load_stock(name: str, rank: int, alpha: float, targets: list[str], dtype: str | None = None) -> tuple[Any, Any]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or fastest_dtype(), device_map=device)
    lora = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")
    return get_peft_model(model, lora), AutoTokenizer.from_pretrained(name)


def load_unsloth(name: str, rank: int, alpha: float, targets: list[str], rows: int) -> tuple[Any, Any]:
    """With a slot for each of a call's `rows`. The model is small, so standby and checkpointing only cost time."""
    import torch
    from unsloth import FastLanguageModel

    from fastgrpo.backends import switches

    os.environ.update(switches.flashinfer(torch.cuda.get_device_capability(), takes_images=False))  # as we run it
    model, tokenizer = FastLanguageModel.from_pretrained(
        name, max_seq_length=1024, load_in_4bit=False, fast_inference=True, max_lora_rank=rank, max_num_seqs=rows
    )
    lora = {"r": rank, "lora_alpha": alpha, "target_modules": targets}
    return FastLanguageModel.get_peft_model(model, **lora, use_gradient_checkpointing=False), tokenizer


def make_trainer(
    model: Any,
    tokenizer: Any,
    columns: dict[str, list[Any]],
    reward: Callable[..., Any],
    callback: Any,
    stops: list[str],
    tools: list[Callable[..., Any]] | None = None,
    **settings: Any,
) -> Any:
    """TRL's trainer at its quickest. `settings` are `GRPOConfig`'s."""
    import torch
    from datasets import Dataset
    from transformers import StopStringCriteria

    if "--fastgrpo" in sys.argv:
        from fastgrpo import GRPOConfig, GRPOTrainer
    else:
        from trl import GRPOConfig, GRPOTrainer  # type: ignore[no-redef]

    uses_vllm = hasattr(model, "vllm_engine")
    if stops and not uses_vllm:
        model.generate = partial(model.generate, stopping_criteria=[StopStringCriteria(tokenizer, stops)])
    dtype = model.get_input_embeddings().weight.dtype
    arguments = GRPOConfig(
        **settings,
        optim="adamw_torch_fused",
        # With these, neither peer runs a reference or old-policy pass, or recomputes activations.
        beta=0.0,
        mask_truncated_completions=False,
        vllm_importance_sampling_correction=False,
        gradient_checkpointing=False,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=not torch.cuda.is_available(),
        generation_kwargs={"stop": stops, "include_stop_str_in_output": True} if uses_vllm else None,
        shuffle_dataset=False,
        save_strategy="no",
        report_to=[],
    )
    data = Dataset.from_dict(columns)
    return GRPOTrainer(model, [reward], arguments, data, processing_class=tokenizer, callbacks=[callback], tools=tools)


def train(job: Job, model: Any, tokenizer: Any) -> None:
    import torch
    from transformers import TrainerCallback

    workload, steps = workloads.WORKLOADS[job.workload], [Step()]
    rows = job.prompts_per_step * workloads.GENERATIONS

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        rewards, size = workload.reward(**columns), workloads.GENERATIONS
        steps[-1].generated = sum(map(len, completion_ids))
        groups = [rewards[at : at + size] for at in range(0, len(rewards), size)]
        steps[-1].signal = sum(len(set(group)) > 1 for group in groups) / job.prompts_per_step
        return rewards

    def timed(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **options)
            setattr(steps[-1], phase, time.perf_counter() - started)
            return result

        return call

    class Recorder(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self._started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            steps[-1].update = time.perf_counter() - self._started - steps[-1].rollout - steps[-1].scoring
            steps.append(Step())

    trainer = make_trainer(
        model,
        tokenizer,
        {"prompt": job.prompts, "answer": job.answers},
        reward,
        Recorder(),
        [_STOP],
        output_dir=job.folder,
        max_steps=job.steps,
        per_device_train_batch_size=job.peer_micro_batch,
        gradient_accumulation_steps=rows // job.peer_micro_batch,
        steps_per_generation=job.steps_ahead * rows // job.peer_micro_batch,
        num_generations=workloads.GENERATIONS,
        max_completion_length=workload.max_tokens,
        learning_rate=workloads.LEARNING_RATE,
        loss_type="dapo",
    )
    trainer._generate = timed("rollout", trainer._generate)
    trainer._calculate_rewards = timed("scoring", trainer._calculate_rewards)
    count_passes(model, steps)
    trainer.train()
    job.report(steps[:-1])


def evaluate(job: Job, model: Any, tokenizer: Any) -> None:
    """Batched `generate`, with the adapter merged in and a stop at the closing tag."""
    from transformers import StopStringCriteria

    model, step = model.merge_and_unload().eval(), Step()
    stop = StopStringCriteria(tokenizer, _STOP)
    count_passes(model, [step])
    started = time.perf_counter()
    for start in range(0, len(job.prompts), job.peer_micro_batch):
        prompts = job.prompts[start : start + job.peer_micro_batch]
        inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(model.device)
        limit = workloads.WORKLOADS["short"].max_tokens
        output = model.generate(**inputs, max_new_tokens=limit, do_sample=False, stopping_criteria=[stop])
        step.generated += int((output[:, inputs.input_ids.shape[1] :] != tokenizer.pad_token_id).sum())
    step.rollout = time.perf_counter() - started
    job.report([step])


if __name__ == "__main__":
    job = Job.from_command_line()
    load = partial(load_stock, dtype=job.peer_dtype)
    if "--unsloth" in sys.argv:
        os.chdir(job.folder)  # its trainer writes an adapter's folder wherever it runs
        load = partial(load_unsloth, rows=job.steps_ahead * job.prompts_per_step * workloads.GENERATIONS)
    (evaluate if job.workload == "evaluation" else train)(
        job, *load(job.model, workloads.RANK, workloads.RANK, _PROJECTIONS)
    )
