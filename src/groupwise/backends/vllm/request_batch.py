"""Requests that threads are putting to the servers, while the caller does something else."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from threading import Thread

from groupwise.backends.common.scheduling import TokenSequence
from groupwise.backends.vllm.server import Server, WeightVersion
from groupwise.types import Progress, Request, Sampling, no_progress

POLL_SECONDS = 0.1


class _Abandoned(Exception):
    """Unwinds a thread whose work nobody wants any more."""


class RequestBatch:
    """Request i goes to server i modulo their number, and each has `concurrency` at a time."""

    def __init__(
        self,
        servers: Sequence[Server],
        weights: WeightVersion | None,
        requests: Sequence[Request],
        sampling: Sampling,
        concurrency: int,
    ) -> None:
        self._weights, self._requests, self._sampling = weights, requests, sampling
        self._sequences: list[list[TokenSequence]] = [[] for _ in requests]
        self._errors: list[Exception] = []
        """The first ends the batch."""
        self._threads: list[Thread] = []
        for first, server in enumerate(servers):
            queue = deque(range(first, len(requests), len(servers)))
            for _ in range(min(concurrency, len(queue))):
                # A daemon, so that a server that hangs cannot keep the process alive.
                self._threads.append(Thread(target=self._work, args=(server, queue), daemon=True))
        for thread in self._threads:
            thread.start()

    def wait(self, progress: Progress = no_progress) -> list[list[TokenSequence]]:
        """Each request's sequences. A failure or an interrupt abandons them all."""
        try:
            for thread in self._threads:
                while thread.is_alive() and not self._errors:
                    thread.join(POLL_SECONDS)
                    progress(*self._done())
        except BaseException:
            self.abandon()
            raise
        if self._errors:
            raise self._errors[0]
        progress(*self._done())  # The threads may all have ended before the wait began.
        return self._sequences

    def abandon(self) -> None:
        self._errors.append(_Abandoned())

    @property
    def is_under_way(self) -> bool:
        return not self._errors and any(each.is_alive() for each in self._threads)

    def _work(self, server: Server, queue: deque[int]) -> None:
        while not self._errors:
            try:
                index = queue.popleft()
            except IndexError:
                return
            request, watch = self._requests[index], partial(self._watch, index)
            try:
                self._sequences[index] = server.generate(
                    self._weights, request, self._sampling, watch
                )
            except Exception as error:
                self._errors.append(error)

    def _watch(self, index: int, sequences: list[TokenSequence]) -> None:
        if self._errors:
            raise _Abandoned
        self._sequences[index] = sequences

    def _done(self) -> tuple[int, float]:
        """The tokens so far, and the share of the work, counting a finished completion as full."""
        sequences = [sequence for group in self._sequences for sequence in group]
        filled = sum(d.request.max_tokens if d.finish_reason else len(d.ids) for d in sequences)
        room = self._sampling.count * sum(request.max_tokens for request in self._requests)
        return sum(len(sequence.ids) for sequence in sequences), filled / room
