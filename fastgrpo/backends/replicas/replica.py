"""One `vllm serve` process: what it must be, the weights that it holds, and its completions."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from fastgrpo.backends.replicas.connection import Connection, Failed
from fastgrpo.backends.replicas.probe import MOST_GAP, TEMPERATURE, Probe
from fastgrpo.core import RunError
from fastgrpo.core.records import Completion

PREFIX = "fastgrpo-"  # of the names of our weights

_TOKENS_PER_EVENT = 16
_PATIENCE_FOR_MODELS = 10  # times the usual, while a replica reads a whole model
_BASE = "default"  # vLLM's name for the weights that it started with


class Replica:
    """A replica that takes adapters. It holds several, and each request names its own."""

    def __init__(self, url: str, connection: Connection) -> None:
        self.url = url
        self.connection = connection
        self.context = 0
        self.probe: Probe | None = None
        self.rows = 0  # that it is sampling for us
        self.failure: str | None = None  # why it gets no work for now
        self._base: dict[str, Any] = {}  # its model's entry in /v1/models
        self._names: set[str] = set()  # of the weights that it is known to hold
        self._spent: set[str] = set()
        self._loading = asyncio.Lock()

    async def introduce(self) -> None:
        """Learn its model's name and its context."""
        self._base = _base_among(await self._models())
        self.context = self._base["max_model_len"]

    async def check_tokenizer(self, ids: list[int], text: str) -> None:
        """Fail unless it reads the ids as this text."""
        answer = await self.connection.call("/detokenize", {"tokens": ids})
        if answer["prompt"] != text:
            raise Failed(f"runs {self._base['root']} with another tokenizer than the trainer's")

    async def check_model(self) -> None:
        """Fail unless its base model computes as the trainer's does."""
        assert self.probe
        answer = await self.connection.call("/v1/completions", self.probe.request())
        gap = self.probe.gap(answer, TEMPERATURE)
        if self.probe.gap(answer, 1.0) < min(gap, MOST_GAP):
            raise Failed("reports log-probs that ignore the temperature")
        if not gap <= MOST_GAP:
            raise Failed(
                f"runs {self._base['root']}, whose log-probs are {gap:.2f} nats from the trainer's. "
                "So it has another base model, or quantises it in another way"
            )

    async def recover(self) -> None:
        """Take it back after a failure, unless it fails again. It may have restarted, and with anything."""
        models = await self._models()
        base = _base_among(models)
        if base["max_model_len"] < self.context:
            raise Failed(f"has come back with a context of {base['max_model_len']} tokens, and had {self.context}")
        self._base = base
        self._names &= {model["id"] for model in models}
        await self.offer(None)
        await self.check_model()  # also if it has not restarted, to see that its engine runs
        self.failure = None

    async def offer(self, weights: Path | None) -> None:
        """Have it load the weights, and fail if it cannot."""
        async with self._holding(weights):
            pass

    async def sample(self, settings: dict[str, Any], weights: Path | None) -> list[Completion]:
        """Return a prompt's completions under the published `weights`, or else under the base model."""
        body = settings | {"return_token_ids": True, "stream_interval": _TOKENS_PER_EVENT}
        async with self._holding(weights) as naming:
            try:
                events = await self.connection.events("/v1/completions", body | naming)
            except Failed as error:
                if error.status == 400:  # the request's own fault, for which no other replica would do better
                    raise RunError(f"rollout.servers: {self.url} {error}") from error
                raise
        return _completions(events, settings["n"], settings["max_tokens"])

    def release(self, name: str) -> None:
        """Note that no request will need these weights again. They go when the next ones come."""
        self._spent.add(name)

    async def leave(self) -> None:
        """Take all our weights off it."""
        await self._unload(set(self._names))

    @asynccontextmanager
    async def _holding(self, weights: Path | None) -> AsyncIterator[dict[str, str]]:
        """Keep the weights loaded, and yield the part of a request that asks for them."""
        name = weights.name if weights else _BASE
        async with self._loading:
            if name not in self._names:
                # Without an adapter of ours, it may have restarted since its last check, and with anything.
                if self._names.isdisjoint(model["id"] for model in await self._models()):
                    self._names.clear()
                    await self.check_model()
                if weights:
                    await self._load_adapter(weights)
                self._names.add(name)
                await self._unload(self._spent & self._names)
                self._spent.clear()
        yield {"model": name if weights else self._base["id"]}

    async def _models(self) -> list[dict[str, Any]]:
        try:
            models = (await self.connection.call("/v1/models"))["data"]
            return [{key: model[key] for key in ("id", "root", "parent", "max_model_len")} for model in models]
        except (LookupError, TypeError) as error:
            raise Failed("does not answer as `vllm serve` does") from error

    async def _unload(self, names: set[str]) -> None:
        for name in names - {_BASE}:
            self._names.discard(name)
            with suppress(Failed):
                await self.connection.call("/v1/unload_lora_adapter", {"lora_name": name})

    async def _load_adapter(self, folder: Path) -> None:
        try:
            await self.connection.call("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        except Failed as error:
            if error.status is None:
                raise
            if "already been loaded" not in str(error):  # as it has, if it hung in the middle of this call
                refusal = f"did not take the adapter in {folder}, which it must be able to read"
                raise Failed(f"{refusal}. It {error}") from error


class WholeModelReplica(Replica):
    """A replica for full fine-tuning. It holds one version, so another waits until that one's requests are over."""

    def __init__(self, url: str, connection: Connection) -> None:
        super().__init__(url, connection)
        self._users = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    async def leave(self) -> None:
        if self._names - {_BASE}:
            await self.offer(None)

    @asynccontextmanager
    async def _holding(self, weights: Path | None) -> AsyncIterator[dict[str, str]]:
        name = weights.name if weights else _BASE
        async with self._loading:
            # It is asked each time, since a restart would silently bring the base model back.
            held = (await self.connection.call("/weight_info"))["weight_version"]
            if held == _BASE and (weights or not self._names):
                await self.check_model()
            if held != name:
                await self._is_idle.wait()
                self._names.add(name)
                await self._load_model(str(weights or self._base["root"]), name)
                if not weights:
                    await self.check_model()
            self._names = {name}
            self._users += 1
            self._is_idle.clear()
        try:
            # The salt keeps what other weights have left in the prefix cache from being used.
            yield {"model": self._base["id"], "cache_salt": name}
        finally:
            self._users -= 1
            if not self._users:
                self._is_idle.set()

    async def _load_model(self, location: str, name: str) -> None:
        call = self.connection.call
        await call("/update_weight_version", {"new_version": f"{PREFIX}loading"})  # in case it stops half-way
        usual = self.connection.seconds
        self.connection.seconds *= _PATIENCE_FOR_MODELS
        try:
            await call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": location}})
        finally:
            self.connection.seconds = usual
        await call("/update_weight_version", {"new_version": name})


def _base_among(models: list[dict[str, Any]]) -> dict[str, Any]:
    for model in models:
        if not model["parent"]:
            return model
    raise Failed("serves no model")


def _completions(events: list[dict[str, Any]], count: int, budget: int) -> list[Completion]:
    """Join the pieces of each row. An answer with an unfinished row counts for nothing."""
    rows: list[list[dict[str, Any]]] = [[] for _ in range(count)]
    for event in events:
        if "choices" not in event:
            raise Failed(f"broke off an answer: {str(event)[:300]}")
        for piece in event["choices"]:
            rows[piece["index"]].append(piece)
    completions = []
    for pieces in rows:
        ending = pieces[-1]["finish_reason"] if pieces else None
        if ending not in ("stop", "length"):
            raise Failed("broke off an answer")
        ids = tuple(token for piece in pieces for token in piece["token_ids"])
        logprobs = tuple(value for piece in pieces for value in piece["logprobs"]["token_logprobs"])
        if ending == "length" and len(ids) < budget:
            raise Failed(f"cuts completions off at {len(ids)} tokens, as a model's generation_config can make it")
        completions.append(Completion(ids, logprobs, truncated=ending == "length"))
    return completions
