"""Our sampler, under the names by which a script's `rollout_func` reaches TRL's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fastgrpo.compat import generation
from fastgrpo.compat.token_ids import read_prompt
from fastgrpo.core import UserError, derive_seed, ranks
from fastgrpo.core.records import Completion, Sampling, Tokens
from fastgrpo.problems.pictures import read_picture

_KEYS = {*generation.GENERATION_KEYS, "temperature", "max_tokens", "stop_token_ids"}


class ScriptSampler:
    """Is `trainer.vllm_generation`, with or without vLLM. A script may change its attributes between calls."""

    __slots__ = ("_trainer", "generation_kwargs", "max_completion_length", "temperature", *generation.FILTERS)
    mode = "colocate"  # each rank samples by itself

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        rollout = trainer.run_config.rollout
        given = generation.settings(trainer.args)
        for name in generation.FILTERS:
            setattr(self, name, given[name])
        self.temperature = rollout.temperature
        self.max_completion_length = rollout.max_tokens
        self.generation_kwargs: dict[str, Any] = {"stop": list(rollout.stop)}

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"fastgrpo's trainer.vllm_generation has no {name}. Sample with its generate().")

    def sync_weights(self) -> None:
        """Do nothing: each call samples the weights as they are."""

    def generate(
        self, prompts: Sequence[Any], images: Any = None, num_generations: int = 1, profiler: Any = None
    ) -> tuple[list[Any], ...]:
        """Write one completion for each prompt, whatever `num_generations` is, as TRL's colocated vLLM does.

        Return the prompts' ids, the completions' ids, and for each token a list of its log-prob and one of its id.
        """
        ids, logprobs = self._complete(prompts, images, self._settings(self, self.max_completion_length))
        return [list(prompt) for prompt in prompts], ids, _each_in_a_list(logprobs), _each_in_a_list(ids)

    def single_turn(self, prompts: Sequence[Any], images: Any) -> tuple[list[list[int]], list[list[float]]]:
        """Return ids and log-probs. Without `use_vllm`, TRL takes the settings from `trainer.generation_config`."""
        if self._trainer.use_vllm or self._trainer.backend.engine:
            return self._complete(prompts, images, self._settings(self, self.max_completion_length))
        config = self._trainer.generation_config
        settings = self._settings(config, config.max_new_tokens or self.max_completion_length)
        if not config.do_sample:
            settings["temperature"] = 0.0
        return self._complete(prompts, images, settings)

    def _settings(self, source: Any, max_tokens: int) -> dict[str, Any]:
        unknown = self.generation_kwargs.keys() - _KEYS
        if unknown:
            raise UserError(f"vllm_generation.generation_kwargs has {min(unknown)}. It may hold: {sorted(_KEYS)}.")
        settings = {name: getattr(source, name) for name in (*generation.FILTERS, "temperature")}
        return settings | {"max_tokens": max_tokens} | self.generation_kwargs

    def _complete(
        self, prompts: Sequence[Any], images: Any, settings: Mapping[str, Any]
    ) -> tuple[list[list[int]], list[list[float]]]:
        backend = self._trainer.backend
        ids = []
        for number, prompt in enumerate(prompts):
            own = images[number] if images else None
            pictures = [read_picture(image, Path()) for image in own or ()]
            ids.append(read_prompt(prompt, pictures, f"prompts[{number}]", backend))
        completions: list[Completion] = [each for [each] in backend.sample(ids, self._sampling(ids, settings))]
        return [list(each.ids) for each in completions], [list(each.logprobs) for each in completions]

    def _sampling(self, prompts: Sequence[Tokens], settings: Mapping[str, Any]) -> Sampling:
        backend = self._trainer.backend
        rooms = [backend.context - len(prompt) for prompt in prompts]
        if min(rooms, default=1) < 1:
            raise UserError(f"A prompt of {max(map(len, prompts))} tokens fills the context of {backend.context}.")
        return Sampling(
            samples=1,
            max_tokens=settings["max_tokens"],
            temperature=settings["temperature"],
            seed=derive_seed(int(torch.randint(2**62, ())), ranks.index()),  # a checkpoint holds torch's generator
            stop_ids=backend.tokenizer.stop_ids.union(settings.get("stop_token_ids") or ()),
            stop_texts=(*generation.listed_stops(settings), *backend.tokenizer.stop_texts),
            budgets=tuple(min(room, settings["max_tokens"]) for room in rooms),
            version=self._trainer.learner.version,
            **generation.filters(settings),
        )


def _each_in_a_list(rows: Sequence[Sequence[Any]]) -> list[list[list[Any]]]:
    return [[[value] for value in row] for row in rows]
