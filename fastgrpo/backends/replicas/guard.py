"""A middleware for `vllm serve`, whose own check of the API key leaves out the endpoints that replace its weights."""

import os
import secrets
from typing import Any


class Guard:
    """Asks for `VLLM_API_KEY`, if that is set, on every path but /health."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._key = os.environ.get("VLLM_API_KEY")

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_open = not self._key or scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_open or secrets.compare_digest(given, f"Bearer {self._key}".encode()):
            await self._app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
