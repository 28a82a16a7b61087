"""The portable backend trains, and a `trl vllm-serve` server samples on other GPUs."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor
from trl.generation.vllm_client import VLLMClient

from fastgrpo.backends import vllm_engine
from fastgrpo.backends.hub import loadable
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config
from fastgrpo.errors import RunError, UserError
from fastgrpo.records import Completion, Sampling, Tokens

_REQUESTS = 64  # at once: as many connections as TRL's client keeps


class ServerBackend(PortableBackend):
    def __init__(self, config: Config, tokenizer: Tokenizer, adapter: Path | None, trainable: bool) -> None:
        self._url = str(config.model.vllm_server).rstrip("/")
        self._client = _connect(self._url, loadable(config.model.name))
        super().__init__(config, tokenizer, adapter, trainable)
        if self.has_adapter and not _can_merge(self.model.active_peft_config):
            raise UserError(f"The adapter in {adapter} is not a plain LoRA. Unset model.vllm_server to use it.")
        self._layout = [
            (name, str(weight.dtype).removeprefix("torch."), list(weight.shape))
            for name, weight in self._merged_weights()
        ]
        with self._explaining_failure():
            self._client.init_communicator(self.device)

    def sample(self, prompts: Sequence[Tokens], sampling: Sampling, *, trained: bool = True) -> list[list[Completion]]:
        def group(number: int) -> list[Completion]:
            # A request has one seed, so prompts that shared a request would share their random numbers.
            settings = vllm_engine.parameters(sampling, number)
            reply = self._client.generate([list(prompts[number])], n=settings["n"], generation_kwargs=settings)
            return [
                Completion(tuple(ids), tuple(step[0] for step in steps), not self.tokenizer.has_stopped(ids, sampling))
                for ids, steps in zip(reply["completion_ids"], reply["logprobs"], strict=True)
            ] * (sampling.samples // settings["n"])

        with self._explaining_failure():
            with self._weights(trained):
                torch.cuda.synchronize(self.device)  # the weights are read on the transfer's own streams
                self._client.update_named_params(self._layout, self._merged_weights())
            self._client.reset_prefix_cache()
            with ThreadPoolExecutor(_REQUESTS) as pool:
                return list(pool.map(group, range(len(prompts))))

    def close(self) -> None:
        self._client.close_communicator()
        super().close()

    @torch.no_grad()
    def _merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Merged into copies, one at a time: merging in place and unmerging would round the base weights."""
        for name, parameter in self._causal_lm.named_parameters():
            if ".lora_" in name:
                continue
            path, _, kind = name.replace(".base_layer", "").rpartition(".")
            layer, weight = self._causal_lm.get_submodule(path), parameter
            if kind == "weight" and not isinstance(layer, LoraLayer):
                weight = dequantize_module_weight(layer)
            elif kind == "weight":
                weight = dequantize_module_weight(layer.get_base_layer())
                if not layer.disable_adapters:
                    weight = weight.float() + layer.get_delta_weight(layer.active_adapters[0])
            yield f"{path}.{kind}", weight.detach().to(self.dtype)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TRL's client raises plain Exceptions
            raise RunError(
                f"The vLLM server at {self._url} failed: {error}\n"
                "Start it again with `trl vllm-serve`, or unset model.vllm_server."
            ) from error


def _connect(url: str, model: str) -> Any:
    start = f"Start it with `trl vllm-serve --model {model}`."
    try:
        # TRL's own check would wait for ever on an address that answers, but not as vLLM does.
        reply = requests.get(f"{url}/v1/models", timeout=30)
        served = reply.json()["data"][0]
        client = VLLMClient(base_url=url)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"model.vllm_server: no vLLM server answers at {url}. {start}") from error
    if Path(served["id"]).name != Path(model).name:
        raise UserError(f"model.vllm_server: the server at {url} runs {served['id']}. {start}")
    return client


def _can_merge(adapter: Any) -> bool:
    return adapter.peft_type == "LORA" and not (adapter.use_dora or adapter.lora_bias or adapter.modules_to_save)
