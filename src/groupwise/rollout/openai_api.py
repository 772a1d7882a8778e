"""HTTP to an OpenAI-compatible server, patient with its troubles."""

import logging
import threading
import time
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from groupwise.config import AssistantOptions
from groupwise.errors import GraderError, UsageError, first_line
from groupwise.system.http import Connection

log = logging.getLogger(__name__)

TRIES = 5
FIRST_WAIT = 0.5
LONGEST_WAIT = 300.0
_PASSING = (408, 409, 425, 429, 500, 502, 503, 504)
_DISPENSABLE = ("top_k", "min_p", "seed")
"""Sent so that a server's own defaults do not apply, though some servers refuse them."""


class Client:
    """Safe to share among threads."""

    def __init__(self, url: str, options: AssistantOptions) -> None:
        self._url, self._connection = url, Connection(url, options)
        self._refused: set[str] = set()
        self._lock = threading.Lock()

    def request(self, path: str, body: dict[str, Any] | None = None, tries: int = TRIES) -> Any:
        """The reply's JSON. What no retry could mend, such as a wrong key, is a `UsageError`."""
        failures = 0
        while True:
            sent = body and {key: value for key, value in body.items() if key not in self._refused}
            wait = FIRST_WAIT * 2**failures
            try:
                reply = self._connection.http.request("POST" if body else "GET", path, json=sent)
                if reply.is_success:
                    return reply.json()
            except (httpx.HTTPError, ValueError) as error:
                trouble = f"failed: {self._connection.quote(first_line(error))}"
            else:
                trouble = f"answered {reply.status_code}: {self._connection.quote(reply.text)}"
                if self._drops_a_field(reply, sent or {}):
                    continue
                if reply.status_code not in _PASSING:
                    raise self._refusal(reply.status_code, trouble)
                wait = max(wait, _retry_after(reply))
            failures += 1
            if failures == tries or wait > LONGEST_WAIT:
                raise GraderError(f"The server at {self._url} {trouble}")
            time.sleep(wait)

    def _drops_a_field(self, reply: httpx.Response, sent: dict[str, Any]) -> bool:
        named = {field for field in _DISPENSABLE if field in sent and field in reply.text}
        if reply.status_code not in (400, 422) or not named:
            return False
        with self._lock:
            news = named - self._refused
            self._refused |= named
        for field in sorted(news):
            log.warning("The server at %s refuses %s, so its own setting holds.", self._url, field)
        return True

    def _refusal(self, status: int, trouble: str) -> Exception:
        fact = f"The server at {self._url} {trouble}"
        if status in (401, 403):
            return UsageError(f"{fact} {self._connection.key_remedy}")
        if status in (404, 405) or status < 400:
            return UsageError(f"{fact} Check the model's name, and that the URL ends with /v1.")
        return GraderError(fact)  # Such as one prompt that is too long.


def _retry_after(reply: httpx.Response) -> float:
    value = reply.headers.get("Retry-After", "")
    try:
        return float(value)
    except ValueError:
        pass
    try:
        return parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0.0
