"""A TRL script on count_shapes' pictures. With `--fastgrpo` only its import changes, and `--own` is our own loop."""

import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import peer, workloads
from benchmarks.measure import Job, Step, count_passes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPS = 8
PROMPTS, PEER_MICRO_BATCH = 1, 2  # where TRL was fastest for each row, on a CPU
MAX_TOKENS = 8
_SIDE = 512  # one tile: fastgrpo's default, and the least work for both


def by_place(completion_ids: list[list[int]]) -> list[float]:
    """Give every row an advantage, so that none can be skipped."""
    return [float(number) for number in range(len(completion_ids))]


def train_our_way(job: Job) -> None:
    """Take the same steps on the same problems, as `fastgrpo train` does."""
    from benchmarks import ours
    from fastgrpo.config import load_config

    settings = {
        "task.rewards": [by_place],
        "rollout.prompts_per_step": job.prompts_per_step,
        "rollout.num_generations": workloads.GENERATIONS,
        "rollout.max_tokens": MAX_TOKENS,
        "rollout.temperature": 1.0,
        "rollout.max_lag": 0,
        "train.steps": job.steps,
        "train.learning_rate": workloads.LEARNING_RATE,
        "train.kl_every": 0,
        "eval.size": 0,
    }
    ours.train(job, load_config("cpu-shapes", None, settings))


def load(job: Job) -> tuple[Any, Any]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = job.peer_dtype or peer.fastest_dtype()
    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=dtype, device_map=device)
    lora = LoraConfig(r=workloads.RANK, lora_alpha=workloads.RANK, target_modules=r".*text_model.*_proj")
    # AutoProcessor needs torchvision, which has no build for every torch.
    images = Idefics3ImageProcessorPil.from_pretrained(job.model, size={"longest_edge": _SIDE})
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    processor = Idefics3Processor(images, tokenizer, model.model.image_seq_len, tokenizer.chat_template)
    return get_peft_model(model, lora), processor


def train(job: Job) -> None:
    from PIL import Image
    from transformers import TrainerCallback

    steps = [Step()]
    model, processor = load(job)
    rows = job.prompts_per_step * workloads.GENERATIONS

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        steps[-1].generated, steps[-1].signal = sum(map(len, completion_ids)), 1.0
        return by_place(completion_ids)

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self._started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            now = time.perf_counter()  # from end to end, so that reading the pictures and logging count too
            steps[-1].update, self._started = now - self._started, now
            steps.append(Step())

    system = {"role": "system", "content": "Answer with a number."}
    columns: dict[str, list[Any]] = {
        "prompt": [[system, {"role": "user", "content": question}] for question in job.prompts],
        "image": [Image.open(Path(job.folder, f"{number}.png")) for number in range(len(job.prompts))],
    }
    trainer = peer.make_trainer(
        model,
        processor,
        columns,
        reward,
        Clock(),
        [],
        output_dir=str(Path(job.folder, "script")),
        max_steps=job.steps,
        per_device_train_batch_size=job.peer_micro_batch,
        gradient_accumulation_steps=rows // job.peer_micro_batch,
        num_generations=workloads.GENERATIONS,
        max_completion_length=MAX_TOKENS,
        learning_rate=workloads.LEARNING_RATE,
    )
    count_passes(model, steps)
    trainer.train()
    job.report(steps[:-1])


if __name__ == "__main__":
    (train_our_way if "--own" in sys.argv else train)(Job.from_command_line())
