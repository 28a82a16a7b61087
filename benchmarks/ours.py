"""fastgrpo's side."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.measure import Job, Step, count_passes
from fastgrpo import backends
from fastgrpo.config import Config, load_config
from fastgrpo.core import hardware
from fastgrpo.evaluation.harness import eval_sampling
from fastgrpo.problems.mix import open_mix
from fastgrpo.rollouts.worker import RolloutWorker
from fastgrpo.training.run import run_training


def configure(
    name: str, model: str, steps: int, prompts_per_step: int, changes: dict[str, Any] | None = None
) -> Config:
    workload = workloads.WORKLOADS["short" if name == "evaluation" else name]
    task: dict[str, Any] = {"name": "chain_sum", "params": workloads.PARAMS}
    if name == "gsm8k":
        task = {"preset": "gsm8k"}
    if workload.reward is not workloads.tagged_answer:
        task |= {"rewards": [workload.reward], "accuracy_weight": 0, "format_weight": 0}
    settings = {
        "model.name": model,
        "model.load_in_4bit": False,
        "lora.rank": workloads.RANK,
        "lora.alpha": workloads.RANK,
        "prompt.style": workload.style,
        "rollout.prompts_per_step": prompts_per_step,
        "rollout.num_generations": workloads.GENERATIONS,
        "rollout.max_tokens": workload.max_tokens,
        "train.steps": steps,
        "train.learning_rate": workloads.LEARNING_RATE,
        "train.optimizer": "adamw",
        "train.kl_every": 0,  # the peers do not measure it
        "eval.size": 0,
    }
    if not hardware.has_nvidia_gpu():
        settings["rollout.max_lag"] = workload.lag
    return load_config(task=task, settings=settings | (changes or {}))


def train(job: Job, config: Config) -> None:
    backends.load_tokenizer(config.model)  # imports Unsloth before transformers, where it is used
    from transformers import TrainerCallback

    steps = [Step()]

    class Recorder(TrainerCallback):
        def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
            count_passes(model, steps)
            model.get_output_embeddings().register_forward_pre_hook(self._count_head)

        def _count_head(self, head: Any, inputs: Any) -> None:
            steps[-1].updated_completion_tokens += len(inputs[0]) if steps[-1].update_passes else 0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self._started = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "seconds" in logs:
                step = steps[-1]
                step.rollout, step.scoring = logs["rollout_seconds"], logs["scoring_seconds"]
                step.update = time.perf_counter() - self._started - step.rollout - step.scoring
                step.generated, step.signal = logs["tokens"], logs["signal"]
                job.report(steps)  # now, while the scorer's processes are there to be counted
                steps.append(Step())

    run_training(config, Path(job.folder, "run"), [Recorder()])


def evaluate(job: Job, config: Config) -> None:
    tokenizer = backends.load_tokenizer(config.model)
    with open_mix(config) as mix, closing(backends.load_backend(config, tokenizer, trainable=True)) as backend:
        problems = mix.tasks["chain_sum"].held_out("eval", len(job.prompts))
        worker = RolloutWorker.for_tasks(config, mix.tasks, backend)
        step = Step()
        count_passes(backend.model, [step])
        started = time.perf_counter()
        groups = worker.rollout(worker.renderer.render_fitting(problems), eval_sampling(worker.renderer, "chain_sum"))
        step.rollout = time.perf_counter() - started
        texts = [group.trajectories[0].text.removeprefix("<answer>") for group in groups]
        step.generated = sum(len(ids) for ids in tokenizer.pretrained(texts, add_special_tokens=False).input_ids)
        job.report([step])


if __name__ == "__main__":
    job = Job.from_command_line()
    run = evaluate if job.workload == "evaluation" else train
    run(job, configure(job.workload, job.model, job.steps, job.prompts_per_step, job.settings))
