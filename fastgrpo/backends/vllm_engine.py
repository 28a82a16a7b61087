"""Sampling from the vLLM engine that Unsloth started."""

from collections.abc import Callable, Sequence
from typing import Any

from fastgrpo.records import Completion, Sampling, Tokens
from fastgrpo.seeds import derive_seed


class Engine:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._can_sleep = llm.llm_engine.vllm_config.model_config.enable_sleep_mode

    def sample(
        self, generate: Callable[..., Any], prompts: Sequence[Tokens], sampling: Sampling, adapter: Any
    ) -> list[list[Completion]]:
        """One call for all prompts and one request for each, so that its samples share its cache."""
        if self._can_sleep and self._llm.llm_engine.is_sleeping():
            self._llm.wake_up()
        results = generate(
            [{"prompt_token_ids": list(prompt)} for prompt in prompts],
            sampling_params=[_parameters(sampling, number) for number in range(len(prompts))],
            lora_request=adapter,
            use_tqdm=False,
        )
        copies = sampling.samples if sampling.temperature == 0 else 1
        return [[_completion(output) for output in result.outputs] * copies for result in results]

    def stand_by(self) -> None:
        """Lend the cache's memory to the update. Under Unsloth, the shared weights stay where they are."""
        if self._can_sleep and not self._llm.llm_engine.is_sleeping():
            self._llm.sleep(level=1)

    def close(self) -> None:
        from unsloth_zoo.vllm_utils import delete_vllm

        delete_vllm(self._llm)
        del self._llm


def _parameters(sampling: Sampling, prompt_number: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        n=1 if sampling.temperature == 0 else sampling.samples,  # vLLM refuses several greedy samples
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=0,
        min_p=0.0,
        repetition_penalty=1.0,
        seed=derive_seed(sampling.seed, prompt_number),
        ignore_eos=True,  # stop_ids is the whole list
        stop_token_ids=sorted(sampling.stop_ids),
        stop=sampling.stop_text,
        skip_special_tokens=False,
        logprobs=0,  # of the drawn token alone
    )


def _completion(output: Any) -> Completion:
    logprobs = tuple(
        step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)
    )
    return Completion(tuple(output.token_ids), logprobs, truncated=output.finish_reason == "length")
