"""`python -m benchmarks.memory`: resident memory over 500 steps of a tiny model."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TrainerCallback

import fastgrpo
from benchmarks import workloads


class Resident(TrainerCallback):
    def __init__(self) -> None:
        self.megabytes: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.megabytes.append(psutil.Process().memory_info().rss / 1e6)


def main() -> None:
    tokenizer, resident = AutoTokenizer.from_pretrained(workloads.MODEL), Resident()
    shape = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    with TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        fastgrpo.train(
            task={"name": "chain_sum", "rewards": [workloads.all_different]},
            model=folder,
            output=Path(folder, "run"),
            steps=500,
            settings={"rollout.prompts_per_step": 2, "rollout.max_tokens": 8, "eval.size": 8},
            callbacks=[resident],
        )
    for start in range(0, 500, 100):
        print(f"steps {start + 1}-{start + 100}: at most {max(resident.megabytes[start : start + 100]):.0f} MB")


if __name__ == "__main__":
    main()
