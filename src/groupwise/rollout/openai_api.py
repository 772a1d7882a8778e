"""An OpenAI-compatible server's routes, with retries."""

import logging
import threading
import time
from typing import Any

from groupwise.config import AssistantOptions
from groupwise.errors import GraderError, UsageError
from groupwise.system.http import Client, Refused, Unavailable

log = logging.getLogger(__name__)

TRIES = 5
FIRST_WAIT = 0.5
LONGEST_WAIT = 300.0
_DISPENSABLE = ("top_k", "min_p", "seed")
"""Sent so that a server's own defaults do not apply, though some servers refuse them."""


class OpenAiApi(Client):
    def __init__(self, url: str, options: AssistantOptions) -> None:
        super().__init__(url, options)
        self._refused: set[str] = set()
        self._lock = threading.Lock()

    def request(self, path: str, body: dict[str, Any] | None = None, tries: int = TRIES) -> Any:
        """The reply's JSON. What no retry could mend, such as a wrong key, is a `UsageError`."""
        failures = 0
        while True:
            sent = body and {key: value for key, value in body.items() if key not in self._refused}
            try:
                return self._json(path, sent)
            except Refused as refusal:
                if refusal.status in (404, 405) or refusal.status < 400:
                    remedy = "Check the model's name, and that the URL ends with /v1."
                    raise UsageError(f"{refusal} {remedy}") from None
                if not self._drops_a_field(refusal, sent or {}):
                    raise GraderError(str(refusal)) from None  # Such as a prompt that is too long.
            except Unavailable as trouble:
                wait = max(FIRST_WAIT * 2**failures, trouble.retry_after)
                failures += 1
                if failures == tries or wait > LONGEST_WAIT:
                    raise GraderError(f"The server at {self.url} failed: {trouble}.") from None
                time.sleep(wait)

    def _json(self, path: str, body: dict[str, Any] | None) -> Any:
        with self.reply("POST" if body else "GET", path, body) as reply:
            reply.read()
        try:
            return reply.json()
        except ValueError:
            raise Unavailable("it did not answer in JSON") from None

    def _drops_a_field(self, refusal: Refused, sent: dict[str, Any]) -> bool:
        named = {field for field in _DISPENSABLE if field in sent and field in refusal.text}
        if refusal.status not in (400, 422) or not named:
            return False
        with self._lock:
            news = named - self._refused
            self._refused |= named
        for field in sorted(news):
            log.warning("The server at %s refuses %s, so its own setting holds.", self.url, field)
        return True
