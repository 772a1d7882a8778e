"""An OpenAI-compatible server's routes, with retries."""

import json
import logging
import re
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
_DISPENSABLE = ("top_k", "min_p", "seed", "top_p", "stop", "temperature")
"""Sent so that a server's own defaults do not apply. Of several that it names, the first goes."""


class OpenAiApi(Client):
    def __init__(self, url: str, options: AssistantOptions) -> None:
        super().__init__(url, options)
        self._refused: set[str] = set()
        self._lock, self._timeout = threading.Lock(), options.server_timeout

    def request(self, path: str, body: dict[str, Any] | None = None, tries: int = TRIES) -> Any:
        """The reply's JSON. What no retry could mend, such as a wrong key, is a `UsageError`."""
        failures = 0
        while True:
            sent = body and {key: value for key, value in body.items() if key not in self._refused}
            if body and sent and "max_tokens" in self._refused:
                sent["max_completion_tokens"] = body["max_tokens"]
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
        content, deadline = b"", time.monotonic() + self._timeout
        with self.reply("POST" if body else "GET", path, body) as reply:
            for chunk in reply.iter_bytes():  # Each byte would start httpx's own clock again.
                content += chunk
                if time.monotonic() > deadline:
                    raise Unavailable("its reply timed out")
        try:
            return json.loads(content)
        except ValueError:
            raise Unavailable("it did not answer in JSON") from None

    def _drops_a_field(self, refusal: Refused, sent: dict[str, Any]) -> bool:
        if refusal.status not in (400, 422):
            return False
        if "max_tokens" in sent and re.search(r"(?i)\buse .?max_completion_tokens", refusal.text):
            self._refused.add("max_tokens")
            return True
        named = [f for f in _DISPENSABLE if f in sent and re.search(rf"\b{f}\b", refusal.text)]
        with self._lock:
            for field in {*named[:1]} - self._refused:
                self._refused.add(field)
                log.warning(
                    "The server at %s refuses %s, so its own setting holds.", self.url, field
                )
        return bool(named)
