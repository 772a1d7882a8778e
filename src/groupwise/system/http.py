"""HTTP to a server that the user named, with a key that never shows."""

import os
from urllib.parse import urlsplit

import httpx

from groupwise.config import AssistantOptions
from groupwise.errors import UsageError


class Connection:
    """Safe to share among threads, whose number its owner limits."""

    def __init__(self, url: str, options: AssistantOptions) -> None:
        variable = options.api_key_env
        self.key_remedy = f"Put its key in the environment variable {variable}."
        self._key = os.environ.get(variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{variable} has characters that no key has. Set it again.")
        remote = not _is_plain_loopback(url)
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(options.server_timeout, connect=10),
            limits=httpx.Limits(),
            trust_env=remote,  # A cluster's proxy cannot reach this host's loopback.
            verify=remote,  # Nor has plain HTTP a use for certificates, which are slow to load.
        )

    def quote(self, text: str) -> str:
        """A server's words on one line. Some servers repeat the key that they were sent."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]


def _is_plain_loopback(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
