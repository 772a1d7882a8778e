"""One vLLM server's routes, with each failure sorted by whether waiting could mend it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from groupwise.config import AssistantOptions
from groupwise.errors import UsageError, first_line
from groupwise.system.http import Connection

_PASSING = (408, 429, 502, 503, 504)
_PARTING_SECONDS = 2.0


class Unavailable(Exception):
    """The server is down, or has come back without our weights. It may yet serve again."""


class Refused(UsageError):
    """A healthy server's no."""

    def __init__(self, fact: str, status: int) -> None:
        super().__init__(fact)
        self.status = status


class Api:
    def __init__(self, url: str, options: AssistantOptions) -> None:
        self.url = url.removesuffix("/v1")  # Some routes stand outside it.
        self._connection = Connection(self.url, options)

    def get(self, path: str) -> Any:
        with self._reply("GET", path) as reply:
            return self._parsed(reply.read())

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The reply's JSON, or None from the routes that answer in plain text."""
        with self._reply("POST", path, body) as reply:
            content, kind = reply.read(), reply.headers.get("Content-Type", "")
            return self._parsed(content) if "json" in kind else None

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """Each event's JSON. Dropping the iterator makes the server drop the work."""
        with self._reply("POST", path, body) as reply:
            for line in _lines(reply):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    event = self._parsed(line.removeprefix(b"data: "))
                    if error := event.get("error"):
                        raise self._failure(error.get("code", 500), json.dumps(event))
                    yield event
        raise Unavailable("it broke off a reply")

    def hurry(self) -> None:
        """From now on, do not let a server that hangs hold up an exit."""
        self._connection.http.timeout = httpx.Timeout(_PARTING_SECONDS)

    def close(self) -> None:
        self._connection.http.close()

    def stranger(self, fault: str) -> UsageError:
        return UsageError(
            f"The server at {self.url} {fault}. Give the URL of a vLLM server, 0.32 or later."
        )

    @contextmanager
    def _reply(self, method: str, path: str, body: Any = None) -> Iterator[httpx.Response]:
        try:
            with self._connection.http.stream(method, path, json=body) as reply:
                if not reply.is_success:
                    raise self._failure(reply.status_code, reply.read().decode(errors="replace"))
                yield reply
        except httpx.HTTPError as error:
            raise Unavailable(self._connection.quote(first_line(error))) from error

    def _parsed(self, content: bytes) -> dict[str, Any]:
        try:
            parsed = json.loads(content)
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            raise self.stranger("does not answer in JSON")
        return parsed

    def _failure(self, status: int, text: str) -> Exception:
        answer = f"answered {status}: {self._connection.quote(_message(text)).rstrip('.')}"
        # vLLM gives 500 both for an adapter that it cannot take and when its engine has died.
        if status in _PASSING or (status >= 500 and not self._is_healthy()):
            return Unavailable(f"it {answer}")
        if status in (401, 403):
            return UsageError(f"The server at {self.url} {answer}. {self._connection.key_remedy}")
        return Refused(f"The server at {self.url} {answer}.", status)

    def _is_healthy(self) -> bool:
        return self._connection.http.get("health").is_success


def _lines(reply: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also split at a U+2028 that a model wrote."""
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.rstrip() for line in lines)


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return text
