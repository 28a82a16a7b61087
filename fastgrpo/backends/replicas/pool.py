"""Shares groups out among the replicas, and gives the groups of one that fails to the others.

All of it happens on one event loop, on a thread of its own, so that sampling goes on while the trainer learns.
"""

import asyncio
import logging
import os
import resource
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import aiohttp

from fastgrpo.backends.replicas.connection import Connection, Failed
from fastgrpo.backends.replicas.replica import Replica, WholeModelReplica
from fastgrpo.config import Config
from fastgrpo.core import RunError, UserError
from fastgrpo.core.records import Completion

log = logging.getLogger(__name__)

T = TypeVar("T")
Homes = dict[int, Replica]  # for each group, the replica that has its prompt cached

_RETRY_SECONDS = 1.0
_SPARE_TRIES = 5  # beyond one on each replica. Or a request that brings replicas down would go round for ever


class Pool:
    def __init__(self, config: Config, start_command: str) -> None:
        self._seconds = config.rollout.server_timeout
        self._start_command = start_command
        self._chores: set[asyncio.Task[Any]] = set()  # the loop holds its tasks only weakly
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="fastgrpo-replicas", daemon=True)
        self._thread.start()
        self._is_closed = False
        _allow_many_connections()
        self.replicas = self._start(self._open(config)).result()

    def require(self, check: Callable[[Replica], Awaitable[None]]) -> None:
        """Make the check on every replica, and refuse the run if one fails it."""

        async def on(replica: Replica) -> None:
            try:
                async with replica.connection.attempt():
                    await check(replica)
            except Failed as error:
                remedy = f"Start each replica with `{self._start_command}`."
                raise UserError(f"rollout.servers: {replica.url} {error}.\n{remedy}") from error

        for future in [self._start(on(replica)) for replica in self.replicas]:
            future.result()

    def submit(
        self, settings: dict[str, Any], weights: Path | None, group: int, homes: Homes
    ) -> Future[list[Completion]]:
        return self._start(self._sample(settings, weights, group, homes))

    def release(self, name: str) -> None:
        for replica in self.replicas:
            self._loop.call_soon_threadsafe(replica.release, name)

    def close(self) -> None:
        """Drop the requests in progress, and take our weights off the replicas."""
        if self._is_closed:
            return
        closed = self._start(self._close())
        self._is_closed = True
        try:
            closed.result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._is_closed:  # a batch that was being sampled ahead has outlived its run
            work.close()
            raise RunError("The connections to the replicas are closed.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _open(self, config: Config) -> list[Replica]:
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(),
            # vLLM closes an idle connection after 5 s, and a request that met that moment would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            read_bufsize=2**22,  # an event is one line, and the first holds the prompt
        )
        kind = WholeModelReplica if config.model.full_finetuning else Replica
        replicas = [kind(url, Connection(url, self._session, self._seconds)) for url in config.rollout.servers]
        self._watches = {asyncio.create_task(replica.connection.watch()) for replica in replicas}
        return replicas

    async def _close(self) -> None:
        await _cancel(asyncio.all_tasks() - self._watches - {asyncio.current_task()})
        await asyncio.gather(*(_leave(replica) for replica in self.replicas if not replica.failure))
        await _cancel(self._watches)
        await self._session.close()

    async def _sample(
        self, settings: dict[str, Any], weights: Path | None, group: int, homes: Homes
    ) -> list[Completion]:
        tries = len(self.replicas) + _SPARE_TRIES
        for _ in range(tries):
            if group not in homes or homes[group].failure:
                working = await self._working()
                if group not in homes or homes[group].failure:  # another of its rows may have moved it meanwhile
                    homes[group] = min(working, key=lambda replica: replica.rows)
            replica = homes[group]
            replica.rows += settings["n"]
            try:
                async with replica.connection.attempt():
                    return await replica.sample(settings, weights)
            except Failed as error:
                self._set_aside(replica, str(error))
            finally:
                replica.rows -= settings["n"]
        raise self._error(f"A group has failed {tries} times, the last on {replica.url}.")

    async def _working(self) -> list[Replica]:
        """Return the replicas that take work. If there is none, wait a while for one to come back."""
        waited = 0.0
        while not (working := [replica for replica in self.replicas if not replica.failure]):
            if waited >= self._seconds:
                raise self._error(f"No replica is left, and none came back in {self._seconds:g} s.")
            await asyncio.sleep(_RETRY_SECONDS)
            waited += _RETRY_SECONDS
        return working

    def _set_aside(self, replica: Replica, cause: str) -> None:
        if replica.failure:
            return
        replica.failure = cause
        replica.connection.give_up(cause)
        log.warning("The replica at %s %s. Its groups will be sampled again.", replica.url, cause)
        chore = asyncio.create_task(self._await_return(replica))
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

    async def _await_return(self, replica: Replica) -> None:
        while replica.failure:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                async with replica.connection.attempt():
                    await replica.recover()
            except Failed as error:
                replica.failure = str(error)
        log.info("The replica at %s is back.", replica.url)

    def _error(self, problem: str) -> RunError:
        lines = [problem] + [f"  {each.url} {each.failure}." for each in self.replicas if each.failure]
        lines.append(f"Run the same command again. Without --gpus, first start replicas with `{self._start_command}`.")
        return RunError("\n".join(lines))


async def _leave(replica: Replica) -> None:
    with suppress(Failed):
        async with replica.connection.attempt():
            await replica.leave()


async def _cancel(tasks: set[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _allow_many_connections() -> None:
    """Each group in progress has a connection, and the usual limit is 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
