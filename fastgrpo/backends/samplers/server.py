"""Sampling from a `trl vllm-serve` server on other GPUs, while the portable backend trains."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor

from fastgrpo.backends import vllm_engine
from fastgrpo.backends.base import Backend
from fastgrpo.backends.hub import loadable
from fastgrpo.backends.sampler import Sampler, Stream, WholeRows
from fastgrpo.config import Config
from fastgrpo.core import RunError, UserError
from fastgrpo.core.records import Request, Sampling, Tokens

_REQUESTS = 64  # at once: as many connections as TRL's client keeps
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank


class Server:
    """A connection to `model.vllm_server`. It needs no model, so a wrong address is refused before one loads."""

    def __init__(self, config: Config, adapter: Path | None, trainable: bool) -> None:
        from trl.generation.vllm_client import VLLMClient

        self.url = str(config.model.vllm_server).rstrip("/")
        self.start_command = _start_command(config, adapter, trainable)
        remedy = f"Start it with `{self.start_command}`."
        try:
            # TRL's own check would wait for ever on an address that answers, but not as vLLM does.
            served = requests.get(f"{self.url}/v1/models", timeout=30).json()["data"][0]
            self.context: int = served["max_model_len"]
            self.client = VLLMClient(base_url=self.url)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(f"model.vllm_server: no vLLM server answers at {self.url}. {remedy}") from error
        if Path(served["id"]).name != Path(loadable(config.model.name)).name:
            raise UserError(f"model.vllm_server: the server at {self.url} runs {served['id']}. {remedy}")


class ServerSampler(Sampler):
    def __init__(self, backend: Backend, server: Server) -> None:
        self._backend = backend
        self._server = server
        self._client = server.client
        self.context = min(backend.context, server.context)
        with self._explaining_failure():
            self._client.init_communicator(backend.device)
            if backend.has_adapter:
                self._send_weights()  # the base's, which never change
                self._check_takes_adapter()

    @contextmanager
    def stream(self, sampling: Sampling) -> Iterator[Stream]:
        with ExitStack() as stack:
            with self._explaining_failure():
                name = stack.enter_context(self._served(sampling.trained))
            yield WholeRows(sys.maxsize, partial(self._finish, name, sampling))  # the server has slots of its own

    def close(self) -> None:
        self._client.close_communicator()

    def _finish(self, model: str, sampling: Sampling, requests: Sequence[Request]) -> None:
        groups = [list(group) for _, group in groupby(requests, _call_of)]
        with self._explaining_failure(), ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(partial(self._request, model, sampling), groups))

    def _request(self, model: str, sampling: Sampling, group: Sequence[Request]) -> None:
        """Sample one prompt. A request has one seed, so prompts that shared one would share their random numbers."""
        count = len(group) if sampling.temperature else 1  # vLLM refuses several greedy samples
        settings = vllm_engine.sampling_params(group[0], sampling, self._backend.head.barred)
        settings |= {"model": model, "n": count}
        reply = self._client.generate([list(group[0].ids)], n=count, generation_kwargs=settings)
        for request, ids, steps in zip(group, cycle(reply["completion_ids"]), cycle(reply["logprobs"])):
            request.add(ids, [step[0] for step in steps], sampling.version)
            request.end(has_stopped=self._backend.tokenizer.has_stopped(request.tokens, sampling))

    def _check_takes_adapter(self) -> None:
        """Offer the adapter once, so that a refusal comes before any work. No caller can close us after one."""
        try:
            with self._served(trained=True):
                pass
        except RunError:
            self.close()
            self._backend.unload()
            raise

    @contextmanager
    def _served(self, trained: bool) -> Iterator[str]:
        """Give the server the policy, and yield the name to sample it by.

        An adapter goes as an adapter: merged into 16-bit weights, most of a small one would be rounded away.
        """
        if not self._backend.has_adapter:
            with self._backend.policy(trained):
                self._send_weights()
        if not (self._backend.has_adapter and trained):
            yield self._client.model
            return
        url = self._server.url
        # Under a new name, nothing that was cached with older weights is reused.
        with TemporaryDirectory(prefix="fastgrpo-") as folder:
            name = Path(folder).name
            self._backend.model.save_pretrained(folder, save_embedding_layers=False)
            reply = requests.post(f"{url}/v1/load_lora_adapter", json={"lora_name": name, "lora_path": folder})
            if not reply.ok:
                raise RunError(
                    f"model.vllm_server: the server at {url} did not take the adapter: {reply.text[:300]}\n"
                    f"Start it with `{self._server.start_command}`. "
                    "On another machine, set TMPDIR here to a folder that it can read."
                )
            try:
                yield name
            finally:
                with suppress(OSError):
                    requests.post(f"{url}/v1/unload_lora_adapter", json={"lora_name": name}, timeout=30)

    def _send_weights(self) -> None:
        layout = [(name, str(w.dtype).removeprefix("torch."), list(w.shape)) for name, w in self._whole_weights()]
        torch.cuda.synchronize(self._backend.device)  # the weights are read on the transfer's own streams
        self._client.update_named_params(layout, self._whole_weights())
        self._client.reset_prefix_cache()

    @torch.no_grad()
    def _whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights without an adapter, dequantised one at a time."""
        model = self._backend.causal_lm
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                continue
            path, _, kind = name.rpartition(".")
            weight = dequantize_module_weight(model.get_submodule(path)) if kind == "weight" else parameter
            yield name.replace(".base_layer", ""), weight.detach().to(self._backend.dtype)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:  # TRL's client raises plain Exceptions
            raise RunError(
                f"The vLLM server at {self._server.url} failed: {error}\n"
                f"Start it again with `{self._server.start_command}`, or unset model.vllm_server."
            ) from error


def _call_of(request: Request) -> tuple[int, int, Tokens]:
    return request.seed, request.number, request.ids


def _start_command(config: Config, adapter: Path | None, trainable: bool) -> str:
    """Return the command that starts a server for this run, and refuse an adapter that no server can take."""
    saved = vllm_engine.check_lora(config, adapter, trainable, "Unset model.vllm_server")
    rank = saved.get("r", config.lora.rank if trainable and not config.model.full_finetuning else 0)
    command = f"trl vllm-serve --model {loadable(config.model.name)}"
    if not rank:
        return command
    max_rank = min((allowed for allowed in _RANKS if allowed >= rank), default=rank)
    return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {command} --enable-lora --max-lora-rank {max_rank}"
