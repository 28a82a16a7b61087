"""One call to an OpenAI-compatible endpoint: who gets which key, the time limit, and what a failure means."""

import json
import os
import re
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from fastgrpo.core import UserError
from fastgrpo.core.limits import start_thread

if TYPE_CHECKING:
    from httpx2 import Headers, Request
    from openai import OpenAI

_OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_URL = re.compile(r"https://(?:[a-z\d-]+\.)?api\.openai\.com(?::443)?(?:/.*)?", re.IGNORECASE | re.ASCII)
_PLAIN_HEADERS = {"accept", "accept-encoding", "authorization", "content-length", "content-type", "host", "user-agent"}
_PLAIN_HEADERS.add("x-stainless-raw-response")  # the client reads this one back
# Not the word "quota" alone, which Google and Azure also use for a limit per minute.
_NO_CREDIT = re.compile(r"insufficient_quota|credit.balance|(?:spend|usage|hard)_limit|billing_not_active")
_NO_KEY = "none"  # a local server takes any
_KEY_PART = 8  # so many characters of a key in a row count as the key


class Failure(Exception):
    """A call without a usable reply. Its text is fit to show."""

    def __init__(self, reason: str, status: int = 0, *, has_credit: bool = True, wait: float | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.wait = wait  # the seconds that the server asked to be left alone
        self.is_final = status in (401, 402, 404) or not has_credit  # no call can succeed until the user acts
        self.is_busy = status in (429, 529) and has_credit
        self.is_refusal = 400 <= status < 500 and status not in (408, 409, 429)  # it would fail again as it is


def open_client(base_url: str, api_key_env: str | None, seconds: float) -> "OpenAI":
    """Make a client. OpenAI's variables, which it reads by itself, go only to OpenAI or where the key is named."""
    try:
        import openai
    except ImportError:
        raise UserError("The judge needs the openai package. Install the judge extra.") from None
    is_for_openai = api_key_env == _OPENAI_KEY or bool(_OPENAI_URL.fullmatch(base_url))
    variable = api_key_env or (_OPENAI_KEY if is_for_openai else "")
    key = os.environ.get(variable, "").strip() or _NO_KEY

    def keep_plain_headers(request: "Request") -> None:
        # After a redirect to another origin, httpx has removed the key but no other header.
        if not is_for_openai or "authorization" not in request.headers:
            for name in request.headers.keys() - _PLAIN_HEADERS:
                del request.headers[name]

    return openai.OpenAI(
        base_url=base_url,
        api_key=key,
        max_retries=0,
        timeout=seconds,
        default_headers=None if is_for_openai else {"Authorization": f"Bearer {key}"},
        http_client=openai.DefaultHttpxClient(event_hooks={"request": [keep_plain_headers]}),
    )


def complete(client: "OpenAI", request: dict[str, Any], seconds: float, cancelled: Future[Any]) -> dict[str, Any]:
    """Return the reply to a chat request. Raises `Failure`, at the latest after `seconds` or once `cancelled`."""
    outcome = start_thread(partial(_post, client, request, time.monotonic() + seconds), "fastgrpo-judge")
    # The client's own limit is for each read, and starts anew with every byte.
    wait([outcome, cancelled], seconds, FIRST_COMPLETED)
    if not outcome.done():
        raise _timeout(client)
    error = outcome.exception()
    if error is not None and not isinstance(error, Failure):  # its text is left out, since it may quote a header
        raise Failure(f"{type(error).__name__} ({type(error.__cause__ or error).__name__})")
    return outcome.result()


def _post(client: "OpenAI", request: dict[str, Any], deadline: float) -> dict[str, Any]:
    import openai

    body = b""
    create = client.chat.completions.with_streaming_response.create
    try:
        with create(model=request["model"], messages=request["messages"], extra_body=request) as response:
            for piece in response.iter_bytes():
                if time.monotonic() > deadline:
                    raise _timeout(client)
                body += piece
    except openai.APITimeoutError:
        raise _timeout(client) from None
    except openai.APIStatusError as error:
        raise _http_failure(client, error.status_code, error.body, error.response.headers) from None
    reply = None
    with suppress(ValueError):
        reply = json.loads(body)
    if not isinstance(reply, dict):
        raise Failure("a reply that is no chat completion. Check base_url")
    problem = reply.get("error")
    if problem:  # a gateway that keeps the connection open has sent its 200 by then
        code = problem.get("code") if isinstance(problem, dict) else None
        raise _http_failure(client, code if isinstance(code, int) else 200, problem, response.headers)
    return reply


def _timeout(client: "OpenAI") -> Failure:
    return Failure(f"no reply within its time limit, seconds={client.timeout}")


def _http_failure(client: "OpenAI", status: int, body: Any, headers: "Headers") -> Failure:
    has_credit = status != 402 and not _NO_CREDIT.search(str(body))
    message = (body.get("message") or body) if isinstance(body, dict) else body
    reason = f"HTTP {status}"
    if not has_credit:
        reason += ", because its quota or credit is used up"
    elif status in (401, 403, 404):
        reason += ". Check base_url, model and the key in api_key_env"
        if client.api_key == _NO_KEY:
            reason += f". No key was sent: {_OPENAI_KEY} goes only to OpenAI, unless api_key_env names it"
    if message and status != 401:  # that one is about the key, and tends to quote it
        reason += f". It says: {_without_key(str(message), client.api_key):.300}".rstrip(".")
    return Failure(reason, status, has_credit=has_credit, wait=_retry_after(headers))


def _without_key(text: str, key: str) -> str:
    """Return the text on one line, without the words that hold the key or a part of it."""
    parts = [key[at : at + _KEY_PART] for at in range(max(len(key) - _KEY_PART, 0) + 1)]
    any_part = re.compile("|".join(map(re.escape, parts)))
    return " ".join("***" if key != _NO_KEY and any_part.search(word) else word for word in text.split())


def _retry_after(headers: "Headers") -> float | None:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
