"""`python -m benchmarks.scoring`: reading and judging completions, once the scorer's workers have started."""

import time
from collections.abc import Sequence

from fastgrpo.gym import Gym, Item, Source
from fastgrpo.rewards.extraction import lenient_answer
from fastgrpo.rewards.reading import read_answer, read_format

COMPLETIONS = 10_000
TAGS = ["<answer>", "</answer>", "<think>", "<answer></answer>", "<think></think><answer>"]


def seconds_to_score(gym: Gym, rows: Sequence[tuple[Item, str]]) -> float:
    started = time.perf_counter()
    gym.judge([(item, read_answer(text, "think")) for item, text in rows])
    for item, text in rows:
        read_format(text, "think")
        lenient_answer(text, item.answer)
    return time.perf_counter() - started


def main() -> None:
    with Gym() as gym:
        items = [item for item in gym.generate(Source("chain_sum", {}, 0), range(COMPLETIONS)) if item]
        answers = [item.answer if number % 2 else number for number, item in enumerate(items)]
        texts = [f"<think>I add the terms in turn.</think><answer>{answer}</answer>" for answer in answers]
        ordinary = seconds_to_score(gym, [*zip(items, texts, strict=True)])
        flooded = max(seconds_to_score(gym, [(items[0], tag * (10**6 // len(tag)))]) for tag in TAGS)
    print(f"{len(items):,} chain_sum completions, half of them right: {ordinary:.2f} s")
    print(f"1 MB of repeated tags, the slowest of {len(TAGS)} kinds: {flooded:.2f} s")


if __name__ == "__main__":
    main()
