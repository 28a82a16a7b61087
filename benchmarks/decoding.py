"""Tokens a second when decoding distinct rows, beside llama.cpp's `llama-batched-bench`, if that is on the PATH."""

import json
import random
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from tabulate import tabulate

from benchmarks.ours import configure
from fastgrpo import backends
from fastgrpo.backends.sampler import Sampler, requests_for
from fastgrpo.core.records import Sampling

ROWS = (8, 32, 128)
PROMPT_TOKENS = NEW_TOKENS = 32
ROUNDS = 3
_PEER = "llama-batched-bench"


def our_rate(sampler: Sampler, rows: int) -> float:
    """Time the passes after the prompts', with the adapter and the drawing of tokens, which llama.cpp is spared."""
    sampling = Sampling(samples=1, max_tokens=1 + NEW_TOKENS, temperature=1.0, seed=0, stop_ids=frozenset())
    rng = random.Random(rows)
    with sampler.stream(sampling) as stream:
        for number in range(rows):
            stream.submit(requests_for(tuple(rng.sample(range(200), PROMPT_TOKENS)), number, sampling))
        stream.poll()
        started = time.perf_counter()
        while stream.unfinished:
            stream.poll()
        return rows * NEW_TOKENS / (time.perf_counter() - started)


def their_rate(file: Path, rows: int) -> float:
    threads = torch.get_num_threads()
    options = {"-m": file, "-t": threads, "-tb": threads, "-npp": PROMPT_TOKENS, "-ntg": NEW_TOKENS, "-npl": rows}
    options |= {"-c": rows * (PROMPT_TOKENS + NEW_TOKENS), "-fa": "on", "--output-format": "jsonl"}
    command = [_PEER, *(str(word) for option in options.items() for word in option)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return next(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))


def compare(model: str) -> None:
    config = configure("short", model, 1, 1)
    precisions = ("f16", "bf16") if shutil.which(_PEER) else ()
    backend = backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True)
    with TemporaryDirectory() as folder, closing(backend):
        files = {f"llama.cpp, {each}": _export(model, each, Path(folder)) for each in precisions}
        our_rate(backend, 1)  # it packs the weights
        table = []
        for rows in ROWS:
            # The sides take turns, so that a slow minute of the machine falls on all of them.
            rounds = [[our_rate(backend, rows), *(their_rate(f, rows) for f in files.values())] for _ in range(ROUNDS)]
            table.append([rows, *(round(median(rates)) for rates in zip(*rounds, strict=True))])
    print(tabulate(table, ["decoding: tokens a second at so many rows", "fastgrpo", *files]), end="\n\n", flush=True)


def _export(model: str, precision: str, folder: Path) -> Path:
    file = folder / f"{precision}.gguf"
    options = ["--model", model, "--format", "gguf", "--precision", precision, "--output", str(file)]
    subprocess.run([sys.executable, "-m", "fastgrpo", "export", *options], capture_output=True, check=True)
    return file
