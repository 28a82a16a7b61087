"""The environment variables that fastgrpo sets for Unsloth and vLLM.

A value that the user has set stays, unless the run would then fail or be wrong.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

MERGE = "UNSLOTH_VLLM_MERGED_ROLLOUT"
_DEFAULTS = {
    # Unsloth's download for its statistics can hold a start for two minutes, and then raise.
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # Unsloth's own GRPO step does not compile its blocks either. Ours would, again for each kind of batch.
    "UNSLOTH_BLOCK_COMPILE": "0",
}


def apply() -> None:
    """Set our defaults for the whole process."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if os.environ.get(MERGE, "").strip().lower() in ("attention", "attn"):
        log.warning("Ignoring %s=%s: vLLM could then never keep the adapter apart.", MERGE, os.environ.pop(MERGE))


def allows_merging() -> bool:
    """Return whether the user has left Unsloth free to merge the adapter for rollouts."""
    return os.environ.get(MERGE, "").strip().lower() in ("", "auto", "1")


def flashinfer(capability: tuple[int, int], takes_images: bool) -> dict[str, str]:
    """Return the variable that turns FlashInfer off. vLLM would compile its sampler, which seeded requests skip."""
    name = "UNSLOTH_VLLM_NO_FLASHINFER"
    # On newer cards the switch also pins FlashAttention, which vLLM refuses for models such as Gemma 3 4B.
    is_refused = takes_images and capability >= (8, 0)
    return {} if is_refused or name in os.environ else {name: "1"}


@contextmanager
def environment(*restored: str, **values: str) -> Iterator[None]:
    """Set `values` for as long as the context lasts. Afterwards, put them and the `restored` variables back."""
    before = {name: os.environ.get(name) for name in (*restored, *values)}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
