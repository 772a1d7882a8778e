"""What the HTTP layer needs of whatever answers calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from groupwise.backends.sampler import Request
from groupwise.serve.calls import Call, Refusal, Reply
from groupwise.serve.codec import Codec, Encoded


@dataclass(frozen=True)
class Submission:
    """A call that is being sampled. The HTTP layer watches it, and never runs the sampler."""

    encoded: Encoded
    requests: Sequence[Request]
    """One for each of the call's `n` replies."""
    on_close: Callable[[Sequence[Reply] | None], None] = lambda replies: None
    """Called once, on the server's event loop, so it must not block. It gets the replies just
    before their last bytes go to a client that is still there. It gets None if the client has
    left or a request has failed, and the requests have then been cancelled."""


class Responder(Protocol):
    @property
    def codec(self) -> Codec: ...

    def submit(self, call: Call) -> Submission:
        """Start on a call, or raise `Refusal` or `UsageError`. Any thread may call it."""

    def refused(self, refusal: Refusal) -> None:
        """Learn that a request with its key is getting an error. It must not block."""


FindResponder = Callable[[str | None], Responder | None]
"""Given a request's API key, or None if it has none. Returns None for a key that is not valid."""
