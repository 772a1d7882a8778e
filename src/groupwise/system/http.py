"""HTTP to a user's server, with failures sorted by whether waiting could mend them."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx

from groupwise.config import AssistantOptions
from groupwise.errors import UsageError, first_line


class Unavailable(Exception):
    """The server is down or busy, and may yet serve again."""

    def __init__(self, trouble: str, retry_after: float = 0.0) -> None:
        super().__init__(trouble)
        self.retry_after = retry_after


class Refused(UsageError):
    """A healthy server's no. `text` is its whole reply, which may repeat the key."""

    def __init__(self, fact: str, status: int, text: str) -> None:
        super().__init__(fact)
        self.status, self.text = status, text


class Client:
    """Safe to share among threads, whose number its owner limits. The key never shows."""

    def __init__(self, url: str, options: AssistantOptions) -> None:
        self.url, self._key_variable = url, options.api_key_env
        self._key = os.environ.get(self._key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{self._key_variable} has characters that no key has. Set it again.")
        parts = urlsplit(url)
        remote = parts.scheme != "http" or parts.hostname not in ("localhost", "127.0.0.1", "::1")
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(options.server_timeout, connect=10),
            limits=httpx.Limits(),
            trust_env=remote,  # A cluster's proxy cannot reach this host's loopback.
            verify=remote,  # Nor has plain HTTP a use for certificates, which are slow to load.
        )

    @contextmanager
    def reply(self, method: str, path: str, body: Any = None) -> Iterator[httpx.Response]:
        """A successful reply, not yet read. A wrong key is a plain `UsageError`."""
        try:
            with self._http.stream(method, path, json=body) as reply:
                if not reply.is_success:
                    reply.read()
                    raise self._failure(reply.status_code, reply.text, _retry_after(reply))
                yield reply
        except httpx.HTTPError as error:
            raise Unavailable(self._quote(first_line(error))) from error

    def is_healthy(self) -> bool:
        with suppress(httpx.HTTPError):
            return self._http.get("health", timeout=5).is_success
        return False

    def close(self) -> None:
        self._http.close()

    def _is_transient(self, status: int) -> bool:
        return status in (408, 409, 425, 429, 500, 502, 503, 504) or 520 <= status <= 529

    def _failure(self, status: int, text: str, retry_after: float = 0.0) -> Exception:
        words = text
        with suppress(ValueError, LookupError, TypeError):
            words = str(json.loads(text)["error"]["message"])
        answer = f"answered {status}: {self._quote(words).rstrip('.')}"
        if self._is_transient(status):
            return Unavailable(f"it {answer}", retry_after)
        fact = f"The server at {self.url} {answer}."
        if status in (401, 403):
            remedy = f"Put its key in the environment variable {self._key_variable}."
            return UsageError(f"{fact} {remedy}")
        return Refused(fact, status, text)

    def _quote(self, text: str) -> str:
        """A server's words on one line. Some servers repeat the key that they were sent."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]


def _retry_after(reply: httpx.Response) -> float:
    value = reply.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0
