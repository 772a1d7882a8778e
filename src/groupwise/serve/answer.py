"""The `Answer`: one call's replies on their way from the sampler to a client."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from groupwise.backends.sampler import Request
from groupwise.serve.calls import Call, Refusal, Reply
from groupwise.serve.codec import Codec
from groupwise.serve.responder import Submission

PIECE_SECONDS = 0.1
"""Between two pieces of a stream. A piece for every token would take the sampler's processor."""
PIECE_TOKENS = 1000
"""Each piece decodes the whole reply so far, so every so many tokens add one more such wait."""
CLOSING_SECONDS = 0.5
"""How soon a call that is not streamed notices that the server is closing."""


class ClientLeft(Exception):
    """The connection has closed, so nobody would read the reply."""


class Answer:
    """It lives on the event loop, and only watches its requests."""

    def __init__(
        self,
        model: str,
        call: Call,
        codec: Codec,
        submission: Submission,
        client_left: asyncio.Future[None],
        is_closing: Callable[[], bool],
    ) -> None:
        self.id, self.created, self.model = secrets.token_hex(12), int(time.time()), model
        self.prompt_tokens = len(submission.encoded.input)
        self.replies = [Reply()] * call.n
        """As far as they have been read."""
        self._call, self._codec, self._submission = call, codec, submission
        self._client_left, self._is_closing = client_left, is_closing
        self._is_closed = False
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        wake = partial(_wake, self._loop, self._woken)  # A method would make a reference cycle.
        client_left.add_done_callback(wake)
        for request in submission.requests:
            request.add_done_callback(wake)

    @property
    def reply_tokens(self) -> int:
        return sum(reply.length for reply in self.replies)

    async def finish(self) -> None:
        """Wait until `replies` are whole."""
        while not self._is_closed:
            await self._wait(CLOSING_SECONDS)
            self._read(unfinished=False)

    async def begin(self) -> None:
        """Wait for the first token. Until then, an error can still have its own HTTP status."""
        await self._wait(0)  # The client may have left while the call was being submitted.
        while not any(request.ids or request.done() for request in self._submission.requests):
            await self._wait(PIECE_SECONDS / 2)

    async def pieces(self) -> AsyncIterator[tuple[int, Reply]]:
        """Yield a reply's number and what it has gained, until `replies` are whole."""
        sent = list(self.replies)
        while True:
            self._read(unfinished=True)
            for number, (before, now) in enumerate(zip(sent, self.replies, strict=True)):
                piece = _gain(before, now)
                has_news = piece.text or piece.reasoning or piece.tokens or piece.finish_reason
                if has_news and not before.finish_reason:
                    text, reasoning = before.text + piece.text, before.reasoning + piece.reasoning
                    sent[number] = replace(now, text=text, reasoning=reasoning)
                    yield number, piece
            if self._is_closed:
                return
            # All streams wake at the same ticks, and so interrupt the sampler once between them.
            period = PIECE_SECONDS * (1 + self.reply_tokens // PIECE_TOKENS)
            await self._wait(period - self._loop.time() % period)

    def close(self, replies: Sequence[Reply] | None = None) -> None:
        """Cancel what is still being sampled, and tell the responder how the call has ended."""
        if not self._is_closed:
            self._is_closed = True
            for request in self._submission.requests:
                request.cancel()
            self._submission.on_close(replies)

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()
        self._woken.clear()
        self._check()

    def _check(self) -> None:
        """Raise whatever has ended the call early."""
        if self._client_left.done():
            raise ClientLeft
        if self._is_closing():
            raise Refusal("The server is shutting down.", 503)
        for request in filter(Request.done, self._submission.requests):
            if request.cancelled():
                raise Refusal("The server has cancelled this call.", 503)
            request.result()

    def _read(self, *, unfinished: bool) -> None:
        for number, request in enumerate(self._submission.requests):
            finish_reason = request.finish_reason if request.done() else None
            length = len(request.logprobs)  # The sampler's thread may be adding to `ids`.
            has_grown = unfinished and length > self.replies[number].length
            if not self.replies[number].finish_reason and (finish_reason or has_grown):
                sampled = request.ids[:length], request.logprobs[:length], finish_reason
                reply = self._codec.decode(self._call, self._submission.encoded, *sampled)
                self.replies[number] = reply
        if all(reply.finish_reason for reply in self.replies):
            self.close(self.replies)


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event, _: object) -> None:
    with suppress(RuntimeError):  # The server has closed its loop.
        loop.call_soon_threadsafe(event.set)


def _gain(before: Reply, now: Reply) -> Reply:
    def added(old: str, new: str) -> str:
        return new[len(old) :] if new.startswith(old) else ""

    return replace(
        now,
        text=added(before.text, now.text),
        reasoning=added(before.reasoning, now.reasoning),
        tokens=now.tokens[len(before.tokens) :],
    )
