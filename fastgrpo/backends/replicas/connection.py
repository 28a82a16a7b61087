"""HTTP calls to one replica, which are given up once it has been silent for too long."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

_TICK_SECONDS = 0.25
_MOST_CALLS = 256  # at once. vLLM decodes about so many rows, and each call takes a file descriptor


class Failed(Exception):
    """The replica has died or hung, or is not as the run needs it. The text reads on from its address."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


class Connection:
    def __init__(self, url: str, session: aiohttp.ClientSession, seconds: float) -> None:
        self.seconds = seconds  # of silence, after which the calls are given up
        self._url = url
        self._session = session
        self._places = asyncio.Semaphore(_MOST_CALLS)
        self._attempts: set[asyncio.Timeout] = set()
        self._silence = 0.0
        self._cause = ""

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Make calls, and wait for other attempts' turns, until `give_up` ends that with `Failed`."""
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._attempts.add(limit)
                yield
        except TimeoutError as error:
            raise Failed(self._cause) from error
        finally:
            self._attempts.discard(limit)

    async def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Post the body, or without one get the path. Return the answer's JSON, if it has any."""
        async with self._response(path, body) as response:
            self._silence = 0.0
            return await response.json() if response.content_type == "application/json" else None

    async def events(self, path: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the events of a streamed answer. Each is a sign of life, however long the whole answer takes."""
        events = []
        async with self._response(path, body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self._silence = 0.0
                    events.append(json.loads(line.removeprefix(b"data: ")))
        return events

    def give_up(self, cause: str) -> None:
        """Fail the attempts in progress. vLLM drops a request whose connection closes."""
        self._cause = cause
        while self._attempts:
            self._attempts.pop().reschedule(0)

    async def watch(self) -> None:
        """Keep the time. It is counted in ticks, so that a pause of this process is not held against the replica."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._silence = self._silence + _TICK_SECONDS if self._attempts else 0.0
            if self._silence >= self.seconds:
                self.give_up(f"has been silent for {self.seconds:g} s (rollout.server_timeout)")
                self._silence = 0.0

    @asynccontextmanager
    async def _response(self, path: str, body: dict[str, Any] | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            async with self._places, self._session.request(method, self._url + path, json=body) as response:
                if not response.ok:
                    text = " ".join((await response.text(errors="replace")).split())[:300]
                    raise Failed(f"answered {path} with {response.status}: {text}", response.status)
                yield response
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Failed(f"does not answer: {error}") from error
