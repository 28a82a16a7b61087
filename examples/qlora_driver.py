"""Teach a GGUF model to answer a sum with the bare number.

python examples/qlora_driver.py base.gguf adapter.gguf
"""

import random
import re
import sys

from fastgrpo.qlora import client

base, adapter, *more_flags = sys.argv[1:]
numbers = random.Random(0)


def prompt(step: int) -> str:
    return f"What is {numbers.randint(1, 9)} + {numbers.randint(1, 9)}?"


def reward(prompt: str, completion: str) -> float:
    """Half for ending on the right number, and half for being brief."""
    total = sum(map(int, re.findall(r"[0-9]+", prompt)))
    is_right = re.findall(r"[0-9]+", completion)[-1:] == [str(total)]
    return (is_right + 1 / max(1, len(completion.split()))) / 2


command = ["fastgrpo-qlora", "--grpo-mode", "--model", base, "--lora-out", adapter]
command += ["--n-steps", "30", "--n-gen", "8", "--grpo-max-tokens", "12", "-lr", "0.0005", *more_flags]
result = client.train(command, prompt, reward, on_step=lambda step, mean: print(f"step {step}: {mean:.2f}"))
if result.error:
    print(result.error, file=sys.stderr)
sys.exit(result.returncode)
