"""Prints the model of throughput in docs/scale.md. It is arithmetic on the assumptions below, and measures nothing."""

import math

from tabulate import tabulate

# Qwen2.5-7B in bfloat16 with a rank-64 adapter, on H100s.
WEIGHTS = 7.6e9
CACHE_BYTES_PER_TOKEN = 57_344
ADAPTER_BYTES = 4 * 161e6
BYTES_PER_SECOND = 0.6 * 3.35e12
FLOPS = 0.35 * 989e12
DISK_BYTES_PER_SECOND = 1e9
SCORING_SECONDS = 1e-3  # for each row

PROMPT, MEAN, LONGEST = 200, 400, 1024  # tokens
GROUP = 8
SIGNAL = 0.6  # the share of groups that the update has to compute
SLOTS = 256  # rows that a replica decodes at once


def sampling_seconds(rows: float, batches_in_flight: int) -> tuple[float, str]:
    """Return a replica's time for its rows of one step, and what bounds it."""
    passes = max(LONGEST / batches_in_flight, rows * MEAN / SLOTS)
    tokens = rows * MEAN
    reading = (passes * 2 * WEIGHTS + tokens * (PROMPT + MEAN / 2) * CACHE_BYTES_PER_TOKEN) / BYTES_PER_SECOND
    computing = 2 * WEIGHTS * (tokens + rows / GROUP * PROMPT) / FLOPS
    return reading + computing, "sampling" if rows * MEAN / SLOTS >= passes else "the longest row"


def learning_seconds(rows: float) -> float:
    """A forward pass, and a backward pass for the activations alone, each take 2 FLOPs a weight and token."""
    return 4 * WEIGHTS * SIGNAL * rows * (MEAN + PROMPT / GROUP) / FLOPS


def step(cards: int, prompts: int) -> tuple[float, str]:
    rows = prompts * GROUP
    serial = rows * SCORING_SECONDS
    if cards == 1:
        seconds, _ = sampling_seconds(rows, 1)
        return seconds + learning_seconds(rows) + serial, "taking turns"
    ranks = round(cards / 3)
    serial += ADAPTER_BYTES / DISK_BYTES_PER_SECOND
    learning = learning_seconds(GROUP * math.ceil(prompts / ranks))
    own_rows = GROUP * math.ceil(prompts / (cards - ranks))
    # A batch is sampled and then learnt from, and at a lag of 1 only two are under way.
    alone, _ = sampling_seconds(own_rows, 1)
    bounds = [sampling_seconds(own_rows, 2), ((alone + learning + serial) / 2, "the longest row")]
    bounds.append((learning + serial, "learning" if learning > serial else "rank 0"))
    return max(bounds)


def main() -> None:
    lines = []
    for cards in (1, 2, 4, 8, 16, 32, 64):
        ranks = round(cards / 3)
        line = [str(cards), f"{ranks} + {cards - ranks}" if ranks else ""]
        for prompts in (32, 32 * cards):
            seconds, limit = step(cards, prompts)
            line += [f"{prompts * GROUP * MEAN / seconds / 1000:.0f}", limit]
        lines.append(line)
    print(tabulate(lines, ["Cards", "Ranks + replicas", "32 prompts", "Limit", "32 a card", "Limit"], "github"))


if __name__ == "__main__":
    main()
